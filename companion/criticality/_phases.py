"""Where the variance ends up, and in which phase, over a plane of initialisations."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from companion import _arguments, flow
from companion._roots import GRID
from companion._types import Numbers, Scalar, ScalarFunction
from companion.criticality._search import points_of
from companion.gaussian import Profile, single
from companion.network import checked_activation, profile_of

_MOST_CELLS = 100_000
# A susceptibility this close to 1 is 1, but for the rounding of C_W and C_b.
_MARGINAL = 1e-9
_LAYERS_TO_SETTLE = 300


class PhaseDiagram(NamedTuple):
    """What `phase_diagram` returns. Each array has a row for each C_b and a column for each C_W, if those are lists.

    Attributes:
        K_star: The fixed point that the input's variance flows to.
        chi_parallel: χ∥ there, the factor by which a layer multiplies K − K*.
        chi_perpendicular: χ⊥ there: below 1 nearby inputs merge, above 1 they separate.
        phase: "ordered", "chaotic", "edge of chaos", "critical" or "exploding".

    >>> found = phase_diagram("tanh", C_W=[0.5, 1.0, 2.0], C_b=[0.0, 0.1])
    >>> found.phase.shape, found.chi_perpendicular[0, :2].round(3).tolist()
    ((2, 3), [0.5, 1.0])
    """

    K_star: np.ndarray
    chi_parallel: np.ndarray
    chi_perpendicular: np.ndarray
    phase: np.ndarray


def phase_diagram(
    activation: str | ScalarFunction,
    C_W: Numbers,
    C_b: Numbers,
    gamma: Scalar = 0.0,
    *,
    mean_square: Scalar = 1.0,
) -> PhaseDiagram:
    """The fixed point that an input's variance flows to, for every pair of C_W and C_b.

    Args:
        activation: A name, or any JAX function.
        C_W: A number or a list, along the last axis of the result.
        C_b: A number or a list, along the first axis, as Matplotlib's `pcolormesh(C_W, C_b, …)` wants.
            The limit is 100,000 pairs.
        gamma: The strength of the skip connections.
        mean_square: |x|²/n₀ of the input. It matters where there are several fixed points.

    Returns:
        `.K_star`, `.chi_parallel`, `.chi_perpendicular` and `.phase`, which is "ordered" if χ⊥ < 1,
        "chaotic" if χ⊥ > 1, "edge of chaos" between them, "critical" if χ∥ = 1 as well, and "exploding" if
        the variance passes 1e10. There K* is infinity, and the susceptibilities are those at 1e10.

    >>> phase_diagram("tanh", C_W=[0.5, 1.0, 2.0], C_b=0.0).phase.tolist()
    ['ordered', 'critical', 'chaotic']
    """
    profile = profile_of(checked_activation(activation))
    profile.require_continuous("χ⊥")
    weights, biases = _axis("C_W", C_W), _axis("C_b", C_b)
    _arguments.require_variance("mean_square", mean_square)
    skip, size = _arguments.host_scalar("gamma", gamma) ** 2, _arguments.host_scalar("mean_square", mean_square)
    if weights.size * biases.size > _MOST_CELLS:
        raise ValueError(f"C_W and C_b make {weights.size * biases.size:,} pairs, past {_MOST_CELLS:,}. Use fewer.")

    b, w = (part.ravel() for part in np.meshgrid(biases, weights, indexing="ij"))
    found = phases_of(profile, w, b, skip, b + w * size)
    return PhaseDiagram(*(part.reshape(biases.shape + weights.shape) for part in found))


@np.errstate(all="ignore")
def phases_of(profile: Profile, C_W: np.ndarray, C_b: np.ndarray, skip: float, start: np.ndarray) -> PhaseDiagram:
    """For lists of C_W, C_b and the first layer's variance."""
    K = _destination(profile, C_W, C_b, skip, np.clip(start, 0, GRID[-2]))
    curvature, slope = single(profile, np.clip(K, 1e-300, GRID[-1]), "∂² σ²", "σ′²")
    settled = (K > 0) & (K < np.inf)
    profile.report("χ⊥", slope.relative_error[settled], np.float64)
    parallel, perpendicular = (
        np.where(C_W > 0, C_W * np.where(K == 0, flow.at_origin(profile)[1], np.where(np.isnan(part), np.inf, part)), 0)
        + skip
        for part in (curvature.value / 2, slope.value)
    )
    edge = abs(perpendicular - 1) <= _MARGINAL
    conditions = [np.isinf(K), edge & (abs(parallel - 1) <= _MARGINAL), edge, perpendicular < 1]
    phase = np.select(conditions, ["exploding", "critical", "edge of chaos", "ordered"], "chaotic")
    return PhaseDiagram(K, parallel, perpendicular, phase)


def _axis(name: str, values: Any) -> np.ndarray:
    _arguments.require_variance(name, values)
    array = _arguments.host_array(name, values)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"{name} must be a number or a list of them, not a grid, got shape {array.shape}.")
    return array


def _destination(profile: Profile, C_W: np.ndarray, C_b: np.ndarray, skip: float, start: np.ndarray) -> np.ndarray:
    """The first fixed point that the variance meets, going the way that it moves."""
    (g,) = flow.noisy_means(profile, GRID, "σ²")
    if (np.diff(g.value) < -g.noise[1:] - g.noise[:-1]).any():
        # Where a larger variance gives a smaller one, the flow can leap over a fixed point. So follow it first.
        # It cannot cycle: √K ⟨σ²⟩ never falls, which keeps χ∥ above −½ at a fixed point.
        log_g = scipy.interpolate.CubicSpline(
            np.log(GRID), np.log(np.clip(np.nan_to_num(g.value, nan=np.inf), 1e-300, 1e300))
        )
        for _ in range(_LAYERS_TO_SETTLE):
            following = np.minimum(C_b + C_W * np.exp(log_g(np.log(start))) + skip * start, GRID[-2])
            start = np.where(start > GRID[0], following, start)

    stuck = (start == 0) & (C_W * flow.at_origin(profile)[0] == 0) & (C_b == 0)
    direction = np.where(stuck, 0, flow.drift(profile, np.maximum(start, 1e-300), C_W, C_b, skip).sign)
    cell, K = flow.fixed_variances(profile, C_W, C_b, skip)
    above, below = np.full(len(start), np.inf), np.zeros(len(start))
    np.minimum.at(above, cell, np.where(K >= start[cell] * (1 - 1e-12), K, np.inf))
    np.maximum.at(below, cell, np.where(K <= start[cell] * (1 + 1e-12), K, 0))
    # From a stretch where the layer is linear to rounding, as hard tanh is, the variance does not move.
    result = np.select([direction > 0, direction < 0], [above, below], start)

    # At a critical variance the drift reaches 0 without changing sign, which fixes only half its digits.
    for K_star in (point.K_star for point in points_of(profile) if point.K_star):
        on_the_way = (np.minimum(start, result) <= K_star * 1.001) & (np.maximum(start, result) >= K_star * 0.999)
        result[on_the_way & (abs(flow.drift(profile, np.array(K_star), C_W, C_b, skip).value) < 1e-11)] = K_star
    return result
