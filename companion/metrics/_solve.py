"""A linear solve that tells the truth about its residual."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from companion import _arguments
from companion._compiling import Static, compiled
from companion._diagnostics import warn
from companion._precision import ENABLE_FLOAT64, is_traced, is_tracing
from companion._program import Program, freeze
from companion.metrics._conjugate_gradient import Product, Vector
from companion.metrics._search import Search
from companion.metrics._trees import Tree

# The limit of a solve whose caller set none.
MOST_PRODUCTS = 10_000
# How long compiled code runs before Python can see an interrupt, and about how many numbers it computes in that time.
_SECONDS_AT_ONCE = 0.2
_NUMBERS_AT_ONCE = 20_000_000
# A stretch of this many products will probably finish the solve.
_MANY_PRODUCTS = 100

# From its arguments to A, b and M. b is a pytree, and A and M act on it flattened.
System: TypeAlias = Callable[..., tuple[Product, Tree, Product | None]]


class Solution(NamedTuple):
    """The result of an iterative method. One that has not converged warns, unless you set `max_iterations`.

    Attributes:
        value: The best answer found, as a pytree like the parameters.
        residual: What is left of the equation, relative to the size of the gradient.
        converged: Whether `residual` is within the tolerance.
        iterations: How many steps that took.

    >>> from companion import metrics
    >>> singular = metrics.fisher(lambda w, X: X @ w, np.zeros(2), [[1.0, 0.0]], "squared_error")
    >>> solution = singular.solve([1.0, 1.0], damping=0.0, max_iterations=10)
    >>> bool(solution.converged), round(float(solution.residual), 3)
    (False, 0.707)
    """

    value: Tree
    residual: Array
    converged: Array
    iterations: Array


class _Progress(NamedTuple):
    search: Search
    # None until a stretch has run.
    solution: Solution | None = None
    unfinished: Array | None = None


def solve(A: Product, b: Vector, tolerance: Any, budget: Any, definite: bool, M: Product | None = None) -> Solution:
    """Solve A x = b for a symmetric A, with M as a guess at A⁻¹. Derivatives are those of the exact solution."""

    def run(A: Product, b: Vector) -> tuple[Vector, tuple[Array, Array]]:
        search = Search.start(b, definite, M).resumed(A, M, tolerance, budget, budget)
        # A float count, since custom_linear_solve cannot differentiate past an integer.
        return search.x * search.scale, (search.residual, search.used.astype(b.dtype))

    x, report = jax.lax.custom_linear_solve(A, b, run, symmetric=True, has_aux=True)
    residual, used = jax.lax.stop_gradient(report)
    return _solution(x, residual, used, tolerance)


def solve_system(system: System, arguments: tuple[Any, ...], tolerance: Any, budget: Any, definite: bool) -> Solution:
    """`solve`, compiled. On concrete values it returns to Python often, so that it can be interrupted."""
    if is_tracing(arguments, tolerance, budget):
        return _at_once(Static([system, definite]), arguments, tolerance, budget)
    A, M, b, (stride, pause), progress = _begun(Static([system, definite]), arguments, tolerance, budget)
    while progress.solution is None or progress.unfinished:
        pause, began = min(pause + stride, budget), time.perf_counter()
        progress = _resumed(A, M, progress.search, b, tolerance, budget, pause)
        jax.block_until_ready(progress.unfinished)
        stride = 1 + int(stride * min(10, _SECONDS_AT_ONCE / (time.perf_counter() - began)))
    return progress.solution


@compiled
def _at_once(settings: Static, arguments: tuple[Any, ...], tolerance: Any, budget: Any) -> Solution:
    system, definite = settings
    A, b, M = system(*arguments)
    flat, unravel = ravel_pytree(b)
    solution = solve(A, flat, tolerance, budget, definite, M)
    return solution._replace(value=unravel(solution.value))


@compiled
def _begun(
    settings: Static, arguments: tuple[Any, ...], tolerance: Any, budget: Any
) -> tuple[Program, Program | None, Tree, Static, _Progress]:
    """A and M leave with the forward pass and the factors as their constants, so no later stretch repeats those."""
    system, definite = settings
    A, b, M = system(*arguments)
    flat = ravel_pytree(b)[0]
    product, guess = freeze(A, flat), None if M is None else freeze(M, flat)
    work = sum(each.work + sum(map(np.size, each.constants)) for each in (product, guess) if each)
    search, stride = Search.start(flat, definite, M), 1 + _NUMBERS_AT_ONCE // work
    if stride < _MANY_PRODUCTS:
        return product, guess, b, Static([stride, 0]), _Progress(search)
    # A second call would take as long as a small solve itself.
    return product, guess, b, Static([stride, stride]), _resumed(product, guess, search, b, tolerance, budget, stride)


@compiled
def _resumed(
    A: Program, M: Program | None, search: Search, b: Tree, tolerance: Any, budget: Any, pause: Any
) -> _Progress:
    search = search.resumed(A, M, tolerance, budget, pause)
    solution = _solution(search.x * search.scale, search.residual, search.used, tolerance)
    value = ravel_pytree(b)[1](solution.value)
    return _Progress(search, solution._replace(value=value), search.unfinished(tolerance, budget))


def _solution(x: Vector, residual: Array, used: Array, tolerance: Any) -> Solution:
    return Solution(x, residual, (residual <= tolerance) & jnp.isfinite(x).all(), used.astype(jnp.int32))


def warn_unless_converged(what: str, mend: str, residual: Any, converged: Any, iterations: Any) -> None:
    """In a trace the warning comes when the code runs."""
    if is_traced(residual, converged, iterations):
        report = partial(warn_unless_converged, what, mend)
        jax.debug.callback(report, jax.lax.stop_gradient(residual), converged, iterations)
    elif not converged:
        rounding = f" Rounding may be the cause: raise tolerance, or run the model in float64, with {ENABLE_FLOAT64}."
        wider = "" if residual.dtype == np.float64 else rounding
        warn(
            f"{what} has not converged: after {int(iterations):,} iterations its residual is {float(residual):.2g} of "
            f"the gradient. {mend}{wider} To accept an unfinished answer, set max_iterations."
        )


def checked_tolerance(tolerance: Any, dtype: np.dtype) -> Any:
    if tolerance is None:
        return 1e-10 if dtype == np.float64 else 1e-4
    return not_negative("tolerance", tolerance)


def checked_count(name: str, value: Any) -> Any:
    """It fixes no shape, so it may be traced, as by `optax.inject_hyperparams`."""
    return value if is_traced(value) else _arguments.whole_number(name, value)


def not_negative(name: str, value: Any) -> Any:
    number = _arguments.scalar(name, value)
    if not is_traced(number) and number < 0:
        raise ValueError(f"{name} cannot be negative: use 0 or more, not {number:g}.")
    return number


def positive(name: str, value: Any) -> Any:
    number = _arguments.scalar(name, value)
    if not is_traced(number) and number <= 0:
        raise ValueError(f"{name} must be above 0, got {number:g}.")
    return number
