"""The four-point vertex of several inputs (PDLT ch. 4)."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import einsum, matmul, namespace
from companion._compiling import Static
from companion._diagnostics import require_memory, warn_of_error, warn_of_overflow
from companion._precision import is_traced, to_device
from companion._types import Inputs
from companion.flow._depth import capped, report_range, through_depth
from companion.flow._norm import seen_vertex
from companion.gaussian import LATTICE_ACCURACY, Gram, Profile, covariances, pairs
from companion.network import MLP, Layer, layers_of, profile_of, require_no_skip

MOST_VERTEX_INPUTS = 24


def next_layer(sigma: Profile, layer: Layer, K: Float[Any, "m m"], V: Float[Any, "m m m m"]) -> tuple[Any, ...]:
    """The next layer's K and V, and their error."""
    K, V = seen_vertex(K, layer.t * V) if layer.norm else (K, layer.t * V)
    noise, error = covariances(sigma, K, "σ_a σ_b σ_c σ_d")
    if layer.norm == "layer":
        # Centring takes out the part of σ_a σ_b that is linear in z, whose coefficients are [a, b, e].
        slope = pairs(sigma, Gram.of(K), "σ′_a σ_b").matrix()[..., None] * np.eye(len(K), dtype=K.dtype)[:, None]
        linear = slope + slope.swapaxes(0, 1)
        noise = noise - einsum("abe,ef,cdf->abcd", linear, K, linear)
    means = [pairs(sigma, Gram.of(K), formula) for formula in ("σ_a σ_b", "σ′_a σ′_b", "σ″_a σ_b")]
    sigma_sigma, slopes, bend = (mean.matrix() for mean in means)

    def D(V: Any) -> Any:
        """dK(ℓ+1)/dK, by Price's theorem, on the last pair of indices, which then trades places with the first."""
        own = V.diagonal(axis1=2, axis2=3)
        moved = slopes * V + (bend * own[..., :, None] + bend.T * own[..., None, :]) / 2
        return layer.C_W * moved.transpose(2, 3, 0, 1)

    error = namespace(K).stack([error, *(mean.error for mean in means)]).max()
    return layer.C_b + layer.C_W * sigma_sigma, layer.C_W**2 * noise + D(D(V)), error


def vertex(net: MLP, X: Inputs) -> Float[Array, "inputs inputs inputs inputs"]:
    """V[a, b, c, d] = n Cov(Ĝ_ab, Ĝ_cd) at the last layer, to first order in 1/n.

    Ĝ is the covariance that the layer's neurons share, and n the width of the layer before, so V/n is also
    the connected correlator of z_{i;a} z_{i;b} z_{j;c} z_{j;d} for i ≠ j. With t = n_ℓ/n_{ℓ−1},

        V(ℓ+1) = C_W² Cov(σ_a σ_b, σ_c σ_d) + t D V Dᵀ
        D = dK(ℓ+1)/dK

    The integration is refined until its error is below 1e-4 of √(V[a,b,a,b] V[c,d,c,d]), or else it warns.
    Under tracing it is not refined. Time grows as the fourth power of the number of inputs, whose limit is
    24. It covers a `norm`, and is not derived for skips.

    >>> net = MLP(depth=5, width=100, activation="relu", C_W=2.0)
    >>> print(f"{vertex(net, np.eye(2))[0, 0, 1, 1]:.3f}")
    5.191
    """
    beside, (X, dtype) = X, _arguments.inputs(X)
    layers, m = layers_of(net, X.shape[1], dtype, host=True), len(X)
    require_memory(f"The vertex of X's {m:,} inputs", m**4 * dtype.itemsize, f"Pass at most {MOST_VERTEX_INPUTS}.")
    if m > MOST_VERTEX_INPUTS:
        raise ValueError(f"X has {m} inputs, and the limit for the vertex is {MOST_VERTEX_INPUTS}. Pass a subset.")
    no_skip = require_no_skip(net, "the vertex of several inputs")
    xp, precision = namespace(layers, X), dtype if is_traced(layers, X) else np.dtype(np.float64)
    sigma = profile_of(net.activation, precision)
    sigma.require_continuous("the vertex")

    layers, X = jax.tree.map(lambda part: part.astype(precision), (layers, X))
    K = layers.C_b[0] + layers.C_W[0] * matmul(X, X.T) / X.shape[1]
    first = K, xp.zeros((m,) * 4, precision), xp.zeros((), precision)
    (K, V, error), variances = through_depth(_step, _keep, (sigma, Static([dtype])), first, layers)
    V = to_device(xp.where(xp.isinf(K).any() | xp.isnan(V), np.inf, V), dtype, beside)
    report_range(variances, dtype)
    warn_of_error(
        "The vertex", error, LATTICE_ACCURACY, "its integrals are unresolved. Use fewer inputs or a smaller K."
    )
    warn_of_overflow("The vertex", V, "Lower C_W or depth.")
    return _arguments.nan_unless(no_skip, V)


def _step(given: tuple[Profile, Static], state: tuple[Any, ...], layer: Layer) -> tuple[Any, ...]:
    (sigma, (dtype,)), (K, V, error), xp = given, state, namespace(state)
    lost = xp.isinf(K).any()
    K, V, missed = next_layer(sigma, layer, xp.where(lost, np.eye(len(K), dtype=K.dtype), K), V)
    return capped(K, lost, dtype), V, xp.maximum(error, missed)


def _keep(_: Any, state: tuple[Any, ...], __: Any) -> Any:
    return state[0].diagonal()
