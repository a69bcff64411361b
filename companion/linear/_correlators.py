"""Correlators of a deep linear network, layer by layer."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._diagnostics import require_memory
from companion._precision import is_traced, to_device
from companion._types import Input, Inputs, Integer
from companion.linear._combinatorics import log_ratios
from companion.linear._scale import G2, Scaled, gain, largest_entry, require_linear
from companion.network import MLP, sizes_of


def correlator(
    net: MLP, x: Input, order: Integer, *, connected: bool = False, log: bool = False
) -> Float[Array, " depth"]:
    """G_order at each layer, exactly: E[z_i^2m] = (2m − 1)!! G_2m, and odd orders are 0.

        G_2m(ℓ) = G₂(ℓ)^m ∏_{k<ℓ} c_2m(n_k),    G₂(ℓ) = C_W^ℓ |x|²/n₀

    Args:
        net: A linear network.
        x: One input.
        order: The number of factors of z.
        connected: Give the connected part, up to order 40: G₄ − G₂² at order 4, and
            G₆ − 3G₄G₂ + 2G₂³ at order 6. It keeps its accuracy at any width.
        log: Give the logarithm, which does not overflow.

    >>> net = MLP(depth=3, width=10, activation="linear")
    >>> [f"{G4:.2f}" for G4 in correlator(net, [1.0, -1.0], order=4)]
    ['1.00', '1.20', '1.44']
    """
    scale = G2(net, x)
    m, odd = divmod(_arguments.whole_number("order", order), 2)
    log_ratio = np.full(net.depth, -np.inf) if odd else log_ratios(net.widths, m, connected)
    G = scale.power(m).times_exp(log_ratio)
    return G.log() if log else G.value(f"G_{order}", "Pass log=True.")


def spread(net: MLP, x: Input, *, log: bool = False) -> Float[Array, " depth"]:
    """The variance between networks of a layer's mean square: Var(mean_i z_i²) = (G₄ − G₂²) + 2G₄/n_ℓ.

    >>> net = MLP(depth=2, width=10, activation="linear")
    >>> [f"{variance:.2f}" for variance in spread(net, [1.0])]
    ['0.20', '0.44']
    """
    scale = G2(net, x)
    growth = np.cumsum(np.log1p(2 / np.array(sizes_of(net, 1)[1:], float)))
    variance = scale.power(2).times_exp(growth + np.log(-np.expm1(-growth)))
    return variance.log() if log else variance.value("The spread", "Pass log=True.")


def kernel(net: MLP, X: Inputs) -> Float[Array, "depth inputs inputs"]:
    """G₂(ℓ) = C_W^ℓ x_a·x_b/n₀ for every pair of inputs, at each layer.

    >>> net = MLP(depth=2, width=10, activation="linear", C_W=2.0)
    >>> np.round(kernel(net, [[1.0, 1.0], [1.0, -3.0]])[-1], 3).tolist()
    [[4.0, -4.0], [-4.0, 20.0]]
    """
    require_linear(net)
    X = to_device(*_arguments.inputs(X), X)
    require_memory(
        f"The kernel of X's {len(X):,} inputs at each layer",
        net.depth * len(X) ** 2 * X.dtype.itemsize,
        "Pass fewer inputs.",
    )
    scale = largest_entry(X)
    overlap = jnp.matmul(X / scale, (X / scale).T, precision="highest") / X.shape[1]
    factor, log_gain = (part.astype(X.dtype)[:, None, None] for part in gain(net, X.dtype))
    G = Scaled(factor * overlap, log_gain + (jnp.log(scale) + jnp.log(scale).T))
    return G.value("The kernel", "Use correlator with log=True, or lower depth.")


def rank(net: MLP, features: Integer) -> int:
    """The rank of the matrix that the network computes: the size of its narrowest layer, input included.

    >>> rank(MLP(depth=3, width=[8, 2, 8], activation="linear"), features=5)
    2
    """
    require_linear(net)
    return (
        min(sizes_of(net, _arguments.whole_number("features", features)))
        if is_traced(net.C_W) or np.all(net.C_W)
        else 0
    )
