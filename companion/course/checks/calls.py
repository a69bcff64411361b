"""Telling a student which call of their function failed a test that they cannot see."""

import inspect
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

# A longer argument is cut to its ends.
_MOST_CHARACTERS = 1_200
_MOST_ENTRIES = 200


@contextmanager
def naming_the_last_call(name: str) -> Iterator[None]:
    """An error in the block gains the arguments of the block's last call to the notebook's function `name`."""
    scopes = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    notebook = next((scope for scope in scopes if scope.get("__name__") == "__main__"), {})
    function = notebook.get(name)
    if not callable(function) or inspect.isclass(function):
        yield
        return
    notebook[name] = watched = _Watched(function, name, notebook)
    try:
        yield
    except Exception as error:
        if watched.last_call:
            _append(error, f"The test's last call was\n{_describe(function, name, *watched.last_call)}")
        raise
    finally:
        if notebook.get(name) is watched:
            notebook[name] = function


class _Watched:
    """Stands in for a function. A tracer would miss the calls of one that JAX has compiled."""

    def __init__(self, function: Callable[..., Any], name: str, notebook: dict[str, Any]) -> None:
        self.__wrapped__, self.__doc__, self._name, self._notebook = function, function.__doc__, name, notebook
        self.last_call: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        self.last_call = _snapshot(arguments), _snapshot(options)
        # The function's calls to itself are not the test's.
        bound, self._notebook[self._name] = self._notebook.get(self._name), self.__wrapped__
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            self._notebook[self._name] = bound

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), attribute)


def _snapshot(value: Any, depth: int = 6) -> Any:
    """The function may change its arguments."""
    if type(value) in (list, tuple) and depth:
        return type(value)(_snapshot(entry, depth - 1) for entry in value)
    if type(value) is dict and depth:
        return {key: _snapshot(entry, depth - 1) for key, entry in value.items()}
    return value.copy() if isinstance(value, np.ndarray | set) else value


def _append(error: Exception, text: str) -> None:
    """The error keeps its type, which tells the grader what kind of fault it is."""
    if isinstance(error, AssertionError) or error.args == (str(error),):
        error.args = (f"{error}\n{text}".lstrip(),)
    else:
        error.add_note(text)


def _describe(function: Callable[..., Any], name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    labels = [""] * len(arguments)
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(function).parameters.values())[: len(arguments)]
        if [parameter.kind for parameter in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * len(arguments):
            labels = [f"{parameter.name}=" for parameter in parameters]
    labels += [f"{key}=" for key in options]
    values = [*arguments, *options.values()]
    call = f"{name}({', '.join(label + _as_code(value) for label, value in zip(labels, values, strict=True))})"
    definitions = [line for value in values for line in _definition(value)]
    return "\n".join([call, *(["where", *definitions] if definitions else [])])


def _definition(value: Any) -> list[str]:
    """For a function that the test made, the arrays and numbers that it reads, and its source."""
    if not (inspect.isfunction(value) and value.__module__ == "__main__"):
        return []
    lines = []
    with suppress(OSError, ValueError):
        found = inspect.getclosurevars(value)
        for name, read in sorted({**found.globals, **found.nonlocals}.items()):
            if isinstance(read, np.ndarray | jax.Array | int | float):
                lines.append(f"{name} = {_as_code(read)}")
        lines.append(textwrap.dedent(inspect.getsource(value)).rstrip())
    return lines


def _as_code(value: Any, depth: int = 6) -> str:
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        with suppress(TypeError):  # JAX's random keys have no NumPy form.
            return _array_as_code(np.asarray(value), "np" if isinstance(value, np.ndarray) else "jnp")
    if isinstance(value, np.random.Generator):
        return "np.random.default_rng()"
    if callable(value) and hasattr(value, "__name__"):
        return "np." * (getattr(np, value.__name__, None) is value) + value.__name__
    if type(value) in (list, tuple) and depth:
        inside = ", ".join(_as_code(entry, depth - 1) for entry in value[:_MOST_CHARACTERS])
        text = f"[{inside}]" if type(value) is list else f"({inside}{',' * (len(value) == 1)})"
    else:
        text = repr(value.item() if isinstance(value, np.generic) else value)
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _array_as_code(array: np.ndarray, module: str) -> str:
    if array.size <= _MOST_ENTRIES and len(text := repr(array.tolist())) <= _MOST_CHARACTERS:
        return f"{module}.array({text})"
    first = ", ".join(map(repr, array.flat[:4].tolist()))
    return f"<an array of shape {array.shape} that starts {first[:_MOST_CHARACTERS]}>"
