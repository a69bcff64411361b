"""ν as a function of the skip, and the depth and skip that it suggests. All in float64, and not traceable."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from companion import _arguments
from companion._types import Integer, Scalar, ScalarFunction
from companion.criticality import nu_at, required_point

# Values of γ, ever closer to 1.
_SKIPS = np.append(np.linspace(0, 0.9, 10), 1 - np.geomspace(0.05, 1e-9, 14))


class Skip(NamedTuple):
    """What `optimal_skip` returns. The fields are named as the arguments of `MLP` are.

    Attributes:
        gamma: γ*, the least skip strength that allows the aspect ratio.
        C_W: The critical variance of a weight with that skip, times its fan-in.
        C_b: The critical variance of a bias with that skip.

    >>> from companion import MLP
    >>> skip = optimal_skip("tanh", r=0.24, outputs=10)
    >>> net = MLP(24, 100, "tanh", C_W=skip.C_W, C_b=skip.C_b, gamma=skip.gamma)
    >>> round(skip.gamma, 3), round(skip.C_W, 3)
    (0.841, 0.293)
    """

    gamma: float
    C_W: float
    C_b: float


def nu(activation: str | ScalarFunction, gamma: Scalar, cross_layer: bool = True) -> float:
    """ν in V/(nK²) ≈ νℓ/n, at the stable critical point or else the half-stable one.

    It is the slope once ℓ ≫ 1/(1 − |γ|). Where K is constant, in the Hermite coefficients c_p of C_W σ²/K,

        ν = Σ_{p≥1} c_p² (1 + γ^p) / (1 − γ^p)

    Args:
        activation: A name, or any JAX function.
        gamma: The strength of the skip, between −1 and 1.
        cross_layer: False gives the single-step value, which keeps the fraction only for p = 2. Real
            networks follow it for linear, abs and the class K* = 0, but not for ReLU.

    >>> round(nu("relu", 0.5**0.5), 4), round(nu("relu", 0.5**0.5, cross_layer=False), 4)
    (5.4425, 2.25)
    """
    # A skip only scales a critical point, so one search serves every γ that has one.
    gamma = _arguments.host_scalar("gamma", gamma)
    return nu_at(required_point(activation, 0.0 if abs(gamma) < 1 else gamma), gamma, bool(cross_layer))


def optimal_aspect_ratio(
    activation: str | ScalarFunction, gamma: Scalar, outputs: Integer, cross_layer: bool = True
) -> float:
    """r* = 4/((20 + 3 n_L) ν), where the third-order series for the outputs' mutual information peaks.

    The exact information keeps rising, so r* marks where the expansion in depth over width stops holding.
    It is not a measured optimum of accuracy.

    >>> round(optimal_aspect_ratio("relu", 0.0, outputs=10), 6)
    0.016
    """
    return _peak(outputs) / nu(activation, gamma, cross_layer)


def optimal_skip(activation: str | ScalarFunction, r: Scalar, outputs: Integer, cross_layer: bool = True) -> Skip:
    """The smallest γ ≥ 0 with r ≤ r*(γ), as `.gamma`, with the critical `.C_W` and `.C_b` for it.

    It is 0 for a network that is shallow enough already. For ReLU it then jumps, since a weak skip raises ν.

    >>> skip = optimal_skip("tanh", r=0.24, outputs=10)
    >>> round(skip.gamma**4, 6), round(skip.C_W + skip.gamma**2, 6)
    (0.5, 1.0)
    """
    r = _arguments.host_scalar("r", r)
    if r < 0:
        raise ValueError(f"r is depth divided by width, so it cannot be negative. Use 0 or more, not {r:g}.")
    point, peak = required_point(activation, 0.0), _peak(outputs)

    def excess(gamma: float) -> float:
        return nu_at(point, float(gamma), bool(cross_layer)) * r / peak - 1

    first = next((k for k, gamma in enumerate(_SKIPS) if excess(gamma) <= 1e-14), None)
    if first is None:
        raise ValueError(f"r = {r:g} would need a gamma within 1e-9 of 1. Lower r.")
    gamma = _SKIPS[first].item()
    if first and excess(gamma) < 0:
        gamma = scipy.optimize.brentq(excess, _SKIPS[first - 1], gamma, xtol=1e-14)
    return Skip(gamma, (1 - gamma**2) * point.C_W, (1 - gamma**2) * point.C_b)


def _peak(outputs: Any) -> float:
    """The ε = νr at which the series peaks."""
    return 4 / (20 + 3 * _arguments.whole_number("outputs", outputs))
