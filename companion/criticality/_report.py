"""The paragraphs of a diagnosis."""

import numpy as np

from companion.criticality._critical_point import CriticalPoint
from companion.criticality._tuning import effective_width
from companion.criticality._words import name_of
from companion.network import MLP

# Values of νL/n. At the first, a first-order formula is some 5% off; at the second it means nothing.
_CONTROLLED, _UNCONTROLLED = 0.1, 1.0

NO_DEPTH_LIMIT = "With normalisation ν = 0: this fluctuation levels off, and sets no limit on the depth."


def on_the_phase(net: MLP, phase: str, K_star: float | None, chi: float, scale: float) -> str:
    listed = np.ndim(net.C_W) or np.ndim(net.C_b)
    variances = " and each layer's own variances" if listed else f", C_W = {net.C_W:.6g} and C_b = {net.C_b:.6g}"
    subject = f"With {name_of(net.activation)}{variances}, the network is"
    if phase == "critical":
        chi_is = "χ⊥ nears 1" if net.norm else "χ⊥ = 1"
        return f"{subject} critical: {chi_is}, so the depth scale is infinite and gradients change at most as a power."
    if phase == "exploding":
        return f"{subject} exploding: its variance grows without bound."
    if phase == "edge of chaos":
        return f"{subject} on the edge of chaos: χ⊥ = 1, but χ∥ is not, so it forgets its input's size exponentially."
    inputs, gradients = ("merge", "vanish") if phase == "ordered" else ("separate", "explode")
    verdict = f"{net.depth / scale:.3g} times that" if scale and net.depth > scale else "less, so this does little harm"
    where = "On average over its layers" if K_star is None else f"Its variance flows to K* = {K_star:.3g}, where"
    return (
        f"{subject} in the {phase} phase. {where} χ⊥ = {chi:.4g}: nearby "
        f"inputs {inputs} and gradients {gradients} exponentially."
        + (f" The depth scale is {scale:.3g} layers, and the depth, {net.depth}, is {verdict}." if scale else "")
    )


def advice(point: CriticalPoint, tuned: MLP, already: bool, reached: bool) -> str:
    if already:
        text = "What to change: nothing in C_W or C_b."
    else:
        text = f"What to change: set C_W = {tuned.C_W:.6g} and C_b = {tuned.C_b:.6g}, as criticality.tune(net) does."
        if tuned.C_W != point.C_W:
            text += f" That is the critical C_W = {point.C_W:.6g}, corrected for finite width."
    if not reached and point.K_star == 0:
        text += " Scale the inputs down, so that the variance flows to 0."
    if point.stability == "half-stable" and point.a_1:
        side = "above" if point.a_1 < 0 else "below"
        text += f" Scale the inputs so that the first layer's variance is at or just {side} K* = {point.K_star:.4g}."
    return text


def on_the_depth(net: MLP, nu: float) -> str:
    width = effective_width(net)
    ratio = nu * net.depth / width
    text = (
        f"At criticality ν = {nu:.3g}, so νL/n = {ratio:.2g}. At this width, fluctuations are small up to depth "
        f"{_CONTROLLED * width / nu:.0f} and as large as the mean by depth {_UNCONTROLLED * width / nu:.0f}."
    )
    if ratio > _CONTROLLED:
        text += f" To keep them small at depth {net.depth}, use a width of {nu * net.depth / _CONTROLLED:,.0f}."
    return text


def on_the_last_layer(mean_square: float, K: float, fluctuation: float) -> str:
    return (
        f"An input of mean square {mean_square:.3g} reaches the last layer with the variance {K:.3g}. "
        f"The variance that its neurons share differs between networks, with the relative variance "
        f"V/(nK²) = {fluctuation:.2g} to first order in 1/n."
    )
