"""Handing the marks and the feedback back to a course site."""

from pathlib import Path
from typing import NamedTuple

from companion.course._sheets import read_table
from companion.course.marking.update import editing, pages_of
from companion.course.record.standing import Columns, standings
from companion.course.sites.filling import Entry, Filled, fill


class Summary(NamedTuple):
    filled: Filled
    written: list[Path]
    unfinished: list[str]
    notices: list[str]


def write_gradebook(out: Path, table: Path, column: str | None = None, unmarked_as_zero: bool = False) -> Summary:
    if not table.is_file():
        raise ValueError(f"TABLE must be the file that you downloaded from Canvas or Moodle, and {table} is no file.")
    rows = read_table(table)
    # The first pass brings the pages up to date with the spreadsheet.
    with editing(out) as first:
        pass
    with editing(out) as folder:
        assignment, pages = folder.assignment, pages_of(folder)
        entries = [
            Entry(
                each.row.student,
                each.row.path,
                each.row.sender,
                None if each.faults or (each.to_mark and not unmarked_as_zero) else each.total,
                each.row.typed.get(each.columns.comment, ""),
                (out / pages[each.number]).read_bytes(),
            )
            for each in standings(folder.record, assignment)
            if each.counts
        ]
        filled = fill(rows, entries, Columns(assignment).max_total, assignment.title, column)
        files = {f"{filled.platform}-grades.csv": filled.csv, f"{filled.platform}-feedback.zip": filled.feedback}
        if table.resolve() in [(out / name).resolve() for name in files]:
            raise ValueError(
                f"TABLE {table} is what this command writes. Give it a fresh download, under another name."
            )
        for name, data in files.items():
            folder.write(name, data)
    unfinished = [entry.student for entry in entries if entry.total is None]
    return Summary(filled, [out / name for name in files], unfinished, [*dict.fromkeys(first.notices + folder.notices)])
