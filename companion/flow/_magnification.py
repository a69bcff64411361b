"""How much a network magnifies a small error in the correlation of two inputs."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from companion._diagnostics import warn_of_error
from companion._precision import ENABLE_FLOAT64
from companion.flow._depth import through_depth
from companion.flow._step import next_variance, perpendicular_at
from companion.gaussian import Profile
from companion.network import Layer


@np.errstate(all="ignore")
def gains(
    sigma: Profile, layers: Layer, first: Float[np.ndarray, " inputs"], every: bool
) -> Float[np.ndarray, " depth"]:
    """For each layer, the factor by which its error can grow before it is read, from the first layer's variances."""
    _, K = through_depth(_step, _keep, sigma, first[_extremes(first)].astype(float), layers)
    growth = _log_growth(sigma, _perpendicular(sigma, layers, K), K)
    ahead = np.maximum.accumulate(growth[::-1])[::-1] if every else growth[-1]
    # The errors of many layers add up.
    return np.exp(np.clip(ahead - growth, -30, 30)) * max(1, len(K) / 25)


@np.errstate(all="ignore")
def report_rounding(
    what: str, sigma: Profile, layers: Layer, own: Any, gap: float, gaps: Any, every: bool, dtype: Any
) -> None:
    """Warn where rounding is magnified past the promise.

    `own` holds each input's K, and last its Θ, at each layer. `gap` is the first layer's least 1 − |ρ|, and for a
    tangent kernel with a corner `gaps` is that of each layer.
    """
    eps, promised = float(np.finfo(own[0].dtype).eps), sigma.accuracy(dtype)
    rounding = eps * (1 if sigma.has_closed_form else 16)
    # At a corner ⟨σ′σ′⟩ falls in proportion to the angle, of which a rounded ρ keeps only half the digits.
    blur = np.zeros(1) if gaps is None else eps / (math.pi * np.sqrt(2 * np.maximum(gaps[:-1], eps / 4)))
    if len(own[0]) == 1 or rounding / max(gap, eps) + blur.sum() <= promised:
        return
    K, Theta = (part[:, _extremes(own[0][0])].astype(float) for part in (own[0], own[-1]))
    chi = _perpendicular(sigma, layers, K)
    growth = _log_growth(sigma, chi, K)
    # The share of Θ that each layer carries over, and so what is left at the end of an error made there.
    carried = np.nan_to_num(chi * Theta[:-1] / Theta[1:]).max(axis=1)
    left = carried if every else np.cumprod(carried[::-1])[::-1]
    error = rounding / np.maximum(gap, np.exp(np.minimum.accumulate(growth) - growth).min()) + (blur * left).sum()
    mend = "Lower C_W or depth" if own[0].dtype == np.float64 else f"Use float64: {ENABLE_FLOAT64}"
    why = "some inputs are parallel almost to rounding, and a kink or a chaotic network magnifies the difference."
    warn_of_error(what, error, promised, f"{why} {mend}.")


def _perpendicular(sigma: Profile, layers: Layer, K: Float[np.ndarray, "depth 2"]) -> Float[np.ndarray, "steps 2"]:
    if not sigma.shape.smoothness:
        return np.full_like(K[1:], np.inf)
    return perpendicular_at(sigma, layers.at(np.s_[1:, None]), K[:-1])[0]


def _log_growth(sigma: Profile, chi: np.ndarray, K: Float[np.ndarray, "depth 2"]) -> Float[np.ndarray, " depth"]:
    """Of a small angle², from the first layer to each."""
    factors = np.nan_to_num(chi * K[:-1] / K[1:], nan=1).max(axis=1)
    return np.append(0, np.cumsum(np.log(np.clip(factors, 1e-30, 1e30))))


def _extremes(K: Float[np.ndarray, " inputs"]) -> list[Any]:
    """The smallest and the largest input stand for all."""
    return [np.where(K > 0, K, np.inf).argmin(), K.argmax()]


def _step(sigma: Profile, K: np.ndarray, layer: Layer) -> np.ndarray:
    return next_variance(sigma, layer, K)[0]


def _keep(_: Any, K: np.ndarray, __: Any) -> np.ndarray:
    return K
