"""Conjugate gradient, for a positive definite matrix.

JAX's own divides by zero on a singular matrix and does not count its iterations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Vector: TypeAlias = Float[Array, " size"]
Product: TypeAlias = Callable[[Any], Any]


class ConjugateGradient(NamedTuple):
    """A search that lowers ½ xᵀAx − bᵀx from x = 0, with M as a positive definite guess at A⁻¹.

    It stops short at a direction with no positive curvature, so x always points downhill.
    """

    x: Array
    r: Array
    direction: Array
    overlap: Array
    products: Array
    sound: Array

    @classmethod
    def start(cls, b: Vector, M: Product | None) -> "ConjugateGradient":
        return cls(jnp.zeros_like(b), b, jnp.zeros_like(b), jnp.ones((), b.dtype), jnp.int32(0), jnp.array(True))

    def step(self, A: Product, M: Product | None) -> "ConjugateGradient":
        z = self.r if M is None else M(self.r)
        overlap = jnp.sum(self.r * z)
        direction = z + jnp.where(self.products > 0, overlap / self.overlap, 0) * self.direction
        bent = A(direction)
        length = overlap / jnp.sum(direction * bent)
        x, r = self.x + length * direction, self.r - length * bent
        sound = (length > 0) & jnp.isfinite(jnp.sum(r * r) + jnp.max(jnp.abs(x)))
        return ConjugateGradient(jnp.where(sound, x, self.x), r, direction, overlap, self.products + 1, sound)

    def unfinished(self, goal: Any, budget: Any) -> Array:
        """Whether |b − Ax| is above `goal`, and another product is allowed and can help."""
        return self.sound & (jnp.linalg.norm(self.r) > goal) & (self.products < budget)


def conjugate_gradient(A: Product, b: Vector, goal: Any, budget: Any) -> Vector:
    start = ConjugateGradient.start(b, None)
    return jax.lax.while_loop(lambda s: s.unfinished(goal, budget), lambda s: s.step(A, None), start).x
