"""Gauss–Newton products and solves beside kfac-jax, which runs in its own environment."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks._measure import Row, cold

PEER = Path(__file__).parents[1] / ".peers" / "kfac-jax" / "bin" / "python"
ROUNDS, ITERATIONS = 5, 50

SETUP = """
import statistics, time
import jax, jax.numpy as jnp, numpy as np
rng = np.random.default_rng(0)
def draw(sizes):
    shapes = zip(sizes, sizes[1:])
    return [(jnp.asarray(rng.normal(size=(m, n)) / m**0.5), jnp.asarray(rng.normal(size=n) / 9)) for m, n in shapes]
def f(params, X):
    for W, b in params[:-1]:
        X = jnp.tanh(X @ W + b)
    return X @ params[-1][0] + params[-1][1]
params, v = draw({sizes}), draw({sizes})
X, y = jnp.asarray(rng.normal(size=(512, 64))), jnp.asarray(rng.integers(10, size=512))
def report(call, repeats):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]))
    return result
def length(tree):
    return float(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))) ** 0.5
"""
OURS = """
from companion import metrics
G = metrics.gauss_newton(f, params, X, y)
print(length(report(lambda: G @ v, 200)))
solution = report(lambda: G.solve(v, 1e-3, tolerance=0, max_iterations={iterations}), {solves})
assert solution.iterations == {iterations}
"""
THEIRS = """
import kfac_jax
def loss(params, batch):
    logits = f(params, batch[0])
    kfac_jax.register_softmax_cross_entropy_loss(logits, batch[1])
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), batch[1][:, None], axis=1))
curvature = kfac_jax.ImplicitExactCurvature(loss)
product = jax.jit(lambda params, batch, v: curvature.multiply_ggn((params, batch), v))
print(length(report(lambda: product(params, (X, y), v), 200)))
"""


def run() -> Iterator[Row]:
    setup, rounds = SETUP.format(sizes=(64, 256, 256, 10)), []
    # Taking turns lets a change in the machine's load fall on both alike.
    for _ in range(ROUNDS):
        product, our_length, solve = map(float, cold(setup + OURS.format(iterations=ITERATIONS, solves=9)).output)
        theirs, their_length = map(float, cold(setup + THEIRS, str(PEER)).output)
        if abs(our_length / their_length - 1) > 1e-3:
            raise RuntimeError(f"The two products differ: their lengths are {our_length} and {their_length}.")
        rounds.append((product / theirs, ITERATIONS * theirs / solve))
    product, solve = (
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        for ratios in zip(*rounds, strict=True)
    )
    yield "`G @ v`, 64-256-256-10, batch 512", f"{product} of kfac-jax's time", "1.1"
    name = f"`G.solve`, {ITERATIONS} iterations, against as many kfac-jax products"
    yield name, f"{solve} times as fast", "1.3"
    large = cold(SETUP.format(sizes=(64, 1000, 1000, 10)) + OURS.format(iterations=ITERATIONS, solves=1))
    yield "the same solve with 1,076,010 parameters", f"{large.gigabytes:.2f} GB", "2 GB"
