"""The class at a glance: one page for the instructor, with no script and nothing fetched."""

import math
import re
import statistics
from collections import defaultdict
from typing import NamedTuple

from companion.course.marking.rendering import render
from companion.course.record.columns import Columns
from companion.course.record.rows import Record
from companion.course.record.standing import Standing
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


class ClassMarks(NamedTuple):
    """Totals once everyone is marked, and until then the points for the code."""

    # The submissions that count, less those that could not be graded and are still to be marked.
    graded: list[Standing]
    is_marked: bool
    marks: list[float]
    most: float


def class_marks(everyone: list[Standing]) -> ClassMarks:
    graded = [standing for standing in everyone if standing.counts and (standing.was_graded or not standing.to_mark)]
    columns = everyone[0].columns
    if any(standing.to_mark for standing in graded):
        return ClassMarks(graded, False, [standing.score for standing in graded], columns.max_score)
    return ClassMarks(graded, True, [standing.total for standing in graded], columns.max_total)


def overview_page(assignment: Assignment, record: Record, everyone: list[Standing], pages: list[str]) -> str:
    graded, is_marked, marks, most = class_marks(everyone)
    return render(
        "overview.html",
        assignment=assignment,
        record=record,
        pages=pages,
        everyone=everyone,
        counted=[standing for standing in everyone if standing.counts],
        is_marked=is_marked,
        marks=marks,
        most=most,
        median=statistics.median(marks or [0]),
        bars=_histogram(marks, most),
        questions=[_success(name, points, graded) for name, points in Columns(assignment).most.items()],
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
            message = standing.row.mark(question).message or "Not answered." * is_blank
            if message:
                failures[_PARTICULARS.sub("", message)].append(message)
    commonest = max(failures.values(), key=len, default=[])
    earned = [points for standing in graded if (points := standing.points(question)) is not None]
    return Success(question, most, earned, "".join(commonest[:1]).partition("\n")[0], len(commonest))
