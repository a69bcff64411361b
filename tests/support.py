"""What several files of tests need of the package."""

from contextlib import contextmanager

import jax.monitoring
import jax.numpy as jnp
import pytest

from companion import network

_COMPILED = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **details: _COMPILED.append(details.get("fun_name")) if "backend_compile" in event else None
)


@contextmanager
def compilations():
    """A list that ends up with the name of each program compiled inside."""
    start, found = len(_COMPILED), []
    yield found
    found += _COMPILED[start:]


def disguised(name):
    """Too slight a change to matter, but it hides the closed form."""
    sigma = network.activation(name)

    def hidden(z):
        return sigma(z) + (1e-11 * jnp.tanh(z) if name == "relu" else 0)

    assert not network.profile_of(hidden).has_closed_form
    return hidden


def import_nnx():
    """Flax NNX uses JAX's internals, so the newest JAX often breaks it for a while."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
