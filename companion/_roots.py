"""Finding every root of a curve over the variance K, in float64, without mistaking rounding for one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

# Unround, so that a root at a round number does not sit on a grid point.
GRID = 1.0123 * np.geomspace(1e-12, 1e10, 22 * 48 + 1)


class Noisy(NamedTuple):
    """Values, and how far from them the truth may be."""

    value: np.ndarray
    noise: np.ndarray

    @property
    def sign(self) -> np.ndarray:
        """The sign where it is certain, and 0 elsewhere."""
        return np.where(np.abs(self.value) > self.noise, np.sign(self.value), 0)


def sample(curve: Callable[[Any, Any], Noisy], K: Float[np.ndarray, " grid"], count: int = 1) -> Noisy:
    """A row of values on the grid K for each of `count` curves. `curve(K, k)` is number k, and broadcasts."""
    value, noise = curve(K[None], np.arange(count)[:, None])
    # An error estimate can be small by luck, so each takes its neighbours' worst.
    return Noisy(value, scipy.ndimage.maximum_filter1d(noise, 9))


@np.errstate(all="ignore")
def roots(
    curve: Callable[[Any, Any], Noisy], K: Float[np.ndarray, " grid"] = GRID, count: int = 1
) -> tuple[Int[np.ndarray, " roots"], Float[np.ndarray, " roots"]]:
    """Where each curve changes sign beyond doubt, or just touches 0: the curve's number and K, in rising order."""
    # Slow to import.
    from scipy.optimize import elementwise

    value, noise = sampled = sample(curve, K, count)
    # Roots come in close groups where a curve bends near 0, so look much more finely there.
    bend, rise = abs(np.diff(value, 2)), abs(value[:, 2:] - value[:, :-2])
    bent = ((bend > rise / 4) & (4 * bend > abs(value[:, 1:-1])) & (bend > 8 * noise[:, 1:-1])).any(axis=0)
    if len(i := np.flatnonzero(bent & (K[2:] < 2 * K[:-2]))):
        K = np.union1d(K, np.geomspace(K[np.union1d(i, i + 1)], K[np.union1d(i, i + 1) + 1], 24)[1:-1])
        sampled = sample(curve, K, count)

    which, at = np.nonzero(sampled.sign)
    sign, size, log_K = sampled.sign[which, at], abs(sampled.value[which, at]), np.log(K[at])
    joined = which[1:] == which[:-1]
    i = np.flatnonzero(joined & (sign[1:] != sign[:-1]))
    brackets, touching = [(which[i], log_K[i], log_K[i + 1])], (which[:0], log_K[:0])

    # Two roots between neighbouring points show only as a dip towards 0.
    level = joined & (sign[1:] == sign[:-1]) & (np.diff(log_K) < 1)
    deep = (size[1:-1] < np.minimum(size[:-2], size[2:])) & (size[:-2] + size[2:] > 3 * size[1:-1])
    i = 1 + np.flatnonzero(level[1:] & level[:-1] & deep)
    if len(i):
        lowest = elementwise.find_minimum(
            lambda log_K, k, sign: sign * curve(np.exp(log_K), k.astype(int)).value,
            (log_K[i - 1], log_K[i], log_K[i + 1]),
            args=(which[i], sign[i]),
            tolerances={"xatol": 1e-8},
        )
        there = curve(np.exp(lowest.x), which[i]).sign
        crosses, touches = there == -sign[i], (there == 0) & lowest.success
        brackets += [(which[i][crosses], *np.sort([log_K[i + side], lowest.x], 0)[:, crosses]) for side in (-1, 1)]
        touching = which[i][touches], lowest.x[touches]

    k, lower, upper = map(np.concatenate, zip(*brackets, strict=True))
    if len(k):
        lower = elementwise.find_root(
            lambda log_K, k: np.arcsinh(curve(np.exp(log_K), k.astype(int)).value),
            (lower, upper),
            args=(k,),
            tolerances={"xatol": 1e-15},
        ).x
    k, log_K = np.append(k, touching[0]), np.append(lower, touching[1])
    order = np.lexsort((log_K, k))
    return k[order], np.exp(log_K[order])
