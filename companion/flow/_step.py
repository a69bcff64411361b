"""One layer's effect on one input's variance, and on small departures from that input (PDLT §5.1)."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import namespace
from companion._compiling import compiled
from companion._diagnostics import warn_of_overflow
from companion._precision import is_traced, to_device
from companion._types import Numbers
from companion.flow._depth import through_depth
from companion.flow._norm import seen_variance
from companion.gaussian import Profile, single
from companion.network import MLP, Layer, common_layer, layers_of, profile_of


class Susceptibilities(NamedTuple):
    """What `susceptibilities` returns. Each has the shape of K.

    Attributes:
        parallel: χ∥, the factor by which a layer multiplies a small change of the variance.
        perpendicular: χ⊥, the factor on the squared distance between nearby inputs of one size, and on the squared
            Jacobian. The mean-field literature calls it χ₁.
        h: The coefficient with which a difference in size between two inputs adds to their distance.

    >>> parallel, perpendicular, h = susceptibilities(MLP(depth=1, width=1, activation="relu", C_W=3.0), 1.0)
    >>> print(f"{parallel:.3f} {perpendicular:.3f} {abs(h):.3f}")
    1.500 1.500 0.000
    """

    parallel: Any
    perpendicular: Any
    h: Any


def next_variance(sigma: Profile, layer: Layer, K: Float[Any, "*shape"]) -> tuple[Float[Any, "*shape"], Any]:
    """The next layer's K, and its relative error."""
    (square,) = single(sigma, seen_variance(layer, K)[0], "σ²")
    return layer.C_b + layer.C_W * square.value + layer.gamma**2 * K, square.relative_error


def perpendicular_at(sigma: Profile, layer: Layer, K: Float[Any, "*shape"]) -> tuple[Float[Any, "*shape"], Any]:
    """χ⊥ alone, and its relative error."""
    seen, rescaling = seen_variance(layer, K)
    (slope,) = single(sigma, seen, "σ′²")
    return layer.C_W * rescaling * slope.value + layer.gamma**2, slope.relative_error


def susceptibilities_at(sigma: Profile, layer: Layer, K: Float[Any, "*shape"]) -> tuple[Susceptibilities, Any]:
    """Each is a derivative in K, which by Price's theorem is ½∂² under the average. Then their relative error."""
    if layer.norm:
        perpendicular, error = perpendicular_at(sigma, layer, K)
        # Parallel inputs of two sizes have one branch, so h cancels what χ⊥ makes of their distance.
        h = (layer.gamma**2 - perpendicular) * seen_variance(layer, K)[1] / 4
        return Susceptibilities(layer.gamma**2 + namespace(K).zeros_like(K), perpendicular, h), error
    curvature, slope, slope_curvature = single(sigma, K, "∂² σ²", "σ′²", "∂² σ′²")
    chi = Susceptibilities(
        parallel=layer.C_W * curvature.value / 2 + layer.gamma**2,
        perpendicular=layer.C_W * slope.value + layer.gamma**2,
        h=layer.C_W * slope_curvature.value / 4,
    )
    # χ∥ may be 0 by cancellation, so it is judged beside χ⊥.
    error = curvature._replace(size=abs(curvature.value) + 2 * slope.size).relative_error
    return chi, namespace(K).maximum(error, slope.relative_error)


def variances(net: MLP, X: Float[Array, "inputs features"]) -> Float[Any, " inputs"]:
    """The diagonal of `kernel`, in time and memory that grow only as the number of inputs."""
    layers = layers_of(net, X.shape[1], X.dtype, host=True)
    K = layers.C_b[0] + layers.C_W[0] * ((X if is_traced(X) else np.asarray(X)) ** 2).mean(axis=1)
    sigma = profile_of(net.activation, X.dtype if is_traced(K) else np.float64)
    return through_depth(_next_variances, _nothing, sigma, K.astype(X.dtype), layers)[0]


def _next_variances(sigma: Profile, K: Any, layer: Layer) -> Any:
    return next_variance(sigma, layer, K)[0].astype(K.dtype)


def _nothing(*_: Any) -> None:
    return None


def step(net: MLP, K: Numbers) -> Float[Array, "..."]:
    """The next layer's variance, C_b + C_W ⟨σ²⟩_K + γ² K, for a variance or an array of them.

    With a `norm` the average is taken at the variance 1, unless K is 0.

    >>> print(f"{step(MLP(depth=1, width=1, activation='tanh'), 25.0):.5f}")
    0.84296
    """
    return _of_one_layer("The next variance", next_variance, net, K)


def susceptibilities(net: MLP, K: Numbers) -> Susceptibilities:
    """How one layer magnifies small changes of its input, at a variance K or an array of them.

        χ∥ = C_W d⟨σ²⟩/dK + γ²
        χ⊥ = C_W ⟨σ′²⟩ + γ²
        h = ½ dχ⊥/dK

    With a `norm`, K must be above 0, and

        χ∥ = γ²
        χ⊥ = C_W ⟨σ′²⟩₁/K + γ²
        h = ¼ dχ⊥/dK

    Returns:
        `Susceptibilities`: `.parallel`, `.perpendicular` and `.h`. At K = 0 they are the limits from above.

    >>> chi = susceptibilities(MLP(depth=1, width=1, activation="relu", C_W=3.0), 1.0)
    >>> print(f"{chi.parallel:.3f} {chi.perpendicular:.3f}")
    1.500 1.500
    """
    return _of_one_layer("A susceptibility", susceptibilities_at, net, K)


def _of_one_layer(what: str, function: Any, net: Any, variances: Any) -> Any:
    _arguments.require_variance("K", variances)
    K, dtype = _arguments.real_numbers("K", variances)
    layer = common_layer(net, dtype)
    traced = is_traced(layer, K)
    sigma = profile_of(net.activation, dtype if traced else np.float64)
    if function is susceptibilities_at:
        sigma.require_continuous("χ⊥")
        if layer.norm and not is_traced(K) and not K.all():
            raise ValueError("K is 0, where the χ⊥ of a normalised layer is infinite. Pass a variance above 0.")
        K = _arguments.nan_unless(K > 0, K) if layer.norm else K
    if traced:
        return compiled(function)(sigma, layer, K.astype(dtype))[0]
    with np.errstate(all="ignore"):
        found, error = function(sigma, layer, K)
    # Where the slope overflows, its derivatives are ∞ − ∞.
    overflowed = np.isinf(jax.tree.leaves(found)).any(axis=0)
    if (np.isnan(jax.tree.leaves(found)) & ~overflowed).any():
        raise ValueError("activation returns NaN where N(0, K) has weight. Define it for every real z.")
    found = jax.tree.map(lambda part: to_device(np.where(overflowed, np.inf, part), dtype, variances), found)
    warn_of_overflow(what, np.array(jax.tree.leaves(found)), "Lower K or C_W.")
    sigma.report(what, error, dtype)
    return found
