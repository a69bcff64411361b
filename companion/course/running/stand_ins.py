"""A solution that stands in for a lost answer, with the solution's values and the answer's habits.

Like the runtime, it is sent to the kernel as text, and imports nothing of ours.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
# A kind of value, then the forms of its first entries. It is JSON, so that it outlasts a kernel.
Form = list[Any]
# The forms of what a test passed to an answer, by "arguments", and of what came back, by "result".
Habits = dict[str, Any]

_SEQUENCES = {"list": list, "tuple": tuple}
_ENTRIES_LOOKED_AT = 4
_DEEPEST = 4
# Relative to the largest number of a result.
_NEGLIGIBLE = 1e-6


def is_function(value: Any) -> bool:
    return callable(value) and not inspect.isclass(value)


def observed(answer: Any, solution: Any, habits: Habits) -> Any:
    """The answer, which now notes its habits as it is called."""
    if not (is_function(answer) and is_function(solution)):
        habits["result"] = _form(answer)
        return answer

    def observing(*arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            passed = inspect.signature(solution).bind(*arguments, **options).arguments
            habits["arguments"] = {name: _form(value) for name, value in passed.items()}
        result = answer(*arguments, **options)
        # An empty list or a single number shows less of a habit than a full result does.
        habits["result"] = max(habits.get("result", []), _form(result), key=lambda form: (len(form), len(str(form))))
        return result

    return observing


def stand_in(answer: Any, solution: Any, habits: Habits) -> Any:
    if not (is_function(answer) and is_function(solution)):
        return _in_form(solution, habits.get("result"))

    @functools.wraps(solution)
    def standing_in(*arguments: Any, **options: Any) -> Any:
        try:
            call = inspect.signature(answer).bind(*arguments, **options)
            passed, extras = _translated(call, inspect.signature(solution))
        except (TypeError, ValueError):
            return _in_form(solution(*arguments, **options), habits.get("result"))
        form = habits.get("result")
        if extras and (plain := _tried(answer, call, left_out=extras)) is not None:
            own = _tried(answer, call, left_out=set())
            if not _agree(own, plain):
                # The solution cannot say what they mean, and to ignore them could hide the caller's own mistake.
                return answer(*arguments, **options)
            form = _form(own)
        for name, value in passed.arguments.items():
            passed.arguments[name] = _in_form(value, habits.get("arguments", {}).get(name))
        return _in_form(solution(*passed.args, **passed.kwargs), form)

    return standing_in


def _translated(call: inspect.BoundArguments, wanted: inspect.Signature) -> tuple[inspect.BoundArguments, set[str]]:
    """A call of the answer as one of the solution, and the names of the arguments that have no place in that."""
    own = call.signature.parameters
    kinds = {parameter.kind for parameter in (*own.values(), *wanted.parameters.values())}
    if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        raise TypeError("the arguments cannot be paired")
    renamed = (name for name in own if name not in wanted.parameters)
    partners = {name: name if name in own else next(renamed, "") for name in wanted.parameters}
    passed = wanted.bind_partial()
    for name, partner in partners.items():
        if partner in call.arguments:
            passed.arguments[name] = call.arguments[partner]
        elif partner and wanted.parameters[name].default is inspect.Parameter.empty:
            passed.arguments[name] = own[partner].default
    extras = call.arguments.keys() - partners.values()
    return passed, {name for name in extras if call.arguments[name] is not own[name].default}


def _tried(answer: Function, call: inspect.BoundArguments, left_out: set[str]) -> Any:
    """What the answer returns without those arguments, or None if it fails."""
    trial = call.signature.bind_partial()
    with contextlib.suppress(Exception):
        # It may change its arguments, or draw from a generator among them.
        trial.arguments.update(copy.deepcopy({name: call.arguments[name] for name in call.arguments.keys() - left_out}))
        return answer(*trial.args, **trial.kwargs)
    return None


def _agree(one: Any, other: Any) -> bool:
    import numpy as np

    with contextlib.suppress(TypeError, ValueError):
        a, b = (np.concatenate([np.ravel(leaf) for leaf in _leaves(value)]) for value in (one, other))
        return bool(a.shape == b.shape and np.allclose(a, b, rtol=0, atol=_NEGLIGIBLE * np.abs(b).max()))
    return False


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _leaves(entry)
    else:
        yield value


def _form(value: Any, depth: int = _DEEPEST) -> Form:
    if isinstance(value, list | tuple) and depth:
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, *(_form(entry, depth - 1) for entry in value[:_ENTRIES_LOOKED_AT])]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return ["numpy"]
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return ["jax.numpy"]
    return ["number"] if isinstance(value, int | float) else []


def _in_form(value: Any, form: Form | None) -> Any:
    """The same numbers in the same shape. What does not fit the form is left as it is."""
    if not (form and _form(value)):
        return value
    kind, *entries = form
    with contextlib.suppress(TypeError, ValueError):
        if kind in _SEQUENCES:
            forms = entries or [[]]
            converted = [_in_form(entry, forms[min(k, len(forms) - 1)]) for k, entry in enumerate(value)]
            # A named tuple keeps its names.
            is_named = kind == "tuple" and hasattr(value, "_make")
            return value._make(converted) if is_named else _SEQUENCES[kind](converted)
        if kind == "number":
            return value.item() if getattr(value, "shape", None) == () else value
        array = __import__(kind, fromlist=["asarray"]).asarray(value)
        if array.dtype != object:
            return array if array.ndim else array[()]
    return value
