"""Training a grid of networks, learning rates and seeds in one call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from companion import _arguments, _labels
from companion._arrays import for_each, namespace
from companion._diagnostics import require_memory
from companion._precision import is_traced, is_tracing, to_device, working_dtype
from companion._progress import progress_bar
from companion._types import Inputs, Integer, Numbers, Scalar
from companion.network import MLP, has_skip, require_mlp, sigma_of, sizes_of
from companion.training import _padded
from companion.training._descent import Cell, Plan, Task, descend
from companion.training._objective import objective
from companion.training._optimizer import checked_optimizer
from companion.training._runs import Description, Runs


def train(
    key: Array | np.ndarray,
    net: MLP | Sequence[MLP],
    X: Inputs,
    y: Any,
    learning_rate: Numbers,
    *,
    steps: Integer,
    seeds: Integer = 1,
    loss: str = "cross_entropy",
    optimizer: Callable[[Any], Any] | None = None,
    batch_size: Integer | None = None,
    lambda_b: Numbers = 1.0,
    lambda_W: Numbers = 1.0,
    scaling: Scalar = 0.0,
    progress: bool = True,
) -> Runs:
    """Train every combination of network, learning rate and seed, with one compiled program.

        θ ↦ θ − η Λ ∇𝒥,    Λ = λ_b for a bias, and λ_W / fan-in for a weight

    The grid has the shape (networks, learning rates, seeds). One `net` or one `learning_rate`, given without a
    list, has no axis. A seed has the same random numbers for its weights and batches in every cell, and in every
    call with this key and these sizes. A run has diverged, and stops, once its loss is not finite or has grown a
    million times.

    Args:
        key: A JAX random key.
        net: An `MLP`, or a list of them with one activation, one norm and one number of outputs. Each is padded
            to the greatest depth and width in the list, so it takes that much memory, and the time of that width.
        X: The training inputs, of shape (examples, features).
        y: Their targets: labels from 0 or one-hot rows for cross-entropy, and real rows for squared error.
        learning_rate: η: a number, a list, or for a list of networks an array with a row of rates for each.
        steps: The number of updates.
        seeds: The number of runs in each cell.
        loss: "cross_entropy", or "squared_error", which is ½|z − y|².
        optimizer: A function from η to an Optax optimiser, such as `optax.adam`; gradient descent by default. It
            works on θ/√Λ, and sees all the layers between the first and the last as a single array.
        batch_size: The number of examples in a step, drawn with replacement. By default a step uses them all.
        lambda_b: λ_b, or a list with one for each layer.
        lambda_W: λ_W, likewise.
        scaling: s, from 0 for lazy training to 1 for the maximal update (μP). It multiplies the output by n^(−s/2) and
            every rate by n^s, with n the width of the last hidden layer. The output's factor is kept in the last
            layer's weights, so `net.apply` gives the right outputs. A network with skips takes only 0.
        progress: Show a bar once the call has lasted two seconds.

    >>> net = MLP(depth=3, width=32, activation="relu", C_W=2.0, outputs=1)
    >>> runs = train(jax.random.key(0), net, np.eye(2), [1, -1], [0.1, 100], steps=50, seeds=2, loss="squared_error")
    >>> runs.loss.shape, runs.diverged.tolist()
    ((2, 2, 50), [[False, False], [True, True]])
    """
    key, nets = _arguments.random_key(key), _checked_nets(net)
    given = X
    X, scaling = to_device(_arguments.inputs(X)[0], working_dtype(), X), _checked_scaling(scaling, nets)
    named, T = objective(nets[0], given, y, loss, X.dtype)
    etas, axes = _checked_learning_rates(learning_rate, None if isinstance(net, MLP) else len(nets))
    grid, steps = (*axes, _arguments.whole_number("seeds", seeds)), _arguments.whole_number("steps", steps)
    batch_size = None if batch_size is None else _arguments.whole_number("batch_size", batch_size)
    shapes, sigma, together = (
        _padded.shapes_of(nets, X.shape[1]),
        sigma_of(nets[0].activation, X.dtype),
        _side_by_side(),
    )
    if any(
        sigma_of(each.activation, X.dtype).identity != sigma.identity
        for each in nets
        if each.activation != nets[0].activation
    ):
        raise ValueError("The networks in net must have one activation. Call train once for each.")
    _require_room(X, math.prod(grid), shapes, steps, batch_size or len(X), together)
    plan = Plan(shapes, batch_size, named.losses, together)
    task = Task(plan, sigma, checked_optimizer(optimizer, _padded.blank(shapes)), key, X, T)

    layouts = [_padded.layout_of(each, shapes, X.shape[1], lambda_b, lambda_W, scaling) for each in nets]
    xp: Any = jnp if is_tracing(task, layouts, etas) else np
    row, column, seed = np.indices((*etas.shape, grid[-1]), np.uint32).reshape(3, -1)
    layout = jax.tree.map(lambda *parts: xp.stack(parts)[row], *layouts)
    cells = Cell(layout, xp.asarray(etas, X.dtype)[row, column], xp.asarray(seed))
    with progress_bar(len(seed) * (steps + 1), "steps", progress and xp is np) as bar:
        if together:
            initial, final, history = descend(task, cells, steps, lambda count: bar.update(count * len(seed)))
        else:
            leaves, structure = jax.tree.flatten(cells)
            initial, final, history = for_each(
                lambda *cell: descend(task, jax.tree.unflatten(structure, cell), steps, bar.update), *leaves
            )
    history = history.reshape(*grid, -1)
    if is_traced(T):
        # A target that would have been refused must not pass for a run that diverged.
        history = _arguments.nan_unless(~jnp.isnan(T).any(), history)
    # The variances may be traced, and are in the layout.
    described = Description(
        nets=tuple(each.replace(C_W=1.0, C_b=0.0, gamma=0.0) for each in nets),
        listed=not isinstance(net, MLP),
        loss=loss,
        features=_labels.column_names("X", given),
        outputs=_labels.output_names(y),
    )
    loss_history, diverged, layout, initial, final = jax.device_put(
        (history[..., :-1], xp.isinf(history[..., -1]), layout, initial, final)
    )
    return Runs(loss_history, diverged, layout, initial, final, sigma, described)


def _side_by_side() -> bool:
    # A CPU is quicker with one run at a time, which stays in its cache and can stop early.
    return jax.default_backend() != "cpu"


def _checked_nets(net: Any) -> list[MLP]:
    nets = list(net) if isinstance(net, Sequence) and not isinstance(net, str) else [net]
    if not nets:
        raise ValueError("net is an empty list. Pass an MLP, or a list of one or more.")
    for each in nets:
        require_mlp(each)
    if len(outputs := {sizes_of(each, 1)[-1] for each in nets}) > 1:
        raise ValueError(f"The networks in net have {sorted(outputs)} outputs. Give them all the same outputs=.")
    if len({each.norm for each in nets}) > 1:
        raise ValueError("The networks in net must have one norm. Call train once for each.")
    if len({each.depth == 1 for each in nets}) > 1:
        raise ValueError("net mixes depth 1, which has no hidden layer, with deeper networks. Train it on its own.")
    return nets


def _checked_scaling(scaling: Any, nets: list[MLP]) -> float:
    s = _arguments.host_scalar("scaling", scaling)
    if not 0 <= s <= 1:
        raise ValueError(f"scaling must lie from 0, for lazy training, to 1, for μP, got {s:g}.")
    if s and any(map(has_skip, nets)):
        raise ValueError("scaling shrinks the last layer's weights, which a skip goes round. Use gamma=0 or scaling=0.")
    return s


def _checked_learning_rates(learning_rate: Any, networks: int | None) -> tuple[Any, tuple[int, ...]]:
    """A row of rates for each network, and the axes that the caller asked for."""
    etas, _ = _arguments.real_numbers("learning_rate", learning_rate)
    if not etas.size or etas.ndim > 2 or (etas.ndim == 2 and len(etas) != networks):
        rows = f", or an array with a row for each of the {networks} networks" if networks else ""
        raise ValueError(f"learning_rate must be a number or a list of numbers{rows}, got shape {etas.shape}.")
    if not is_traced(learning_rate) and np.min(learning_rate) < 0:
        raise ValueError(f"learning_rate cannot be negative: use 0 or more, not {np.min(learning_rate):g}.")
    axes = ((networks,) if networks else ()) + etas.shape[-1:]
    return namespace(etas).broadcast_to(etas, (networks or 1, math.prod(etas.shape[-1:]))), axes


def _require_room(X: Array, runs: int, shapes: _padded.Shapes, steps: int, batch: int, together: bool) -> None:
    parameters, neurons = _padded.parameter_count(shapes), sum(math.prod(shape[:2]) for _, shape in shapes)
    # A step holds the gradient, the rates, the optimiser's memory, and every layer's signal.
    working = 5 * parameters + 3 * batch * neurons
    require_memory(
        f"Training {runs:,} network(s) of {parameters:,} parameters for {steps:,} steps",
        (runs * (2 * parameters + steps) + (runs if together else 1) * working) * X.dtype.itemsize,
        "Lower seeds, steps or batch_size, or train a part of the grid at a time.",
    )
