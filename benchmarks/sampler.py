"""The weight-free sampler against real weights, and its memory on a long run."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from benchmarks._measure import Row, cold, median_seconds
from companion import MLP, ensemble

WIDTH, DEPTH = 256, 32
NET = MLP(DEPTH, WIDTH, "tanh")
X = jnp.ones((1, WIDTH))


def lean_network(key: Array) -> Float[Array, " width"]:
    """Real weights at their fastest: one layer's at a time, and no biases."""

    def layer(signal: Array, key: Array) -> tuple[Array, Array]:
        z = jax.random.normal(key, (WIDTH, WIDTH)) @ signal / WIDTH**0.5
        return jnp.tanh(z), z

    return jax.lax.scan(layer, X[0], jax.random.split(key, DEPTH))[1][-1]


def run() -> Iterator[Row]:
    key = jax.random.key(0)
    lean = jax.jit(jax.vmap(lean_network))
    stored = jax.jit(jax.vmap(lambda key: NET.apply(NET.init(key, WIDTH), X)))
    counts = 8192, 32, 8, 32, 128
    seconds = median_seconds(
        partial(ensemble.sample, key, NET, X, counts[0], progress=False),
        partial(stored, jax.random.split(key, counts[1])),
        *(partial(lean, jax.random.split(key, count)) for count in counts[2:]),
    )
    ours, with_init, *with_scan = (total / count for total, count in zip(seconds, counts, strict=True))
    yield "`ensemble.sample`, width 256, depth 32, one input", f"{ours * 1e6:.0f} µs a network", ""
    yield "against `vmap` of `net.init` and `net.apply`", f"{with_init / ours:.0f}× as fast", "200×"
    yield (
        "against `vmap` of a lean scan, at its best batch size",
        f"{min(with_scan) / ours:.0f}× as fast",
        "200×",
    )

    cost = cold(
        "import jax; from companion import MLP, ensemble\n"
        f"ensemble.single_input(jax.random.key(0), MLP({DEPTH}, {WIDTH}), [1.0], 10**6, progress=False)"
    )
    yield (
        "`ensemble.single_input`, a million such networks",
        f"{cost.gigabytes:.2f} GB, {cost.seconds:.0f} s",
        "1 GB",
    )
