"""Running a trace one operation at a time, with nested calls and loops over layers opened up.

A caller can then find the operation that makes a value, and change it, whatever `jit` or `scan` it was written in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from companion._program import Program, freeze

_MOST_TURNS = 256
_ROW_TAKERS = ("slice", "split", "unstack", "squeeze", "reshape", "reduce_sum")


def unrolled(program: Program, *arguments: Any) -> Program:
    """The same function as one list of operations. A row that is taken from a loop's results is that turn's value."""

    def flat(*arguments: Any) -> Any:
        results = _Opener().run(program.code.jaxpr, program.constants, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(program.result), results)

    return freeze(flat, *arguments)


def evaluate(
    jaxpr: Any,
    constants: Sequence[Any],
    arguments: Sequence[Any],
    operate: Callable[[Any, list[Any]], list[Any]],
    change: Callable[[Any, Any], Any] = lambda variable, value: value,
) -> list[Any]:
    """`jax.core.eval_jaxpr`, with `operate(step, inputs)` for each operation. `change` sees each new value."""
    values: dict[Any, Any] = {}

    def write(variables: Sequence[Any], found: Sequence[Any]) -> None:
        values.update({v: change(v, value) for v, value in zip(variables, found, strict=True)})

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if hasattr(v, "val") else values[v] for v in variables]

    write([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    last_use = {v: step for step in jaxpr.eqns for v in variables_of(step)}
    last_use |= {v: None for v in jaxpr.outvars if not hasattr(v, "val")}
    for step in jaxpr.eqns:
        write(step.outvars, operate(step, read(step.invars)))
        # Real arrays would otherwise fill the memory.
        for v in {v for v in variables_of(step) if last_use[v] is step}:
            del values[v]
    return read(jaxpr.outvars)


def operate(step: Any, inputs: list[Any]) -> list[Any]:
    # Older versions of JAX give the functions that a step calls apart from its settings.
    bound = step.primitive.get_bind_params(step.params)
    functions, settings = bound if isinstance(bound, tuple) else ((), bound)
    found = step.primitive.bind(*functions, *inputs, **settings)
    return list(found) if step.primitive.multiple_results else [found]


def pruned(jaxpr: Any, results: Sequence[Any]) -> Any:
    """A trace for `evaluate` that gives these variables, and runs only what they need."""
    needed, steps = {v for v in results if not hasattr(v, "val")}, []
    for step in reversed(jaxpr.eqns):
        if needed.intersection(step.outvars):
            needed.update(variables_of(step))
            steps.append(step)
    return _Trace(jaxpr.constvars, jaxpr.invars, steps[::-1], results)


def variables_of(step: Any) -> list[Any]:
    """A step's inputs, without the numbers that are written into it."""
    return [v for v in step.invars if not hasattr(v, "val")]


class _Trace(NamedTuple):
    constvars: Any
    invars: Any
    eqns: Any
    outvars: Any


class _Opener:
    def __init__(self) -> None:
        # By its identity, each stack that a loop made, and its rows.
        self._stacks: dict[int, tuple[Any, list[Any]]] = {}

    def run(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        return evaluate(jaxpr, constants, arguments, self._operate)

    def _call(self, inner: Any, inputs: list[Any]) -> list[Any]:
        return self.run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), inputs)

    def _operate(self, step: Any, inputs: list[Any]) -> list[Any]:
        name = step.primitive.name
        if name in ("jit", "pjit", "remat2", "checkpoint"):
            return self._call(step.params["jaxpr"], inputs)
        if name == "scan" and (found := self._loop_over_layers(step, inputs)):
            return found
        found = operate(step, inputs)
        if name in _ROW_TAKERS and id(inputs[0]) in self._stacks:
            return self._rows_taken(step, self._stacks[id(inputs[0])][1], found)
        return found

    def _loop_over_layers(self, step: Any, inputs: list[Any]) -> list[Any] | None:
        body, turns = step.params["jaxpr"], step.params["length"]
        whole = sum(v.aval.shape == inner.shape for v, inner in zip(step.invars, body.in_avals, strict=True))
        carried = sum(v.aval.shape == inner.shape for v, inner in zip(step.outvars, body.out_avals, strict=True))
        own = sum(each.size for each in (*body.in_avals[whole:], *body.out_avals[carried:]))
        # A loop over time shares its weights among its turns, and is left as it is.
        if not 0 < turns <= _MOST_TURNS or own < sum(each.size for each in body.in_avals[:whole]):
            return None
        shared, state, kept = inputs[: whole - carried], inputs[whole - carried : whole], {}
        for turn in range(turns)[:: -1 if step.params["reverse"] else 1]:
            found = self._call(body, [*shared, *state, *(values[turn] for values in inputs[whole:])])
            state, kept[turn] = found[:carried], found[carried:]
        columns = zip(*(kept[turn] for turn in range(turns)), strict=True)
        return [*state, *(self._noted(jnp.stack(rows), list(rows)) for rows in columns)]

    def _rows_taken(self, step: Any, rows: list[Any], found: list[Any]) -> list[Any]:
        shape, name = jnp.shape(rows[0]), step.primitive.name
        if len(found) == len(rows) and all(each.shape == shape for each in found) and not step.params.get("axis"):
            return rows
        if name in ("slice", "split") and all(each.shape[1:] == shape for each in found):
            start, stride = step.params.get("start_indices", [0])[0], (step.params.get("strides") or [1])[0]
            rest = iter(rows[start::stride])
            return [self._noted(each, [next(rest) for _ in range(len(each))]) for each in found]
        return found

    def _noted(self, stack: Any, rows: list[Any]) -> Any:
        self._stacks[id(stack)] = stack, rows
        return stack
