"""Learning rates under which every layer does the same share of the learning (PDLT §9.4)."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import namespace
from companion._diagnostics import wider_range
from companion._precision import is_traced, to_device
from companion._types import Inputs, Scalar
from companion.flow._depth import through_depth
from companion.flow._norm import seen_variance
from companion.gaussian import Profile, single
from companion.network import MLP, Layer, layers_of, profile_of


class Rates(NamedTuple):
    """What `equivalent_rates` returns. Each has an entry for each layer.

    Attributes:
        lambda_b: λ_b, the learning rate of a bias.
        lambda_W: λ_W, the learning rate of a weight times its fan-in.

    >>> from companion import flow
    >>> net = MLP(depth=20, width=100)
    >>> print(f"{flow.ntk(net, [[1.0]], **equivalent_rates(net, [[1.0]])._asdict())[0, 0]:.3f}")
    2.000
    """

    lambda_b: Float[Array, " depth"]
    lambda_W: Float[Array, " depth"]


def equivalent_rates(net: MLP, X: Inputs, biases: Scalar = 1.0, weights: Scalar = 1.0) -> Rates:
    """The rates of the equivalence principle, with which every layer adds the same amount to the frozen NTK.

        λ_b(ℓ) = biases / (L ∏χ⊥)
        λ_W(ℓ) = weights / (L ⟨σ²⟩ ∏χ⊥)

    The product runs from layer ℓ to the output, and ⟨σ²⟩ is the mean square of what layer ℓ receives. For several
    inputs each denominator is averaged. So the diagonal of `ntk` has the mean `biases` + `weights`, at any depth.

    Args:
        net: The network, which need not be critical. Its width plays no part.
        X: Typical inputs, of shape (inputs, features).
        biases: What all the biases together are to add.
        weights: What all the weights are to add.

    >>> rates = equivalent_rates(MLP(depth=4, width=100, activation="relu", C_W=2.0), [[1.0]])
    >>> rates.lambda_b.tolist(), rates.lambda_W.tolist()
    ([0.25, 0.25, 0.25, 0.25], [0.25, 0.25, 0.25, 0.25])
    """
    beside, (X, dtype) = X, _arguments.inputs(X)
    layers = layers_of(net, X.shape[1], dtype, host=True)
    totals = {name: _arguments.scalar(name, value) for name, value in {"biases": biases, "weights": weights}.items()}
    for name, total in totals.items():
        if not is_traced(total) and total < 0:
            raise ValueError(f"{name} is a share of the tangent kernel, so it cannot be negative: use 0 or more.")
    xp, precision = namespace(layers, X, totals), dtype if is_traced(layers, X, totals) else np.dtype(np.float64)
    sigma = profile_of(net.activation, precision)
    sigma.require_continuous("the tangent kernel")

    square = xp.asarray(X**2, precision).mean(axis=1)
    first = layers.C_b[0] + layers.C_W[0] * square, square, xp.ones_like(square), xp.zeros_like(square)
    _, (_, signal, chi, error) = through_depth(_step, _keep, sigma, first, layers)
    sigma.report("The rates", error, dtype)
    with np.errstate(all="ignore"):
        onward = xp.cumprod(xp.roll(chi, -1, axis=0)[::-1], axis=0)[::-1]
        shares = net.depth * onward.mean(axis=1), net.depth * (signal * onward).mean(axis=1)
        rates = [xp.where(total == 0, 0, total / share) for total, share in zip(totals.values(), shares, strict=True)]
    found = Rates(*(to_device(rate, dtype, beside) for rate in rates))
    for total, rate in zip(totals.values(), found, strict=True):
        if not is_traced(rate) and total and not (np.isfinite(rate) & (np.asarray(rate) > 0)).all():
            raise ValueError(
                f"net has a layer whose signal or gradient on X is 0 or out of the range of {dtype}, and no rate makes "
                f"up for that. Pass inputs that are not 0, and bring C_W nearer its critical value.{wider_range(dtype)}"
            )
    return found


def _step(sigma: Profile, state: tuple[Any, ...], layer: Layer) -> tuple[Any, ...]:
    """A layer's K, the mean square of its signal, the χ⊥ that leads into it, and their error."""
    K, (seen, rescaling) = state[0], seen_variance(layer, state[0])
    square, slope = single(sigma, seen, "σ²", "σ′²")
    error = namespace(K).maximum(square.relative_error, slope.relative_error)
    chi = layer.C_W * rescaling * slope.value + layer.gamma**2
    return layer.C_b + layer.C_W * square.value + layer.gamma**2 * K, square.value, chi, error


def _keep(_: Profile, state: tuple[Any, ...], __: Any) -> tuple[Any, ...]:
    return state
