"""Giving each file that arrives its row: the one that it had in an earlier run, or a new one.

A name alone proves nothing, since any student may send `late.ipynb`.
"""

from typing import NamedTuple

from companion.course.record.columns import Columns
from companion.course.record.entries import enter
from companion.course.record.people import site_id
from companion.course.record.rows import Record, Row
from companion.course.sites.names import is_our_name
from companion.course.submissions.collecting import Submission, unused_name


class Arrival(NamedTuple):
    submission: Submission
    # It is empty if there is no notebook.
    digest: str


def admit(record: Record, columns: Columns, arrivals: list[Arrival], whose: str = "") -> dict[int, Submission]:
    """Returns the submissions by the numbers of their rows. `whose` is the student who sent a lone one."""
    run = 1 + max((max(row.run, row.renewed) for row in record.rows), default=0)
    placed = _place(record, columns, arrivals, whose)
    for arrival in [arrival for arrival in arrivals if arrival not in placed.values()]:
        name = whose if whose and not site_id(whose) else arrival.submission.student
        for row in (row for row in record.rows if whose and row.notebook == arrival.digest != ""):
            record.tell(f"The row {row.student!r} has the very same file. If that was a slip, set its counts to no.")
        placed[len(record.rows)] = arrival
        taken = {row.student for row in record.rows}
        record.rows.append(Row(unused_name(name, taken), "", arrival.submission.sender, run))
        if record.rows[-1].student != name and not whose:
            record.tell(
                f"{arrival.submission.path!r} is not known to be from the sender of the row {name!r}, so it has the "
                f"new row {record.rows[-1].student!r}. If it is, type {name!r} into that row's {columns.whose} column."
            )
    for number, (submission, digest) in placed.items():
        row = record.rows[number]
        if row.notebook not in ("", digest):
            row.renewed = run
        row.path, row.notebook = submission.path, digest
        if submission.sender.platform and not (submission.sender.is_doubtful and row.sender.platform):
            row.sender = submission.sender
        if whose:
            enter(record, columns, number, columns.whose, whose, row.entries(columns.whose))
    return {number: arrival.submission for number, arrival in placed.items()}


def _place(record: Record, columns: Columns, arrivals: list[Arrival], whose: str) -> dict[int, Arrival]:
    """The arrivals that have a row already."""
    known = {(arrival.submission.path, arrival.digest) for arrival in arrivals}
    unchanged = sum(row.run == 1 and (row.path, row.notebook) in known for row in record.rows)

    def is_its_file(row: Row, submission: Submission, digest: str) -> bool:
        return row.notebook == digest != "" and (row.student == submission.student or row.path == submission.path)

    def still_has_no_notebook(row: Row, submission: Submission, digest: str) -> bool:
        return row.notebook == digest == "" and row.path == submission.path and len(arrivals) > 1

    def is_its_file_moved(row: Row, submission: Submission, digest: str) -> bool:
        is_anyones = is_our_name(submission.student, record.assignment) and not submission.sender.platform
        return row.notebook == digest != "" and _ends_alike(row.path, submission.path) and not is_anyones

    def is_its_new_version(row: Row, submission: Submission, digest: str) -> bool:
        # In the class's folder a name is one student's. That is the folder first graded, known by its other files.
        is_with_its_class = row.run == 1 and unchanged > ((row.path, row.notebook) in known)
        is_with_its_class &= not is_our_name(submission.student, record.assignment)
        sender = submission.sender
        is_signed = bool(sender.platform) and not sender.is_doubtful and row.sender.id == sender.id
        # Format 1 kept nothing else to know a file by.
        is_of_format_1 = bool(row.old_page) and not row.notebook
        is_named = row.student == submission.student or row.path == submission.path
        return not whose and is_named and (is_with_its_class or is_signed or is_of_format_1)

    def may_be_its(row: Row, submission: Submission) -> bool:
        ids = {sender.id for sender in (row.sender, submission.sender) if sender.platform}
        return len(ids) < 2 and (not whose or row.typed.get(columns.whose, whose) == whose)

    placed: dict[int, Arrival] = {}
    waiting = list(arrivals)
    # The surest signs go first, so that a weaker one cannot take another file's row.
    for is_its_row in (is_its_file, still_has_no_notebook, is_its_file_moved, is_its_new_version):
        for arrival in list(waiting):
            for number, row in enumerate(record.rows):
                if number not in placed and is_its_row(row, *arrival) and may_be_its(row, arrival.submission):
                    placed[number] = arrival
                    waiting.remove(arrival)
                    break
    return placed


def _ends_alike(*paths: str) -> bool:
    """A path leaves out SUBMISSIONS itself, so it is shorter when a file comes alone."""
    shorter, longer = sorted((f"/{path}" for path in paths), key=len)
    return longer.endswith(shorter)
