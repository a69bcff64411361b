"""The commands that release and grade assignments. They import the `course` extra only when they run."""

import argparse
import math
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import Any

_SOURCE = "the assignment's source, such as assignments/gaussian.md"
_GRADED = "the folder that `grade` wrote into"
_MOST_LISTED = 20


def add_commands(commands: Any) -> None:
    course = commands.add_parser("course", help="release, grade and mark assignments")
    actions = course.add_subparsers(title="commands", dest="course_command", metavar="COMMAND", required=True)

    release = actions.add_parser(
        "release",
        help="write the student notebook, the solution and the wheel",
        description="Run the solution, then write OUT/student, to hand out, and OUT/instructor, to keep.",
    )
    release.add_argument("source", metavar="SOURCE", type=Path, help=_SOURCE)
    release.add_argument("out", metavar="OUT", type=Path, help="the folder to write into")
    release.add_argument(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="draw the course's own numbers and hidden inputs; keep it secret (default: 0, the book's numbers)",
    )
    release.set_defaults(run=_release)

    grade = actions.add_parser(
        "grade",
        help="grade a folder or zip of notebooks",
        description="Write OUT/grades.csv, a feedback page for each submission, an overview and a Gradescope "
        "autograder. Run it again to resume, to add late work or after mending the source: OUT keeps its students, "
        "your marks and the options below. It runs students' code with your permissions: it is no security sandbox.",
    )
    grade.add_argument("source", metavar="SOURCE", type=Path, help=_SOURCE)
    grade.add_argument("submissions", metavar="SUBMISSIONS", type=Path, help="a folder or zip of notebooks, or one")
    grade.add_argument("out", metavar="OUT", type=Path, help="the folder to write into")
    grade.add_argument("--seed", metavar="N", type=int, help="the seed of the release (default: 0, the book's numbers)")
    grade.add_argument(
        "--jobs", metavar="N", type=_count, help="notebooks to grade at once (default: one a core, if memory allows)"
    )
    grade.add_argument("--timeout", metavar="SECONDS", type=_positive, help="for each cell or test (default: 60)")
    grade.add_argument("--memory", metavar="GB", type=_positive, help="for each notebook (default: 2)")
    grade.add_argument("--due", metavar="TIME", type=_time, help="the deadline, such as '2027-02-01 17:00'")
    grade.add_argument(
        "--student",
        metavar="WHO",
        type=str.strip,
        default="",
        help="whose a lone file is: the name of their row, a new name, or their ID, such as canvas:1042 or moodle:12",
    )
    grade.set_defaults(run=_grade)

    mark = actions.add_parser(
        "mark",
        help="mark the written answers in your browser",
        description="Serve the marking page to this machine alone, until Ctrl-C. Each entry is saved as you make it.",
    )
    mark.add_argument("out", metavar="OUT", type=Path, help=_GRADED)
    mark.add_argument("--port", metavar="N", type=_port, default=0, help="(default: any that is free)")
    mark.add_argument("--no-browser", action="store_true", help="only print the page's address")
    mark.set_defaults(run=_mark)

    update = actions.add_parser(
        "update",
        help="take in marks typed into the spreadsheet",
        description="Bring the totals and the pages up to date with OUT/grades.csv. It runs no student's code.",
    )
    update.add_argument("out", metavar="OUT", type=Path, help=_GRADED)
    update.set_defaults(run=_update)

    gradebook = actions.add_parser(
        "gradebook",
        help="fill in a table from Canvas or Moodle",
        description="Write a copy of TABLE with the totals in it, and a zip of the feedback, into OUT.",
    )
    gradebook.add_argument("out", metavar="OUT", type=Path, help=_GRADED)
    gradebook.add_argument(
        "table", metavar="TABLE", type=Path, help="Canvas's gradebook, or Moodle's grading worksheet"
    )
    gradebook.add_argument(
        "--column", metavar="NAME", help="the table's column for this assignment, if that is unclear"
    )
    gradebook.add_argument(
        "--unmarked-as-zero", action="store_true", help="also fill in students whose written answers are not all marked"
    )
    gradebook.set_defaults(run=_gradebook)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, got {text!r}")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"must be a whole number up to 65535, got {text!r}")
    return int(text)


def _time(text: str) -> str:
    """A day alone means its end."""
    try:
        found = datetime.fromisoformat(text if ":" in text else f"{text} 23:59:59")
        if found.tzinfo is None:
            return found.isoformat()
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be like '2027-02-01 17:00', in the course site's time zone, got {text!r}")


def _release(arguments: argparse.Namespace) -> None:
    from companion.course.releasing.release import release
    from companion.course.source.assignment import read_source

    assignment = read_source(arguments.source, arguments.seed)
    print(f"Running the solution of {assignment.name} …", file=sys.stderr)
    for path in release(assignment, arguments.out):
        print(f"wrote {path}")
    reminder = f" Grade with --seed {arguments.seed}." if arguments.seed else ""
    print(f"Hand out {arguments.out / 'student'} only.{reminder}")


def _grade(arguments: argparse.Namespace) -> None:
    from companion.course.marking.grade import earlier_settings, grade
    from companion.course.marking.overview import class_marks
    from companion.course.releasing.gradescope import write_autograder
    from companion.course.source.assignment import read_source

    out = arguments.out
    seed, limits = earlier_settings(read_source(arguments.source, arguments.seed or 0), out)
    assignment = read_source(arguments.source, seed if arguments.seed is None else arguments.seed)
    limits = replace(
        limits, seconds=arguments.timeout or limits.seconds, gigabytes=arguments.memory or limits.gigabytes
    )
    try:
        summary = grade(
            assignment, arguments.submissions, out, limits, arguments.jobs, arguments.due, arguments.student
        )
    except KeyboardInterrupt:
        print("Finished notebooks are saved. Run the same command to resume.", file=sys.stderr)
        raise
    write_autograder(assignment, limits, out / "gradescope.zip")

    rows = summary.standings
    _, is_marked, marks, most = class_marks(rows)
    mean = f" The mean {'total' if is_marked else 'score'} is {fmean(marks):.1f} of {most:g}." if marks else ""
    earlier = f" ({summary.resumed} from an earlier run)" * bool(summary.resumed)
    print(f"Graded {len(rows)}{earlier}.{mean}")
    print(f"wrote {out / 'grades.csv'}, {out / 'feedback'}, {out / 'overview.html'} and {out / 'gradescope.zip'}")
    if summary.changes:
        print("Scores that changed:", *summary.changes, sep="\n  ")
    if ungraded := sum(not row.was_graded for row in rows):
        print(f"{ungraded} of {len(rows)} could not be graded and got 0. See the status column.")
    if others := sum(any(note.startswith("other numbers") for note in row.notes) for row in rows):
        print(f"{others} of {len(rows)} have other numbers than --seed {assignment.seed} gives. Is that the release's?")
    _list("Not notebooks, so not graded", summary.ignored)
    _report_marking(out, rows, summary.notices)


def _mark(arguments: argparse.Namespace) -> None:
    import webbrowser

    from companion.course.marking.server import MarkingServer

    with MarkingServer(arguments.out, arguments.port) as server:
        print(*map(_printable, server.notices), f"Mark at {server.url}", sep="\n")
        print("Each entry is saved as you make it. Press Ctrl-C to stop.", flush=True)
        if not arguments.no_browser:
            # A browser in the terminal would not return until it had been answered.
            Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        with suppress(KeyboardInterrupt):
            server.serve_forever()


def _update(arguments: argparse.Namespace) -> None:
    from companion.course.marking.update import update
    from companion.course.record.standing import standings

    folder = update(arguments.out)
    print(f"The table and the pages in {arguments.out} are up to date.")
    _report_marking(arguments.out, standings(folder.record, folder.assignment), folder.record.notices)


def _gradebook(arguments: argparse.Namespace) -> None:
    from companion.course.marking.gradebook import write_gradebook

    summary = write_gradebook(arguments.out, arguments.table, arguments.column, arguments.unmarked_as_zero)
    filled = summary.filled
    print(f"Filled in {filled.filled} for {filled.platform.capitalize()}.")
    print(*(f"wrote {path}" for path in summary.written), *map(_printable, filled.notes), sep="\n")
    _tell(arguments.out, summary.notices)
    for reason, students in summary.held_back.items():
        _list(f"Held back, because {reason}", students, most=None)
    for heading, lines in (("Not found in the table", filled.unmatched), ("Sent nothing", filled.absent)):
        if lines:
            print(f"{heading}:", *map(_printable, lines), sep="\n  ")


def _report_marking(out: Path, rows: list[Any], notices: list[str]) -> None:
    _tell(out, notices)
    _list("Changed after they were marked", [f"{row.row.student}: {name}" for row in rows for name in row.changed])
    _list("Entries that cannot be used", [f"{row.row.student}: {why}" for row in rows for why in row.faults.values()])
    if waiting := sum(row.counts and bool(row.to_mark) for row in rows):
        print(f"{waiting} still to mark: companion course mark {shlex.quote(str(out))}")


def _tell(out: Path, notices: list[str]) -> None:
    from companion.course.marking.update import dismiss

    if notices:
        print(*map(_printable, notices), sep="\n", flush=True)
        dismiss(out, notices)


def _printable(text: str) -> str:
    """It may hold a name that a student chose, which must not pass for a terminal's codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _list(heading: str, names: list[str], most: int | None = _MOST_LISTED) -> None:
    """Students choose their files' names, so those are quoted, and cannot pass for a terminal's codes."""
    if names:
        more = len(names) - len(names[:most])
        print(f"{heading}: {', '.join(map(repr, names[:most]))}{f' and {more} more' * bool(more)}.")
