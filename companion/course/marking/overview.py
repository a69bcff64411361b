"""The class at a glance: one page for the instructor, with no script and nothing fetched."""

import math
import re
import statistics
from collections import defaultdict
from typing import NamedTuple

from companion.course.marking.rendering import render
from companion.course.record.rows import Record
from companion.course.record.standing import Columns, Standing
from companion.course.source.assignment import Assignment

_MOST_BARS = 16
# What differs between two students who made one mistake: their numbers, and the line at which it showed.
_PARTICULARS = re.compile(r"\n.*|: (got|at index) .*|-?\d[\d.e+-]*", re.DOTALL)


class Success(NamedTuple):
    question: str
    most: float
    # Of those who have points for it. A written answer has none until it is marked.
    points: list[float]
    # One of the messages of the commonest failure, and how many failed in that way.
    failure: str
    failures: int


def overview_page(assignment: Assignment, record: Record, everyone: list[Standing], pages: list[str]) -> str:
    columns, counted = Columns(assignment), [standing for standing in everyone if standing.counts]
    graded = [standing for standing in counted if standing.was_graded or not standing.to_mark]
    is_marked = not any(standing.to_mark for standing in graded)
    marks = [standing.total if is_marked else standing.score for standing in graded]
    most = columns.max_total if is_marked else columns.max_score
    return render(
        "overview.html",
        assignment=assignment,
        record=record,
        pages=pages,
        everyone=everyone,
        counted=counted,
        is_marked=is_marked,
        marks=marks,
        most=most,
        median=statistics.median(marks or [0]),
        bars=_histogram(marks, most),
        questions=[_success(name, points, graded) for name, points in columns.most.items()],
    )


def _histogram(marks: list[float], most: float) -> list[tuple[int, int]]:
    """Each bar's lowest mark, and its height."""
    top = max([most, *marks])
    step = max(1, math.ceil(top / (_MOST_BARS - 1)))
    return [(low, sum(low <= mark < low + step for mark in marks)) for low in range(0, int(top) + 1, step)]


def _success(question: str, most: float, graded: list[Standing]) -> Success:
    failures = defaultdict(list)
    for standing in graded:
        if (points := standing.points(question)) is not None and points < most:
            is_blank = standing.row.answers.get(question) == ""
            message = standing.row.mark(question).message or standing.comment_on(question) or "Not answered." * is_blank
            if message:
                failures[_PARTICULARS.sub("", message)].append(message)
    commonest = max(failures.values(), key=len, default=[])
    earned = [points for standing in graded if (points := standing.points(question)) is not None]
    return Success(question, most, earned, "".join(commonest[:1]).partition("\n")[0], len(commonest))
