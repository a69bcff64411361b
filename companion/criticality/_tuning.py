"""Setting a network's variances to its critical point."""

import statistics
from typing import Any

from companion import _arguments
from companion.criticality._critical_point import CriticalPoint
from companion.criticality._search import critical_points, explain
from companion.network import MLP, require_mlp


def tune(net: MLP, *, finite_width: bool = True) -> MLP:
    """`net` with the C_W and C_b of its stable critical point, or else of a half-stable one.

    A network with a `norm` is critical just when γ = ±1. It is then returned as it is, and otherwise refused.

    Args:
        net: The network. Its activation, widths and gamma are kept.
        finite_width: Also correct C_W at order 1/n, where that stops the mean square from drifting away
            from the kernel. For tanh the factor is 1 + 2/(3n).

    >>> tune(MLP(depth=10, width=100, activation="relu")).C_W
    2.0
    >>> round(tune(MLP(depth=10, width=100, activation="tanh")).C_W, 6)
    1.006667
    """
    require_mlp(net)
    if net.norm:
        if abs(_arguments.host_scalar("net.gamma", net.gamma)) != 1:
            raise ValueError(
                f"net has norm={net.norm!r}, so χ∥ = γ², and no C_W or C_b makes it critical at gamma={net.gamma}. "
                "Use gamma=1, where they all do."
            )
        return net
    point = required_point(net.activation, net.gamma)
    correction = (point.retuning or 0) / effective_width(net) if finite_width else 0
    return net.replace(C_W=point.C_W * (1 + correction), C_b=point.C_b)


def usable_point(activation: Any, gamma: Any) -> CriticalPoint | None:
    points = critical_points(activation, gamma)
    return next((p for kind in ("stable", "half-stable") for p in points if p.stability == kind), None)


def required_point(activation: Any, gamma: Any) -> CriticalPoint:
    point = usable_point(activation, gamma)
    if point is None:
        reasons = explain(activation, gamma).replace("\n\n", " ")
        raise ValueError(f"This activation and gamma have no stable or half-stable critical point. {reasons}")
    return point


def effective_width(net: MLP) -> float:
    """The equal width with the same sum of 1/n over the hidden layers."""
    return statistics.harmonic_mean(net.widths[:-1] or net.widths)
