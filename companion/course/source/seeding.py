"""Drawing a course's own numbers from its seed."""

import hashlib
import math
import re
from typing import Any


def assignment_line(name: str) -> re.Pattern[str]:
    """Finds `NAME = 1.5`, with the number as group 2."""
    return re.compile(rf"^({re.escape(name)} *= *)(-?[\d.]+)(?= *(#.*)?$)", re.MULTILINE)


def draw(assignment: str, name: str, limits: Any, seed: int) -> int | float:
    """A number between the limits: whole if both are, else with two decimals.

    A course grades with the seed that it released with, so this must give the same number in every release.
    """
    is_pair = isinstance(limits, list) and len(limits) == 2
    if not (is_pair and all(type(x) in (int, float) and math.isfinite(x) for x in limits) and limits[0] <= limits[1]):
        raise ValueError(f"the number {name} needs a range such as [0.5, 0.9], got {limits!r}.")
    low, high = limits
    bits = int.from_bytes(hashlib.sha256(f"{seed}:{assignment}:{name}".encode()).digest()[:8])
    if isinstance(low, int) and isinstance(high, int):
        return low + bits % (high - low + 1)
    return min(max(round(low + (high - low) * bits / 2**64, 2), low), high)
