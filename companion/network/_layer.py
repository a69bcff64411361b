"""What a layer is. Real weights, training and the sampler all take this one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from companion._arrays import constant, einsum, matmul
from companion._program import Program


@jax.tree_util.register_static
class Norm(str):
    """The name "rms" or "layer", in a form that passes through compiled code."""


class Layer(NamedTuple):
    """The numbers of one layer, or arrays of them for several. A weight learns at the rate λ_W / fan-in."""

    C_W: Any
    C_b: Any
    gamma: Any
    lambda_b: Any
    lambda_W: Any
    fan_in: Any
    # The fan-in over that of the layer before: the factor by which 1/n changes.
    t: Any
    norm: Norm | None = None

    def at(self, index: Any) -> "Layer":
        return jax.tree.map(lambda values: values[index], self)


def normalised(layer: Layer, z: Float[Array, "inputs width"]) -> Float[Array, "inputs width"]:
    """N(z), with N(0) = 0 and no slope there. The neurons past the fan-in are padding, and are left out."""
    real = np.arange(z.shape[1]) < layer.fan_in

    def mean(values: Array) -> Array:
        return matmul(values, real.astype(z.dtype))[:, None] / layer.fan_in

    z = jnp.where(real, z, 0)
    # N ignores the size of z. Dividing it out first keeps the squares in range.
    largest = constant(abs(z).max(axis=1, keepdims=True))
    z = z / jnp.where(largest == 0, 1, largest)
    if layer.norm == "layer":
        z = z - mean(z)
    square = mean(z**2)
    # Padding is held at 1, away from 0, where σ may have no slope.
    return jnp.where(real, z * (square != 0) / jnp.sqrt(jnp.where(square == 0, 1, square)), 1)


def signal(sigma: Program | None, layer: Layer, z: Float[Array, "inputs fan_in"]) -> Float[Array, "inputs fan_in"]:
    """What a layer's weights see. The first layer has neither σ nor N, and sees the input itself."""
    return z if sigma is None else sigma.on_each(normalised(layer, z) if layer.norm else z)


def step(
    sigma: Program | None, layer: Layer, affine: Callable[[Any], Any], z: Float[Array, "inputs fan_in"]
) -> Float[Array, "inputs width"]:
    """z ↦ b + W σ(N(z)) + γ z, where `affine` is s ↦ b + W s."""
    following = affine(signal(sigma, layer, z))
    width = following.shape[1]
    return following if sigma is None or z.shape[1] < width else following + layer.gamma * z[:, :width]


def affine_of(weights: dict[str, Array]) -> Callable[[Any], Any]:
    return lambda s: weights["b"] + einsum("aj,ij->ai", s, weights["W"])
