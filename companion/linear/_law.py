"""The whole distribution: each layer multiplies the mean square by C_W χ²_n/n, independently."""

from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from companion import _arguments
from companion._diagnostics import require_memory
from companion._types import Input, Integer, Numbers
from companion.linear._scale import G2, Scaled
from companion.network import MLP, sizes_of


class LogNorm(NamedTuple):
    """What `log_norm` returns. Each array has an entry for each layer.

    Attributes:
        mean: The mean over networks of log(|z|²/n). Its exponential is a typical network's mean square.
        variance: The variance of that logarithm between networks.

    >>> mean, variance = log_norm(MLP(depth=1000, width=1000, activation="linear"), [1.0])
    >>> print(f"{np.exp(mean[-1]):.2f}")  # 1/e, though the mean over networks is 1
    0.37
    """

    mean: Float[Array, " depth"]
    variance: Float[Array, " depth"]


def log_norm(net: MLP, x: Input) -> LogNorm:
    """The exact `.mean` and `.variance`, at each layer, of log(|z|²/n), the log of the layer's mean square.

    At C_W = 1 and large width they tend to log G₂ − r and 2r. Unlike high moments, they can be measured
    at any depth.

    >>> law = log_norm(MLP(depth=1000, width=1000, activation="linear"), [1.0])
    >>> print(f"{law.mean[-1]:.2f} {law.variance[-1]:.2f}")
    -1.00 2.00
    """
    log_scale = G2(net, x).log()
    mean, variance = _cumulative_log_moments(net)
    return LogNorm(log_scale + mean.astype(log_scale.dtype), jnp.asarray(variance, log_scale.dtype))


def log_norm_density(net: MLP, x: Input, values: Numbers) -> Float[Array, "..."]:
    """The exact probability density of the last layer's log(|z|²/n), at `values`.

    It inverts the characteristic function, a product of gamma functions, so its error is rounding
    relative to the peak.

    >>> net = MLP(depth=1, width=2, activation="linear")
    >>> print(f"{log_norm_density(net, [1.0], 0.0):.4f}")  # 1/e
    0.3679
    """
    log_scale = G2(net, x).log()[-1]
    points = _arguments.real_array("values", values)
    mean, variance = (moment[-1] for moment in _cumulative_log_moments(net))
    # The trapezoid rule makes the density periodic. The period must outlast its slow left tail.
    reach = 40 * np.sqrt(variance)
    step = np.pi / reach
    t = step * np.arange(1, 1000)
    log_characteristic = -1j * t * mean + sum(
        count * _log_characteristic(n / 2, t) for n, count in Counter(sizes_of(net, 1)[1:]).items()
    )
    offset = points - (log_scale + float(mean))
    inside = jnp.abs(offset) < reach
    phase = (
        log_characteristic.imag.astype(points.dtype) - t.astype(points.dtype) * jnp.where(inside, offset, 0)[..., None]
    )
    waves = np.exp(log_characteristic.real).astype(points.dtype) * jnp.cos(phase)
    return jnp.where(inside, jnp.maximum(0.5 + waves.sum(axis=-1), 0) / float(reach), 0)


def sample(key: Array, net: MLP, x: Input, networks: Integer = 1000) -> Float[Array, "networks outputs"]:
    """The last layer drawn from its exact law, z_i = ε_i √(G₂ ∏_{k<L} χ²_{n_k}/n_k) with ε_i ~ N(0, 1).

    This is theory, at one random number a layer. `ensemble.sample` is the experiment to set beside it.

    >>> sample(jax.random.key(0), MLP(depth=5, width=8, activation="linear"), [1.0], networks=3).shape
    (3, 8)
    """
    product_key, neuron_key = jax.random.split(_arguments.random_key(key))
    log_scale = G2(net, x).log()[-1]
    shape = _arguments.whole_number("networks", networks), sizes_of(net, 1)[-1]
    dtype = log_scale.dtype
    require_memory(f"networks={networks:,}", shape[0] * shape[1] * dtype.itemsize, "Draw fewer.")

    def multiply(total: Array, layer: tuple[Array, Array]) -> tuple[Array, None]:
        key, half_width = layer
        return total + jnp.log(jax.random.gamma(key, half_width, shape[:1], dtype) / half_width), None

    layers = jax.random.split(product_key, net.depth - 1), np.array(net.widths[:-1], dtype) / 2
    log_product, _ = jax.lax.scan(multiply, jnp.zeros(shape[0], dtype), layers)
    log_deviation = (log_scale + log_product) / 2
    deviation = Scaled(jnp.ones((), dtype), log_deviation).value("The last layer", "Use log_norm at this depth.")
    return deviation[:, None] * jax.random.normal(neuron_key, shape, dtype)


def _cumulative_log_moments(net: MLP) -> tuple[Float[np.ndarray, " depth"], Float[np.ndarray, " depth"]]:
    half = np.array(sizes_of(net, 1)[1:], float) / 2
    return np.cumsum(special.digamma(half) - np.log(half)), np.cumsum(special.polygamma(1, half))


def _log_characteristic(half_width: float, t: Float[np.ndarray, " t"]) -> np.ndarray:
    """log E[(χ²_n/n)^(it)]."""
    return special.loggamma(half_width + 1j * t) - special.gammaln(half_width) - 1j * t * np.log(half_width)
