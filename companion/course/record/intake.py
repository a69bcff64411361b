"""Giving each file that arrives its row: the one that it had in an earlier run, or a new one."""

from itertools import count

from companion.course.record.rows import Record, Row
from companion.course.sites.names import is_our_name
from companion.course.submissions.collecting import Submission


def admit(record: Record, arrivals: list[tuple[Submission, str]]) -> dict[int, Submission]:
    """Each arrival comes with its file's digest. Returns them by the numbers of their rows."""
    run, placed = 1 + max((row.run for row in record.rows), default=0), {}
    waiting = list(arrivals)
    # The surest signs go first, so that a weaker one cannot take another file's row.
    for is_its_row in (_has_its_name, _has_its_path, _is_its_file):
        for arrival in list(waiting):
            rows = (k for k, row in enumerate(record.rows) if k not in placed and is_its_row(record, row, *arrival))
            if (number := next(rows, None)) is not None:
                placed[number] = arrival
                waiting.remove(arrival)
    for submission, file in waiting:
        taken = {row.student for row in record.rows}
        names = (submission.student + f" ({copy})" * (copy > 1) for copy in count(1))
        placed[len(record.rows)] = submission, file
        record.rows.append(Row(next(name for name in names if name not in taken), "", submission.sender, run))
    for number, (submission, file) in placed.items():
        row = record.rows[number]
        row.path, row.notebook = submission.path, file
        if submission.sender.platform:
            row.sender = submission.sender
    return {number: submission for number, (submission, _) in placed.items()}


def _says_who(record: Record, submission: Submission) -> bool:
    """A lone file that still has the name it was handed out with could be anyone's."""
    return not is_our_name(submission.student, record.assignment) and submission.student != "unnamed"


def _has_its_name(record: Record, row: Row, submission: Submission, file: str) -> bool:
    return row.student == submission.student and (_says_who(record, submission) or row.notebook in ("", file))


def _has_its_path(record: Record, row: Row, submission: Submission, file: str) -> bool:
    """A name leaves out the folders that all files share, so it may differ when a file comes alone."""
    return row.path == submission.path and (_says_who(record, submission) or row.notebook == file)


def _is_its_file(record: Record, row: Row, submission: Submission, file: str) -> bool:
    shorter, longer = sorted((f"/{row.path}", f"/{submission.path}"), key=len)
    return longer.endswith(shorter) and row.notebook == file != "" and _says_who(record, submission)
