"""Networks of different depths and widths in arrays of one shape, so that one compiled program trains them all.

A network's weights are in three parts: its first layer, a stack of the layers between, and its last layer. A neuron
that is only padding has zero weights and does not learn. A layer that is only padding has γ = 1 too, and so copies
its input.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from companion import _random
from companion._arrays import namespace
from companion._precision import working_dtype
from companion._program import Program
from companion.network import MLP, Layer, affine_of, layers_of, sizes_of, step

# For each part, "W" of shape (layers, width, fan-in) and "b" of shape (layers, width). Empty parts are left out.
Weights: TypeAlias = dict[str, dict[str, Any]]
Shapes: TypeAlias = tuple[tuple[str, tuple[int, int, int]], ...]

_PARTS = {"first": slice(0, 1), "between": slice(1, -1), "last": slice(-1, None)}
_PADDING = Layer(C_W=0, C_b=0, gamma=1, lambda_b=0, lambda_W=0, fan_in=1, t=1)


class Part(NamedTuple):
    """What each layer of one part really is. A layer of padding has no rows."""

    rows: Any
    layers: Layer


Layout: TypeAlias = dict[str, Part]


def shapes_of(nets: Sequence[MLP], features: int) -> Shapes:
    depth, outputs = max(net.depth for net in nets), sizes_of(nets[0], features)[-1]
    if depth == 1:
        return (("first", (1, outputs, features)),)
    width = max(max(net.widths[:-1]) for net in nets)
    shapes = {"first": (1, width, features), "between": (depth - 2, width, width), "last": (1, outputs, width)}
    return tuple((part, shape) for part, shape in shapes.items() if shape[0])


def parameter_count(shapes: Shapes) -> int:
    return sum(layers * rows * (fan_in + 1) for _, (layers, rows, fan_in) in shapes)


def blank(shapes: Shapes) -> Weights:
    """The shapes of the weights."""
    dtype = working_dtype()
    return {part: {"W": jax.ShapeDtypeStruct(s, dtype), "b": jax.ShapeDtypeStruct(s[:2], dtype)} for part, s in shapes}


def layout_of(net: MLP, shapes: Shapes, features: int, lambda_b: Any, lambda_W: Any, scaling: float) -> Layout:
    sizes, layers = sizes_of(net, features), layers_of(net, features, working_dtype(), lambda_b, lambda_W)
    if scaling and net.depth > 1:
        # With the output's factor inside the last layer's weights, their variance shrinks and their rate stays.
        last, power = np.arange(net.depth) == net.depth - 1, sizes[-2] ** scaling
        shrink, speed = (np.where(last, *both).astype(working_dtype()) for both in ((1 / power, 1), (1, power)))
        layers = layers._replace(
            C_W=layers.C_W * shrink,
            C_b=layers.C_b * shrink,
            lambda_b=layers.lambda_b * speed,
            lambda_W=layers.lambda_W * speed,
        )
    whole = Part(np.array(sizes[1:]), layers)

    def padded(part: str, count: int) -> Part:
        def pad(values: Any, fill: int) -> Any:
            values = values[_PARTS[part]]
            return namespace(values).pad(values, (0, count - len(values)), constant_values=fill)

        return jax.tree.map(pad, whole, Part(0, _PADDING._replace(norm=layers.norm)))

    return {part: padded(part, shape[0]) for part, shape in shapes}


def draw(key: Array, layout: Layout, shapes: Shapes) -> Weights:
    """One network, with the distribution of `net.init`."""
    # A single flat draw, since each one is slow to compile.
    noise = _random.normal(key, (parameter_count(shapes),), working_dtype())
    weights = {}
    for part, shape in shapes:
        rows, layers = layout[part]
        W, b, noise = jnp.split(noise, [math.prod(shape), math.prod(shape) + math.prod(shape[:2])])
        scales = _roots(layout[part], shape, layers.C_W, layers.C_b)
        # Padding holds its neurons at 1, away from 0, where a slope may be undefined.
        idle = jnp.where(np.arange(shape[1]) < rows[:, None], 0, 1 - layers.gamma[:, None])
        weights[part] = {"W": scales["W"] * W.reshape(shape), "b": scales["b"] * b.reshape(shape[:2]) + idle}
    return weights


def root_rates(layout: Layout, shapes: Shapes) -> Weights:
    """√Λ."""
    return {name: _roots(part := layout[name], s, part.layers.lambda_W, part.layers.lambda_b) for name, s in shapes}


def forward(
    sigma: Program, layout: Layout, weights: Weights, X: Float[Array, "inputs features"]
) -> Float[Array, "inputs outputs"]:
    def only(part: str) -> tuple[Layer, Any]:
        return layout[part].layers.at(0), affine_of({name: values[0] for name, values in weights[part].items()})

    def onward(z: Array, item: tuple[Part, Any]) -> tuple[Array, None]:
        (rows, layer), own = item
        return lax.cond(rows > 0, lambda: step(sigma, layer, affine_of(own), z), lambda: z), None

    z = step(None, *only("first"), X)
    if "between" in weights:
        # Computing a layer again is quicker than storing what a branch leaves behind.
        z, _ = lax.scan(jax.checkpoint(onward, prevent_cse=False), z, (layout["between"], weights["between"]))
    return step(sigma, *only("last"), z) if "last" in weights else z


def unpadded(weights: Any, net: MLP) -> list[dict[str, Any]]:
    """The layout of `net.init`, behind any leading axes."""
    shapes = list(itertools.pairwise(sizes_of(net, weights["first"]["W"].shape[-1])))
    return [
        {"W": weights[part]["W"][..., index, :rows, :fan_in], "b": weights[part]["b"][..., index, :rows]}
        for part, layers in _PARTS.items()
        for index, (fan_in, rows) in enumerate(shapes[layers] if part in weights else ())
    ]


def _roots(part: Part, shape: tuple[int, int, int], of_W: Any, of_b: Any) -> dict[str, Array]:
    """√(of_W / fan-in) for each real weight and √of_b for each real bias, with 0 for padding."""
    rows, columns = np.arange(shape[1]) < part.rows[:, None], np.arange(shape[2]) < part.layers.fan_in[:, None]
    W = rows[:, :, None] * (columns * jnp.sqrt(of_W / part.layers.fan_in)[:, None])[:, None, :]
    return {"W": W, "b": rows * jnp.sqrt(of_b)[:, None]}
