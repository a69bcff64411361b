"""Running any function of a key for many networks: in batches, in bounded memory, and on every device."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from companion import _arguments, _random
from companion._arrays import blocks_of, namespace
from companion._compiling import compiled
from companion._diagnostics import require_memory, warn_of_overflow
from companion._precision import is_traced, is_tracing, working_dtype
from companion._program import Program, freeze
from companion._progress import progress_bar
from companion._types import Integer
from companion.ensemble._statistics import mean_over

_REAL = (jnp.bool_, jnp.integer, jnp.floating)
_MOST_NETWORKS = 2**31 - 1
_LARGEST_BATCH = 2**14
# The numbers that a batch computes, in all.
_WORK_OF_A_BATCH = 2**24
# A CPU wants a batch to stay in its cache. An accelerator wants far more to do at once.
_ACCELERATOR_FACTOR = 64


def run(key: Array | np.ndarray, f: Callable[[Any], Any], networks: Integer = 1000, *, progress: bool = True) -> Any:
    """`f(key)` for each of many independent keys, stacked along a new first axis.

    It gives what `jax.vmap(f)(jax.random.split(key, networks))` does, but a batch at a time, so that any number
    of networks with real weights fits in memory.

    Args:
        key: A JAX random key.
        f: A JAX function from one key to an array, or to a list or dictionary of arrays.
        networks: The number of keys.
        progress: Show a bar once the call has lasted two seconds.

    >>> from companion import MLP
    >>> net = MLP(depth=3, width=16, outputs=2)
    >>> run(jax.random.key(0), lambda key: net.apply(net.init(key, 4), np.eye(4)), 100).shape
    (100, 4, 2)
    """
    key, program, networks = _checked(key, f, networks, 1)
    require_room(networks, program.result, "ensemble.average")
    found = joined(_without_nan(for_keys(key, program, networks, progress)))
    for leaf in jax.tree.leaves(found):
        warn_of_overflow("f", leaf, "Rescale it.")
    return jax.device_put(found)


def average(
    key: Array | np.ndarray, f: Callable[[Any], Any], networks: Integer = 1000, *, progress: bool = True
) -> Any:
    """The mean of what `run` gives, with an `Estimate` in place of each array, in memory that does not grow.

    >>> found = average(jax.random.key(0), lambda key: jax.random.normal(key, (3,)) ** 2, 10_000)
    >>> bool((abs(found.mean - 1) < 4 * found.stderr).all())
    True
    """
    key, program, networks = _checked(key, f, networks, 2)
    shapes, structure = jax.tree.flatten(program.result)

    def flat(batch: Any) -> Any:
        return namespace(batch).concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(batch)], axis=1)

    found = mean_over(map(flat, _without_nan(for_keys(key, program, networks, progress))), working_dtype(*shapes), "f")
    places = np.split(np.arange(sum(each.size for each in shapes)), np.cumsum([each.size for each in shapes])[:-1])
    return jax.tree.unflatten(
        structure, [found[at.reshape(each.shape)] for at, each in zip(places, shapes, strict=True)]
    )


def of_a_key(f: Callable[..., Any], key: Array, *rows: Any, derivatives: int = 1) -> Program:
    try:
        return freeze(lambda key, *rows: f(_random.quick(key), *rows), key, *rows, derivatives=derivatives)
    except Exception:  # some of JAX, such as its Poisson sampler, takes only its own keys. Any other error comes again
        return freeze(f, key, *rows, derivatives=derivatives)


def for_keys(key: Array, f: Program, networks: int, progress: bool, *data: Any) -> Iterator[Any]:
    """`f(key, *rows)` for each network, batch by batch. Each array of `data` has a row for each network."""
    return batches(key, partial(mapped, f), networks, batch_size(_WORK_OF_A_BATCH, f.work), progress, f, *data)


def batch_size(budget: int, each: int) -> int:
    """It does not depend on the number of networks, so another number compiles nothing."""
    budget *= 1 if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR
    return int(np.clip(budget // max(each, 1), 1, _LARGEST_BATCH))


def batches(
    key: Array, draw: Callable[..., Any], networks: int, size: int, progress: bool, given: Any, *data: Any
) -> Iterator[Any]:
    """`draw(keys, *rows)` for `size` networks on each device at a time, as NumPy arrays. `given` is what it reads.

    Network k depends only on the key and on k. In a trace all come at once, as JAX arrays.
    """
    if networks > _MOST_NETWORKS:
        raise ValueError(f"networks must be at most {_MOST_NETWORKS:,}, got {networks:,}.")
    if is_tracing(key, given, data):
        numbers = blocks_of(networks, size)
        found = jax.lax.map(lambda batch: draw(*batch), (_random.fold_in(key, numbers), *(d[numbers] for d in data)))
        yield jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:networks], found)
        return

    # An argument or a setting that names a device keeps the work there.
    pinned = jax.config.values["jax_default_device"] or any(
        getattr(a, "committed", False) for a in jax.tree.leaves((key, given))
    )
    devices = [] if pinned else jax.local_devices()
    # A batch of factorisations on a CPU waits for a free thread, for ever if each device has taken one.
    devices = devices[:-1] if jax.default_backend() == "cpu" else devices
    spread = NamedSharding(Mesh(np.array(devices), "networks"), PartitionSpec("networks")) if len(devices) > 1 else None
    size *= max(len(devices), 1)
    with progress_bar(networks, "networks", progress) as bar:
        for start in range(0, networks, size):
            numbers, count = np.minimum(np.arange(start, start + size), networks - 1), min(size, networks - start)
            batch = _random.fold_in(key, numbers), *(d[numbers] for d in data)
            found = draw(*(jax.device_put(batch, spread) if spread else batch))
            yield jax.tree.map(lambda part, count=count: np.asarray(part)[:count], found)
            bar.update(count)


def joined(found: Iterator[Any]) -> Any:
    return jax.tree.map(lambda *parts: parts[0] if len(parts) == 1 else np.concatenate(parts), *found)


def require_room(networks: int, one: Any, instead: str) -> None:
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
    require_memory(f"The results of {networks:,} networks", networks * size, f"Lower networks, or use {instead}.")


@compiled
def mapped(f: Program, *batch: Any) -> Any:
    return jax.vmap(f.__call__)(*batch)


def _checked(key: Any, f: Any, networks: Any, fewest: int) -> tuple[Array, Program, int]:
    key, networks = _arguments.random_key(key), _arguments.whole_number("networks", networks, minimum=fewest)
    _arguments.require_function("f", f, "of one random key")
    try:
        program = of_a_key(f, key)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "f must be a JAX function of one random key. Write it with jax.numpy in place of numpy or math, and "
            f"with jnp.where in place of if. It raised {type(error).__name__}."
        ) from error
    leaves = jax.tree.leaves(program.result)
    if not leaves or not all(any(jnp.issubdtype(leaf.dtype, kind) for kind in _REAL) for leaf in leaves):
        raise TypeError(f"f must return real numbers, got {program.result}. Return an array, or a list of arrays.")
    return key, program, networks


def _without_nan(found: Iterator[Any]) -> Iterator[Any]:
    for batch in found:
        if not is_traced(batch) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(batch)):
            raise ValueError("f gave NaN for some key. Look for a logarithm, a root or a ratio taken at 0.")
        yield batch
