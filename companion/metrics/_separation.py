"""Showing from a model's traces, and from none of its values, that each example's outputs are what it gives alone.

The model is traced on two numbers of examples. An axis whose length differs between the traces holds the examples,
and every operation must be one that is known to work along that axis row by row. The trace on one example must then
do the same arithmetic. Whatever is not known counts as mixing, which costs time and never accuracy.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from companion._compiling import MOST_PROGRAMS
from companion._program import Program
from companion.metrics._model import Bound
from companion.metrics._trees import same_leaves

# The axis of a value that holds the examples, or None if they all share the value.
Axis: TypeAlias = int | None

# If one of these combined examples, its result would have no axis of them, or two.
_ROW_BY_ROW = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy
    cos cosh device_put digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma
    log log1p logistic lt max min mul name ne neg not or pow real reduce_precision rem round rsqrt select_n
    sharding_constraint sign sin sinh sqrt square stop_gradient sub tan tanh xor
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    broadcast_in_dim dot_general squeeze stack top_k transpose unstack
""".split()  # noqa: SIM905
# These work along the axes that this setting names, and row by row along the others.
_ALONG = {"concatenate": "dimension", "iota": "dimension", "sort": "dimension", "rev": "dimensions"}
_ALONG |= dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split"], "axis")
_CALLS = {"jit", "pjit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "cond", "scan"}
# Settings that only repeat the shapes of a step's values.
_SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}


class _MayMix(Exception):
    pass


def on_one_example(model: Bound) -> Program | None:
    """The model on one example, if that is sure to give each example's outputs. Otherwise None."""
    examples = model.Z.shape[0]
    if examples == 1:
        return model.f
    try:
        one, few = (model.on_examples(count, "tangent_kernel") for count in (1, 3 if examples == 2 else 2))
    except Exception:  # a model that needs its whole batch can fail in any way on another
        return None
    same_constants = all(same_leaves(model.f.constants, other.constants) for other in (one, few))
    return one if same_constants and _separates(model.f.code, few.code, one.code) else None


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _separates(whole: Any, few: Any, one: Any) -> bool:
    examples = whole.result.shape[0]
    try:
        _follow(whole.jaxpr, few.jaxpr, (examples, few.result.shape[0]))
    except _MayMix:
        return False
    return _on_one(whole.jaxpr, few.jaxpr, examples) == _on_one(one.jaxpr, one.jaxpr, 1)


def _follow(jaxpr: Any, other: Any, counts: tuple[int, int]) -> None:
    """Raise unless these traces, on `counts` examples, take the same steps, and each keeps the examples apart."""
    _require(_wiring(jaxpr) == _wiring(other))
    for step, twin in zip(jaxpr.eqns, other.eqns, strict=True):
        inputs = [_axis(*pair, counts) for pair in zip(step.invars, twin.invars, strict=True)]
        outputs = [_axis(*pair, counts) for pair in zip(step.outvars, twin.outvars, strict=True)]
        _require(_settings(step) == _settings(twin))
        for body, other_body in zip(_bodies(step), _bodies(twin), strict=True):
            _require(same_leaves(getattr(body, "consts", ()), getattr(other_body, "consts", ())))
            _follow(_opened(body), _opened(other_body), counts)
        if step.primitive.name == "scan" and step.params["length"] != twin.params["length"]:
            _require(step.params["length"] == counts[0] and _is_a_map(step, twin))
        elif step.primitive.name not in _CALLS and any(axis is not None for axis in inputs + outputs):
            _require(outputs and outputs[0] is not None and _keeps_rows(step, inputs, outputs[0]))


def _axis(value: Any, twin: Any, counts: tuple[int, int]) -> Axis:
    """An axis may hold several rows for each example, which then lie together."""
    shape, other = getattr(value.aval, "shape", ()), getattr(twin.aval, "shape", ())
    _require(len(shape) == len(other))
    axes = [k for k in range(len(shape)) if shape[k] != other[k]]
    if not axes:
        return None
    _require(len(axes) == 1 and shape[axes[0]] * counts[1] == other[axes[0]] * counts[0])
    _require(shape[axes[0]] % counts[0] == 0)
    return axes[0]


def _keeps_rows(step: Any, inputs: list[Axis], axis: int) -> bool:
    """Whether each example's part of the result, along `axis`, is made from that example's part of the inputs."""
    name, settings = step.primitive.name, step.params
    if name in _ROW_BY_ROW:
        return True
    if name in _ALONG:
        return axis not in np.ravel(settings[_ALONG[name]])
    if not inputs:
        return False
    source, before, after = inputs[0], step.invars[0].aval.shape, step.outvars[0].aval.shape
    numbers = settings.get("dimension_numbers")
    if name == "tile":
        return bool(before[axis] in (1, after[axis]))
    if source is None:
        return bool(name == "gather")
    if name == "reshape":
        return settings["dimensions"] is None and math.prod(before[:source]) == math.prod(after[:axis])
    if name in ("slice", "dynamic_slice"):
        return bool(before[source] == after[axis])
    if name == "dynamic_update_slice":
        return bool(step.invars[1].aval.shape[source] == before[source] and inputs[1] == source)
    if name == "pad":
        return not any(settings["padding_config"][axis])
    if name == "conv_general_dilated":
        return source == numbers.lhs_spec[0] and inputs[1] is None and settings["batch_group_count"] == 1
    if name in ("reduce_window_max", "reduce_window_min", "reduce_window_sum"):
        steps = (settings[each][axis] for each in ("window_dimensions", "window_strides", "base_dilation"))
        return set(steps) == {1} and not any(settings["padding"][axis])
    if name == "gather":
        whole = settings["slice_sizes"][source] == before[source] and source not in numbers.start_index_map
        return whole or source in numbers.operand_batching_dims
    if name in ("scatter", "scatter-add"):
        window = inputs[2] in numbers.update_window_dims and step.invars[2].aval.shape[inputs[2]] == before[source]
        return (
            window and source not in numbers.scatter_dims_to_operand_dims
        ) or source in numbers.operand_batching_dims
    return False


def _is_a_map(step: Any, twin: Any) -> bool:
    """Whether a scan over the examples carries nothing from one to the next, and sees no other."""
    body, other = step.params["jaxpr"], twin.params["jaxpr"]
    stacked = [v.aval.shape != inner.shape for v, inner in zip(step.outvars, body.out_avals, strict=True)]
    return all(stacked) and (body.in_avals, body.out_avals) == (other.in_avals, other.out_avals)


def _wiring(jaxpr: Any) -> list[Any]:
    """Each step's primitive, and where its inputs come from."""
    places = {v: k for k, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    places |= {v: (k, j) for k, step in enumerate(jaxpr.eqns) for j, v in enumerate(step.outvars)}
    steps = [(step.primitive, len(step.outvars), _sources(step.invars, places)) for step in jaxpr.eqns]
    return [*steps, _sources(jaxpr.outvars, places)]


def _on_one(jaxpr: Any, other: Any, examples: int) -> list[Any]:
    """What a trace would do to one example, apart from axes of length 1, which JAX adds and drops as it likes."""
    places: dict[Any, Any] = {v: k for k, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    steps: list[Any] = []
    for step, twin in zip(jaxpr.eqns, other.eqns, strict=True):
        pairs = zip([*step.invars, *step.outvars], [*twin.invars, *twin.outvars], strict=True)
        shapes = [_shape_for_one(*pair, examples) for pair in pairs]
        sources, action = _sources(step.invars, places), _action(step, shapes)
        if action is None:
            places[step.outvars[0]] = sources[0]
            continue
        places |= {v: (len(steps), j) for j, v in enumerate(step.outvars)}
        bodies = zip(_bodies(step), _bodies(twin), strict=True)
        inside = [_on_one(_opened(body), _opened(other_body), examples) for body, other_body in bodies]
        steps.append((step.primitive, sources, action, inside))
    return [*steps, _sources(jaxpr.outvars, places)]


def _shape_for_one(value: Any, twin: Any, examples: int) -> list[int]:
    lengths = zip(getattr(value.aval, "shape", ()), getattr(twin.aval, "shape", ()), strict=True)
    return [length if length == other else length // examples for length, other in lengths]


def _action(step: Any, shapes: list[list[int]]) -> Any:
    """What tells a step from others of its primitive, given its values' shapes. None if it moves no number."""
    name, settings = step.primitive.name, step.params
    long_shapes = [[length for length in shape if length != 1] for shape in shapes]

    def among_long(axes: Sequence[int], shape: list[int]) -> list[int]:
        return [sum(length != 1 for length in shape[:axis]) for axis in axes if shape[axis] != 1]

    if name in ("reshape", "squeeze", "broadcast_in_dim") and math.prod(shapes[0]) == math.prod(shapes[-1]):
        return settings["dimensions"] if name == "reshape" else None
    if name == "transpose":
        order = among_long(settings["permutation"], shapes[0])
        return None if order == sorted(order) else (long_shapes, order)
    if name == "dot_general":
        numbers = settings["dimension_numbers"]
        return long_shapes, [among_long(pair[side], shapes[side]) for pair in numbers for side in (0, 1)]
    if name == "gather":
        return long_shapes, among_long(settings["dimension_numbers"].start_index_map, shapes[0]), settings["mode"]
    return shapes, _settings(step)


def _sources(values: Sequence[Any], places: dict[Any, Any]) -> list[Any]:
    """A number that is written into the trace counts by its value, since it may be the number of examples."""
    return [np.asarray(v.val).tobytes() if hasattr(v, "val") else places[v] for v in values]


def _settings(step: Any) -> dict[str, Any]:
    # A call's settings are its bodies, and rules that cannot be compared.
    if step.primitive.name in _CALLS:
        return {"reverse": step.params.get("reverse")}
    return {name: each for name, each in step.params.items() if name not in _SHAPES and not hasattr(each, "eqns")}


def _bodies(step: Any) -> list[Any]:
    settings = [*step.params.values(), *step.params.get("branches", ())]
    return [each for each in settings if hasattr(each, "eqns")]


def _opened(body: Any) -> Any:
    return getattr(body, "jaxpr", body)


def _require(condition: Any) -> None:
    if not condition:
        raise _MayMix
