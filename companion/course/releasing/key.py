"""The model answers, with the numbers that they quote worked out for the course's seed."""

import math
import re

from companion.course.running.solution import QUOTED, quoted_expressions, run_solution
from companion.course.source import pictures
from companion.course.source.assignment import Assignment

_MARKER_LINE = re.compile(r"^.*(BEGIN|END)[^\S\n]+(SOLUTION|MARK[^\S\n]+SCHEME).*$", re.MULTILINE)
# A line that starts with "1." would start a list.
_BEFORE_A_STOP = re.compile(rf"^[ \t]*{QUOTED.pattern}(?=[.)])", re.MULTILINE)


def marking_key(assignment: Assignment) -> dict[str, str]:
    """Each written answer's Markdown, by its id.

    Only if one quotes a number does this run the solution, in a kernel and an event loop of its own.
    """
    values = run_solution(assignment).values if quoted_expressions(assignment) else {}
    texts = {cell.id: with_numbers(cell.source, values) for cell in assignment.with_role("written")}
    return {id: pictures.rewritten(_MARKER_LINE.sub("", text).strip(), _if_missing) for id, text in texts.items()}


def with_numbers(model_answer: str, values: dict[str, float]) -> str:
    escaped = _BEFORE_A_STOP.sub(r"\g<0>\\", model_answer)
    return QUOTED.sub(lambda found: _in_words(values[found[1]]), escaped)


def _if_missing(alt: str, target: str) -> str:
    # As code, so that no character of a path counts as Markdown.
    return "" if pictures.from_url(target) else f"`{pictures.missing(target)}`"


def _in_words(value: float) -> str:
    """A whole number in full, and any other to three significant figures."""
    if math.isfinite(value) and not value.is_integer():
        value = float(f"{value:.3g}")
    return f"{value:,.15g}"
