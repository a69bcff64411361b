"""A linear solve that tells the truth about its residual."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from companion import _arguments
from companion._diagnostics import warn
from companion._precision import ENABLE_FLOAT64, is_traced
from companion.metrics._conjugate_gradient import Product, Vector, conjugate_gradient
from companion.metrics._minres import minres
from companion.metrics._trees import Tree, norm, size_of

# The limit of a solve whose caller set none.
MOST_PRODUCTS = 10_000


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


def solve(A: Product, b: Vector, tolerance: Any, budget: Any, definite: bool, M: Product | None = None) -> Solution:
    """Solve A x = b for a symmetric A, with M as a guess at A⁻¹. Derivatives are those of the exact solution."""
    method = conjugate_gradient if definite else minres

    def run(A: Product, b: Vector) -> tuple[Vector, tuple[Array, Array]]:
        scale = size_of(b)
        b = b / scale
        length = norm(b)
        goal = tolerance * length

        # A method's running residual drifts from the true one, so it is restarted for as long as that helps.
        def restart(state: tuple[Array, ...]) -> Any:
            x, r, left, used, _ = state
            change, products = method(A, r, goal / 2, budget - used, M)
            r = b - A(x + change)
            # Conjugate gradient's first answer is a good step even if its residual is large.
            keep = (norm(r) < left) | (definite & (used == 0) & jnp.isfinite(norm(r)))
            again = norm(r) < left / 2
            return jnp.where(keep, x + change, x), r, jnp.where(keep, norm(r), left), used + products, again

        def unfinished(state: tuple[Array, ...]) -> Array:
            *_, left, used, again = state
            return again & (left > goal) & (used < budget)

        start = (jnp.zeros_like(b), b, length, jnp.int32(0), jnp.array(True))
        x, _, left, used, _ = jax.lax.while_loop(unfinished, restart, start)
        # A float count, since custom_linear_solve cannot differentiate past an integer.
        return x * scale, (left / jnp.where(length == 0, 1, length), used.astype(b.dtype))

    x, report = jax.lax.custom_linear_solve(A, b, run, symmetric=True, has_aux=True)
    residual, used = jax.lax.stop_gradient(report)
    return Solution(x, residual, (residual <= tolerance) & jnp.isfinite(x).all(), used.astype(jnp.int32))


def warn_unless_converged(what: str, mend: str, residual: Any, converged: Any, iterations: Any) -> None:
    """In a trace the warning comes when the code runs."""
    if is_traced(residual, converged, iterations):
        report = partial(warn_unless_converged, what, mend)
        jax.debug.callback(report, jax.lax.stop_gradient(residual), converged, iterations)
    elif not converged:
        wider = "" if residual.dtype == np.float64 else f" Rounding may be the cause: try {ENABLE_FLOAT64}."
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
