"""G₂, the scale of every result, carried as a logarithm until the last step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import constant, namespace
from companion._diagnostics import warn, warn_of_overflow, wider_range
from companion._precision import is_traced, to_device
from companion.network import MLP, layers_of, profile_of, require_mlp, require_no_norm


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


def safe_log(value: Float[Any, "*shape"]) -> Float[Any, "*shape"]:
    """The logarithm, with a finite gradient at 0."""
    xp = namespace(value)
    return xp.where(value == 0, -np.inf, xp.log(xp.where(value == 0, 1, value)))


def log_gain(net: MLP, dtype: Any) -> Float[Any, " depth"]:
    """log ∏ C_W. It is NaN for a traced C_b or γ that is not 0, which no check could refuse."""
    gain = safe_log(layers_of(net, 1, dtype, host=True).C_W).cumsum()
    if not is_traced(net.C_b, net.gamma):
        return gain
    return _arguments.nan_unless((_held_fixed(jnp.asarray(net.C_b)) == 0).all() & (net.gamma == 0), jnp.asarray(gain))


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


def log_G2(net: Any, x: Any) -> Float[Array, " depth"]:
    """log G₂ at each layer, after checking the arguments."""
    require_linear(net)
    values, dtype = _arguments.one_input(x)
    scale = largest_entry(values)
    return to_device(log_gain(net, dtype) + 2 * safe_log(scale) + safe_log(((values / scale) ** 2).mean()), dtype, x)


def exponentiate(what: str, logarithm: Float[Array, "*shape"], mend: str) -> Float[Array, "*shape"]:
    """exp, with a warning where the result leaves the floating-point range."""
    value = jnp.exp(logarithm)
    warn_of_overflow(what, value, mend)
    if not is_traced(value) and (np.isfinite(logarithm) & (np.asarray(value) == 0)).any():
        warn(f"{what} underflows {value.dtype} and is returned as 0. {mend}{wider_range(value.dtype)}")
    return value
