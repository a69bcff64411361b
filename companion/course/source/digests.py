"""Knowing a cell by its text, whatever an editor did to its spacing."""

import hashlib
import re
from functools import lru_cache

from companion.course._formats import KEY

# A source links to its pictures, and a student's notebook holds them.
_PICTURE = re.compile(r"(!\[[^\]]*\])\([^)]*\)")


@lru_cache(maxsize=1024)
def lines(source: str) -> tuple[str, ...]:
    return tuple(" ".join(line.split()) for line in _PICTURE.sub(r"\1", source).splitlines() if line.strip())


def digest(source: str) -> str:
    """Notebooks and grading folders store these, so every release must give the same."""
    return hashlib.sha256("\n".join(lines(source)).encode(errors="replace")).hexdigest()[:16]


def stamp(shown: str) -> dict[str, dict[str, str]]:
    """The metadata by which a cell is known to be as it was handed out, even after its source has been mended."""
    return {KEY: {"digest": digest(shown)}}
