"""The tangent kernel of any model beside neural-tangents at each setting, and the cost of eigenvalues."""

from collections.abc import Iterator

from benchmarks._measure import Row, cold
from benchmarks.kernels import PEER

SETUP = """
import os, statistics, sys, time, types
os.environ["TQDM_DISABLE"] = "1"
import jax, jax.numpy as jnp, numpy as np
rng = np.random.default_rng(0)
def draw(*shapes):
    return [tuple(jnp.asarray(rng.normal(size=s) / np.prod(shape[:-1]) ** 0.5) for s in (shape, shape[-1]))
            for shape in shapes]
def seconds(call, repeats=9):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]), float(jnp.linalg.norm(result)))
"""
MLP = """
params, X = draw((64, 512), (512, 512), (512, 10)), jnp.asarray(rng.normal(size=(64, 64)))
def f(params, z):
    for W, b in params[:-1]:
        z = jnp.tanh(z @ W + b)
    return z @ params[-1][0] + params[-1][1]
"""
CNN = """
params = draw((3, 3, 3, 32), (3, 3, 32, 32), (3, 3, 32, 32), (2048, 10))
X = jnp.asarray(rng.normal(size=(64, 8, 8, 3)))
def f(params, z):
    for W, b in params[:-1]:
        z = jax.nn.relu(jax.lax.conv_general_dilated(z, W, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")) + b)
    return z.reshape(len(z), -1) @ params[-1][0] + params[-1][1]
"""
OURS = """
from companion import metrics
kernel = lambda params, X: metrics.tangent_kernel(f, params, X, full={full})
for call in (jax.jit(kernel), kernel):
    seconds(lambda: call(params, X))
"""
THEIRS = """
import warnings; warnings.simplefilter("ignore")
sys.modules["neural_tangents.experimental"] = types.ModuleType("experimental")
# Its fastest setting looks for these where an earlier JAX had them.
from jax.extend import source_info_util
jax.interpreters.ad.source_info_util, jax.interpreters.ad.config = source_info_util, jax.config
import neural_tangents as nt
for implementation in (1, 2, 3):
    function = nt.empirical_ntk_fn(f, () if {full} else (-1,), vmap_axes=0, implementation=implementation)
    kernel = jax.jit(lambda params, X: function(X, None, params))
    seconds(lambda: kernel(params, X))
"""
EIGENVALUES = """
from companion import metrics
H = metrics.hessian(f, params, X, np.arange(64) % 10)
seconds(lambda: H.top_eigenvalues(10), 1)
"""


def times(script: str, **where: object) -> tuple[list[float], list[float]]:
    pairs = [list(map(float, line.split())) for line in cold(SETUP + script, **where).output]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def run() -> Iterator[Row]:
    for name, model in (("MLP 64-512-512-10", MLP), ("CNN of three layers and 32 channels", CNN)):
        for full in (False, True):
            (jitted, plain), ours = times(model + OURS.format(full=full))
            theirs, sizes = times(model + THEIRS.format(full=full), python=str(PEER))
            if max(sizes + ours) > 1.001 * min(sizes + ours):
                raise RuntimeError(f"The kernels differ: their norms are {ours} and {sizes}.")
            result = f"{jitted / min(theirs):.2f} of neural-tangents' best time, {min(theirs) * 1000:.1f} ms"
            yield (
                f"`tangent_kernel`, {name}, 64 inputs, full={full}",
                f"{result}; {plain * 1000:.0f} ms without jit",
                "1",
            )
    (seconds,), _ = times(MLP + EIGENVALUES)
    yield "`top_eigenvalues(10)` of that MLP's Hessian", f"{seconds:.1f} s", ""
