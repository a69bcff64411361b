"""Which column of Moodle's worksheet is which, as its mod/assign/gradingtable.php lays them out."""

import re
from collections.abc import Callable
from typing import NamedTuple

from companion.course._sheets import as_number
from companion.course.sites.roster import squeezed

DOWNLOAD = (
    "In Moodle, tick Offline grading worksheet among the assignment's feedback types, "
    "and choose Download grading worksheet on its page of submissions."
)
TIME = re.compile(r"'?-|.*\d{4}.*\d\D{1,3}\d\d.*")
NEEDS_POINTS = "Set its grade type to Point in Moodle, and download the worksheet again."


class Columns(NamedTuple):
    identifier: int
    name: int
    # Where the group may be. Only English headings say for certain whether there is one.
    groups: list[int]
    grade: int
    maximum: int
    changeable: int | None
    submitted: int | None
    modified: int
    comments: int | None


def by_heading(words: list[str]) -> Columns:
    if "scale" in words:
        raise ValueError(f"The assignment is graded on a scale, which has no points. {NEEDS_POINTS}")
    needed = ["Identifier", "Grade", "Maximum grade", "Last modified (grade)"]
    if missing := [heading for heading in needed if squeezed(heading) not in words]:
        raise ValueError(f'The worksheet has no column "{missing[0]}". {DOWNLOAD}')
    identifier, grade, maximum, modified = (words.index(squeezed(heading)) for heading in needed)
    at = {word: index for index, word in enumerate(words)}
    # Blind marking leaves out the names.
    name = at.get("fullname", identifier)
    # Before the status come the fields of a user's profile, which the site may call anything.
    groups = [at["group"]] if at.get("group", -1) > at.get("status", -1) else []
    changeable, submitted = at.get("gradecanbechanged"), at.get("lastmodified(submission)")
    return Columns(
        identifier, name, groups, grade, maximum, changeable, submitted, modified, at.get("feedbackcomments")
    )


def by_contents(words: list[str], rows: list[list[str]]) -> Columns:
    """In every language the order is group, markers, grade, maximum, workflow, "can be changed", times, comments."""
    columns = [set(cells) for cells in zip(*rows, strict=True)]

    def holding(fits: Callable[[str], object]) -> list[int]:
        return [index for index, cells in enumerate(columns) if all(map(fits, cells))]

    times = holding(TIME.fullmatch)
    grades = holding(lambda cell: not cell or as_number(cell) is not None)
    # After the maximum come only "Grade can be changed", and perhaps the state of the marking workflow.
    maxima = [
        index
        for index in holding(as_number)
        if len(columns[index]) == 1 and index - 1 in grades and {index + 2, index + 3} & set(times)
    ]
    if not maxima:
        raise ValueError(f"No maximum grade was found in the table. If the assignment has a scale: {NEEDS_POINTS}")
    maximum, modified = maxima[-1], times[-1]
    # Under blind marking the second column is the status.
    name = 1 if maximum > 3 and len(columns[1]) > len(rows) / 2 else 0
    submitted = min(index for index in times if index > maximum)
    # Markers come only with a workflow: either numbered, or one who cannot be told from the group by the heading.
    last = maximum - 2
    has_workflow = submitted > maximum + 2
    while has_workflow and last > 0 and re.search(r"\d", words[last]):
        last -= 1
    groups = [last - 1, last] if has_workflow and last == maximum - 2 else [last]
    return Columns(
        identifier=0,
        name=name,
        groups=[index for index in groups if index > 1],
        grade=maximum - 1,
        maximum=maximum,
        changeable=submitted - 1,
        submitted=submitted if submitted < modified else None,
        modified=modified,
        comments=modified + 1 if modified + 1 < len(columns) else None,
    )
