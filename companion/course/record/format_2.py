"""Reading a grading folder of format 2, which differs in what it left unsaid."""

import re
from collections import defaultdict

from companion.course.record.columns import Columns
from companion.course.record.rows import Record
from companion.course.record.table import spelling
from companion.course.sites.names import COPY_ENDING, is_our_name, person

_NOBODYS_WORDS = re.compile(
    r"answers?|assignment|copy of|exercises?|homework|hw|lab|notebook|problem.?set|ps(?:et)?|solutions?|student"
    r"|submission|untitled|week|[\W\d_]",
    re.IGNORECASE,
)


def upgrade(record: Record, columns: Columns) -> None:
    _set_own_column_aside(record, columns.whose)
    keep_attempts(record, columns)
    ours = {spelling(name): name for name in columns.entered}
    for name in dict.fromkeys(name for row in record.rows for name in row.typed):
        if (our_name := ours.get(spelling(name), name)) != name:
            record.tell(f"Your column {name!r} has never counted. If it should, move its entries into {our_name}.")


def keep_attempts(record: Record, columns: Columns) -> None:
    """Formats 1 and 2 took `ann (1)` for an attempt of `ann`. That now has to be said, so say it for them."""
    students = defaultdict(list)
    for row in record.rows:
        if not row.sender.platform:
            students[_student(row.student, record.assignment)].append(row)
    for first, *others in (sorted(rows, key=lambda row: row.student) for rows in students.values()):
        for row in (row for row in others if person(row.student, row.sender) != person(first.student, first.sender)):
            row.typed[columns.whose] = first.student
            record.tell(
                f"{row.student!r} still counts as an attempt of {first.student!r}. If it is another student's, "
                f"clear its {columns.whose} column."
            )


def _set_own_column_aside(record: Record, name: str) -> None:
    """The instructor may have had a column of that name before we did."""
    for row in record.rows:
        if name in row.typed:
            row.typed[f"{name} (yours)"] = row.typed.pop(name)


def _student(name: str, assignment: str) -> str:
    parts = name.split("/")
    if len(parts) > 1 and is_our_name(parts[-1], assignment):
        parts.pop()
    if len(parts) > 1 and re.fullmatch(r"attempt[ _-]?\d+", parts[-1], re.IGNORECASE):
        parts.pop()
    if _NOBODYS_WORDS.sub("", COPY_ENDING.sub("", parts[-1]).replace(assignment, "")):
        parts[-1] = COPY_ENDING.sub("", parts[-1])
    return "/".join(parts)
