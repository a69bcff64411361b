"""Tables whose labels disagree are refused, and the mend that the error names gives the answer for plain arrays."""

import jax
import numpy as np
import pandas as pd
import pytest

from companion import MLP, bayes, ensemble, flow, training

KEY, NET = jax.random.key(0), MLP(2, 512, "erf", C_b=0.1, outputs=1)
X = pd.DataFrame({"a": [0.5, -1.0], "b": [1.0, 0.2]}, index=[7, 3])
Y = pd.Series([0.1, -0.2], index=X.index)
X_TEST = pd.DataFrame({"a": [0.3], "b": [-0.8]})


def trained(X, y, net=NET, loss="squared_error"):
    return training.train(KEY, net, X, y, 0.1, steps=2, loss=loss)


KERNELS = {
    "kernel": lambda X, y, X2: flow.kernel(NET, X, X2),
    "ntk": lambda X, y, X2: flow.ntk(NET, X, X2),
    "tangent_kernel": lambda X, y, X2: training.tangent_kernel(NET, NET.init(KEY, 2), X, X2),
}
FITS = {
    "posterior": lambda *data: bayes.posterior(NET, *data, 0.1).mean,
    "sampled_posterior": lambda *data: bayes.sampled_posterior(KEY, NET, *data, 0.1, 300).mean.mean,
    "predict": lambda *data: training.predict(NET, *data).mean,
    "end_of_training": lambda *data: training.end_of_training(NET, NET.init(KEY, 2), *data, 0.1).value,
    "mean_end_of_training": lambda *data: training.mean_end_of_training(NET, *data, 0.1),
    "train": lambda X, y, X_test: trained(X, y).apply(X_test),
}


@pytest.mark.parametrize("name", KERNELS | FITS)
@pytest.mark.parametrize("other", [X_TEST[["b", "a"]], X_TEST.rename(columns={"b": "c"}), [X_TEST.iloc[0, ::-1]]])
def test_other_columns_are_refused(name, other):
    with pytest.raises(ValueError, match=r"^X(2|_test)? is labelled \[.*\], but .*X has \['a', 'b'\]"):
        (KERNELS | FITS)[name](X, Y, other)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("y", [Y.sort_index(), Y.reset_index(drop=True), Y.sort_index().to_frame()])
def test_targets_with_another_index_are_refused(name, y):
    with pytest.raises(ValueError, match=r"^y has another index than X.*y\.loc\[X\.index\]"):
        FITS[name](X, y, X_TEST)


@pytest.mark.parametrize("name", ["posterior", "predict", "train"])
def test_tables_that_agree_or_meet_arrays_give_what_arrays_do(name):
    expected = FITS[name]([[0.5, 1.0], [-1.0, 0.2]], [0.1, -0.2], [[0.3, -0.8]])
    np.testing.assert_array_equal(FITS[name](X, Y.sort_index().loc[X.index], X_TEST), expected)
    np.testing.assert_array_equal(FITS[name](X, Y.to_numpy(), X_TEST.to_numpy()), expected)
    np.testing.assert_array_equal(FITS[name](X.to_numpy(), Y, [X_TEST.iloc[0]]), expected)


def test_a_column_named_nan_agrees_with_itself():
    dummies = pd.get_dummies(pd.Series([1.0, None]), dummy_na=True)
    np.testing.assert_array_equal(flow.kernel(MLP(1, 9), dummies, dummies.copy()), np.eye(2) / 2)


def test_rows_with_different_labels_are_refused():
    with pytest.raises(ValueError, match=r"^X2 has rows with different labels"):
        flow.kernel(NET, X, [X.iloc[0], X.iloc[1, ::-1]])


@pytest.mark.parametrize("method", ["cost", "accuracy"])
def test_trained_networks_remember_what_their_outputs_stand_for(method):
    y = pd.Series(["ant", "bee"], X.index, "category")
    score = getattr(trained(X, y, MLP(1, 2), "cross_entropy"), method)
    # By itself "bee" is the first category.
    bee = pd.Series(["bee"], dtype="category")
    for other in (bee, pd.DataFrame({"bee": [1.0], "ant": [0.0]})):
        with pytest.raises(ValueError, match=r"^y is labelled \['bee'.*the training y has \['ant', 'bee'\]"):
            score(X_TEST, other)
    with pytest.raises(ValueError, match=r"^y has another index"):
        score(X, y.sort_index())
    assert score(X_TEST, bee.astype(y.dtype)) == score([[0.3, -0.8]], [1])


MASKED = np.ma.masked_equal([[1.0, -999.0], [2.0, 3.0]], -999.0)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("X", lambda: flow.kernel(NET, MASKED)),
        ("X2", lambda: flow.kernel(NET, X, list(MASKED))),
        ("y", lambda: bayes.posterior(NET, X, MASKED[0], X, 0.1)),
        ("y", lambda: trained(X, MASKED[0])),
        ("X", lambda: ensemble.sample(KEY, NET, MASKED, 2)),
        ("values", lambda: ensemble.estimate(MASKED)),
    ],
)
def test_masked_entries_are_refused(name, call):
    with pytest.raises(ValueError, match=f"^{name} has masked entries"):
        call()


def test_a_mask_that_hides_nothing_is_no_fault():
    assert flow.kernel(MLP(1, 9), MASKED[1:]) == (2**2 + 3**2) / 2
