"""G₂, the scale of every result, carried as a logarithm until the last step."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import constant, namespace
from companion._diagnostics import warn, warn_of_overflow, wider_range
from companion._precision import is_traced, to_device
from companion.network import MLP, layers_of, profile_of, require_mlp, require_no_norm


class Scaled(NamedTuple):
    """The numbers `factor` × exp(`log_size`).

    The logarithm gives the range. It cannot hold a zero, nor the derivatives there, so those are left to the factor,
    which is never large.
    """

    factor: Float[Any, "..."]
    log_size: Float[Any, "..."]

    @staticmethod
    def of(values: Float[Any, "..."]) -> "Scaled":
        """Numbers that are not negative. Each factor is 1 or 0, and carries all the derivatives."""
        xp = namespace(values)
        size = constant(xp.where(values == 0, 1, values))
        return Scaled(values / size, xp.log(size))

    def power(self, m: int) -> "Scaled":
        return Scaled(self.factor**m, float(m) * self.log_size)

    def times_exp(self, logarithm: Float[np.ndarray, "..."]) -> "Scaled":
        return Scaled(self.factor, self.log_size + logarithm.astype(self.log_size.dtype))

    def log(self) -> Float[Array, "..."]:
        """The logarithm, with a finite gradient at 0."""
        is_zero = self.factor == 0
        return self.log_size + jnp.where(is_zero, -np.inf, jnp.log(jnp.where(is_zero, 1, self.factor)))

    def value(self, what: str, mend: str) -> Float[Array, "..."]:
        """The numbers themselves, with a warning where they leave the floating-point range."""
        is_zero = self.factor == 0
        # A zero stays 0 at any size, where 0 · ∞ would be NaN.
        largest = math.floor(math.log(np.finfo(self.log_size.dtype).max))
        size = jnp.exp(jnp.where(is_zero & (self.log_size > largest), largest, self.log_size))
        value = self.factor * size
        warn_of_overflow(what, value, mend)
        if not is_traced(value) and (~np.asarray(is_zero) & np.isfinite(self.log_size) & (np.asarray(size) == 0)).any():
            warn(f"{what} underflows {value.dtype} and is returned as 0. {mend}{wider_range(value.dtype)}")
        return value


def require_linear(net: Any) -> None:
    require_mlp(net)
    if net.activation != "linear" and profile_of(net.activation).shape.slopes != (1, 1):
        raise ValueError(
            f"net has activation={net.activation!r}, but these results are for linear networks. "
            "Use net.replace(activation='linear')."
        )
    require_no_norm(net, "the law of a linear network", "flow.single_input")
    for name in ("C_b", "gamma"):
        if not is_traced(value := getattr(net, name)) and np.any(value):
            raise ValueError(f"net has {name}={value}, but these results need 0. Use net.replace({name}=0).")


def gain(net: MLP, dtype: Any) -> Scaled:
    """∏ C_W up to each layer. It is NaN for a traced C_b or γ that is not 0, which no check could refuse."""
    C_W = Scaled.of(layers_of(net, 1, dtype, host=True).C_W)
    log_size = C_W.log_size.cumsum()
    if is_traced(net.C_b, net.gamma):
        is_plain = (_held_fixed(jnp.asarray(net.C_b)) == 0).all() & (net.gamma == 0)
        log_size = _arguments.nan_unless(is_plain, jnp.asarray(log_size))
    return Scaled(C_W.factor.cumprod(), log_size)


@jax.custom_jvp
def _held_fixed(C_b: Any) -> Any:
    return C_b


@_held_fixed.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "These results hold at C_b = 0 only, so they have no derivative in C_b. Differentiate in C_W or x "
        "alone, or use flow.single_input."
    )


def largest_entry(X: Float[Any, "*inputs features"]) -> Float[Any, "*inputs 1"]:
    """The size by which to divide an input so that its square can neither overflow nor underflow."""
    largest = constant(abs(X).max(axis=-1, keepdims=True))
    return namespace(X).where(largest > 0, largest, 1)


def G2(net: Any, x: Any) -> Scaled:
    """G₂ at each layer, after checking the arguments."""
    require_linear(net)
    values, dtype = _arguments.one_input(x)
    scale = largest_entry(values)
    square = Scaled.of(((values / scale) ** 2).mean(keepdims=True))
    weights = gain(net, dtype)
    log_size = weights.log_size + 2 * namespace(scale).log(scale) + square.log_size
    return Scaled(to_device(weights.factor * square.factor, dtype, x), to_device(log_size, dtype, x))
