"""What a normalisation does to a layer's statistics. The branch then acts on the result as any layer would.

At infinite width N only divides each input by its √K. At order 1/n it also removes fluctuations. The layer's sample
covariance Ŝ = zzᵀ/n has the covariance (V + W)/n, where W is that of n Gaussian samples (Wishart's), and N keeps only
the correlations in Ŝ. A recursion takes its neurons to be Gaussian, and so adds W again. Handing it the vertex of those
correlations less W is therefore right to this order.

An input of variance 0 stays 0, as it does in `network`.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from companion._arrays import einsum, namespace
from companion.gaussian import Gram
from companion.network import Layer


def seen_variance(layer: Layer, K: Float[Any, "*shape"]) -> tuple[Float[Any, "*shape"], Any]:
    """The variance that σ sees, and the factor by which N multiplies a small squared distance."""
    if not layer.norm:
        return K, 1
    return namespace(K).sign(K), _inverse_root(K) ** 2


def seen_kernel(layer: Layer, K: Gram) -> tuple[Gram, Gram | int]:
    """The kernel that σ sees, and the factor 1/√(K_aa K_bb) on the product of two gradients."""
    if not layer.norm:
        return K, 1
    (own, factor), (a, b) = seen_variance(layer, K.own), K.tiling.spread(_inverse_root(K.own))
    return K.replace(own=own, cross=K.cross * a * b), K.replace(own=factor, cross=a * b)


def correlations(K: Float[Any, "m m"]) -> tuple[Float[Any, "m m"], Float[Any, "m m"]]:
    """C_ab = K_ab/√(K_aa K_bb), and the factor between the two."""
    xp, inverse = namespace(K), _inverse_root(K.diagonal())
    factor = inverse[:, None] * inverse
    return xp.where(np.eye(len(K), dtype=bool), factor > 0, xp.clip(K * factor, -1, 1)), factor


def seen_vertex(K: Float[Any, "m m"], V: Float[Any, "m m m m"]) -> tuple[Float[Any, "m m"], Float[Any, "m m m m"]]:
    """The kernel and the vertex that σ sees."""
    C, factor = correlations(K)
    wishart = einsum("ac,bd->abcd", C, C) + einsum("ad,bc->abcd", C, C)

    def J(T: Any) -> Any:
        """dC_ab = dŜ_ab − C_ab (dŜ_aa + dŜ_bb)/2, on the last pair of indices, which then moves to the front."""
        own = T.diagonal(axis1=2, axis2=3)
        return (T - C * (own[..., :, None] + own[..., None, :]) / 2).transpose(2, 3, 0, 1)

    return C, J(J(V * factor * factor[..., None, None] + wishart)) - wishart


def _inverse_root(K: Float[Any, "*shape"]) -> Float[Any, "*shape"]:
    xp = namespace(K)
    return (K > 0) / xp.sqrt(xp.where(K > 0, K, 1))
