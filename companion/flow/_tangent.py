"""Following the tangent kernel's statistics through depth, by the recursions for one input or for several."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import constant, first_copies, matmul, namespace
from companion._compiling import Static
from companion._diagnostics import require_memory, warn_of_error, warn_of_overflow
from companion._precision import is_traced, to_device
from companion._types import Inputs, Numbers
from companion.flow._depth import capped, report_range, through_depth
from companion.flow._second_differentials import Second, next_second
from companion.flow._tangent_many import State, next_layer
from companion.flow._tangent_one import for_one_input
from companion.gaussian import Gram, Profile, Tensors
from companion.network import MLP, Layer, layers_of, profile_of, require_no_norm, require_no_skip

MOST_TANGENT_INPUTS = 12
_ACCURACY = 1e-3
_WHAT = "The tangent kernel's statistics"


class TangentStatistics(NamedTuple):
    """What `tangent_statistics` predicts, to first order in 1/n, where n is the width of the layer before.

    H_ij,ab is the tangent kernel between neuron i on input a and neuron j on input b, and 1 and 2 are two different
    neurons. The dNTK is dH_ijk,abc = ∇²z_ia[Λ∇z_jb, Λ∇z_kc], with Λ the learning rates.

    Attributes:
        Theta: The frozen NTK, as `ntk` gives it.
        Theta1: Its correction, in E[H_11,ab] = Θ[a, b] + Θ1[a, b]/n.
        A: A[a, b, c, d] = n Cov(H_11,ab, H_22,cd).
        B: B[a, b, c, d] = n E[H_12,ab H_12,cd]. One entry of H has the variance (A + 2B)/n, for one input.
        D: D[a, b, c, d] = n Cov(z_1a z_1b, H_22,cd).
        F: F[a, b, c, d] = n E[z_1a z_2b H_12,cd].
        P: P[a, b, c, d] = n E[dH_122,abc z_1d].
        Q: Q[a, b, c, d] = n E[dH_112,abc z_2d].

    >>> found = tangent_statistics(MLP(depth=3, width=100, activation="relu", C_W=2.0), np.eye(2))
    >>> found.Theta1.shape, found.A.shape
    ((2, 2), (2, 2, 2, 2))
    """

    Theta: Float[Array, "..."]
    Theta1: Float[Array, "..."]
    A: Float[Array, "..."]
    B: Float[Array, "..."]
    D: Float[Array, "..."]
    F: Float[Array, "..."]
    P: Float[Array, "..."] | None
    Q: Float[Array, "..."] | None


def tangent_statistics(
    net: MLP, X: Inputs, lambda_b: Numbers = 1.0, lambda_W: Numbers = 1.0, *, layers: bool = False
) -> TangentStatistics:
    """How the tangent kernel of a finite network fluctuates, and how it is correlated with the outputs.

    For one input, and with equal widths, two of the recursions are

        B(ℓ+1) = χ⊥² B + C_W² ⟨σ′⁴⟩ Θ²
        F(ℓ+1) = χ∥² F + C_W² ⟨σ² σ′²⟩ Θ

    Widths may differ, but skips are refused. One input can go to a depth of many thousands. For several, time grows
    as the fourth power of their number, whose limit is 12. It warns if a result may be off by 1e-3 of its size.

    At a corner, such as ReLU's, σ″ has no value. If σ is straight between its corners, P and Q are those of automatic
    differentiation, which sets σ″ to 0. They then miss the neurons that cross a corner in training, which matter
    more. If it is curved there, as SELU is, P and Q are None.

    Args:
        net: The network.
        X: Inputs, of shape (inputs, features).
        lambda_b: λ_b, the learning rate of a bias, or a list with one for each layer.
        lambda_W: λ_W, the learning rate of a weight times its fan-in, or a list likewise.
        layers: Return every layer, along a new first axis.

    >>> net = MLP(depth=4, width=100, activation="relu", C_W=2.0)
    >>> found = tangent_statistics(net, [[1.0]], lambda_b=0.0, layers=True)
    >>> [f"{value:.0f}" for value in found.B.ravel()]  # 2 (1² + 2² + …)
    ['0', '2', '10', '28']
    """
    beside, (X, dtype) = X, _arguments.inputs(X)
    sigma, numbers, K, Theta, no_skip = _first_layer(net, X, dtype, lambda_b, lambda_W)
    require_memory(f"{_WHAT} at each layer", 128 * len(X) ** 4 * net.depth * layers, "Leave out layers=True.")
    xp, curved = namespace(K, Theta), sigma.shape.smoothness > 1
    if len(X) == 1:
        states, variances, error = for_one_input(sigma, numbers, K[0, 0], Theta[0, 0], curved, dtype)
        report_range(variances[:, None], dtype)
        sigma.report(_WHAT, error, np.float32)
        parts = [
            xp.where(xp.isinf(variances), np.inf, part).reshape(-1, *[1] * (2 if k < 2 else 4))[
                slice(None) if layers else -1
            ]
            for k, part in enumerate(states)
        ]
    else:
        state, _ = _follow(sigma, numbers, K, Theta, first_copies(X), dtype, bool(layers), False)
        parts = [getattr(state, name) for name in TangentStatistics._fields]
    parts = [to_device(xp.where(xp.isnan(part), np.inf, part), dtype, beside) for part in parts]
    if not is_traced(parts):
        warn_of_overflow(
            "A statistic of the tangent kernel", np.hstack([np.ravel(p) for p in parts]), "Lower C_W or depth."
        )
    found = TangentStatistics(*(_arguments.nan_unless(no_skip, part) for part in parts))
    return found if curved or _is_straight(sigma) else found._replace(P=None, Q=None)


def all_tangent_tensors(net: MLP, X: Any, lambda_b: Any, lambda_W: Any) -> tuple[State, Second]:
    """The last layer's tensors with the ddNTKs, in float64, for a smooth activation."""
    sigma, numbers, K, Theta, _ = _first_layer(net, X, np.dtype(np.float64), lambda_b, lambda_W)
    return _follow(sigma, numbers, K, Theta, first_copies(X), np.dtype(np.float64), False, True)


def _first_layer(net: MLP, X: Any, dtype: np.dtype, lambda_b: Any, lambda_W: Any) -> tuple[Any, ...]:
    layers = layers_of(net, X.shape[1], dtype, lambda_b, lambda_W, host=True)
    if len(X) > MOST_TANGENT_INPUTS:
        raise ValueError(f"X has {len(X):,} inputs, and the limit here is {MOST_TANGENT_INPUTS}. Pass a subset.")
    require_no_norm(net, "the tangent kernel at order 1/n", "ensemble.sample_tangent")
    no_skip = require_no_skip(net, "the tangent kernel at order 1/n", "ensemble.sample_tangent")
    xp, precision = namespace(layers, X), dtype if is_traced(layers, X) else np.dtype(np.float64)
    sigma = profile_of(net.activation, precision)
    sigma.require_continuous("the tangent kernel")
    layers, X = jax.tree.map(lambda part: xp.asarray(part, precision), (layers, X))
    first, overlap = layers.at(0), matmul(X, X.T) / X.shape[1]
    K = first.C_b + first.C_W * overlap
    if 0 in sigma.shape.kinks and net.depth > 1:
        off_the_kink = (xp.diag(K) > 0).all()
        if not is_traced(K) and not off_the_kink:
            raise ValueError(
                "X has an input whose variance is 0, which sits on the activation's kink. Drop it, or set C_b."
            )
        no_skip &= off_the_kink
    return sigma, layers, K, first.lambda_b + first.lambda_W * overlap, no_skip


def _follow(
    sigma: Profile, layers: Layer, K: Any, Theta: Any, copies: Any, dtype: np.dtype, every: bool, second: bool
) -> tuple[State, Any]:
    xp = namespace(K, Theta)
    zero = xp.zeros(K.shape * 2, K.dtype)
    first = State(K, Theta, 0 * K, 0 * K, *[zero] * 7), Second(*[zero] * 4) if second else None, zero.max()
    given = sigma, Static([dtype, every]), copies
    (last, seconds, error), (variances, states) = through_depth(_step, _keep, given, first, layers)
    report_range(variances, dtype)
    why = "its integrals are unresolved. Drop inputs that are nearly parallel, or lower K."
    warn_of_error("A statistic of the tangent kernel", error, _ACCURACY, why)
    return states if every else last, seconds


def _step(given: tuple[Profile, Static, Any], both: tuple[State, Any, Any], layer: Layer) -> tuple[State, Any, Any]:
    (sigma, (dtype, _), copies), (state, second, error), xp = given, both, namespace(both)
    lost = xp.isinf(state.K).any()
    K = xp.where(lost, np.eye(len(state.K), dtype=state.K.dtype), state.K)
    mean = Tensors(sigma, K, copies, _ACCURACY)
    found = next_layer(mean, layer, state, sigma.shape.smoothness > 1)
    second = second and next_second(mean, layer, state, second)
    found = jax.tree.map(lambda part: xp.where(lost, np.inf, part), found._replace(K=capped(found.K, lost, dtype)))
    return found, second, xp.stack([error, mean.error, _cancellation(sigma, K, copies, state.V)]).max()


def _cancellation(sigma: Profile, K: Any, copies: Any, V: Any) -> Any:
    """At a corner, the terms of Θ1 grow as the inverse cube of the angle between two inputs, and then cancel."""
    xp, eps = namespace(K), float(np.finfo(K.dtype).eps)
    if sigma.shape.smoothness > 1:
        return xp.zeros((), K.dtype)
    gap = xp.maximum(Gram.of(constant(K), copies).gap(), eps)
    return xp.where((V == 0).all(), 0, eps / gap**1.5)


def _keep(given: tuple[Profile, Static, Any], both: tuple[State, Any, Any], _: Any) -> Any:
    return both[0].K.diagonal(), both[0] if given[1][1] else None


def _is_straight(sigma: Profile) -> bool:
    return (
        sigma.shape.is_piecewise and not sigma.derivatives(np.add.outer(sigma.shape.kinks, [-1e-3, 1e-3]), 2)[2].any()
    )
