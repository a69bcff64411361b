"""Handing the marks and the feedback back to a course site."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from companion.course._sheets import read_table
from companion.course.marking.update import editing, pages_of, update
from companion.course.record.columns import Columns
from companion.course.record.standing import Standing, standings
from companion.course.sites.filling import Entry, Filled, fill


class Summary(NamedTuple):
    filled: Filled
    written: list[Path]
    # The rows that get no grade, by the reason.
    held_back: dict[str, list[str]]
    notices: list[str]


def write_gradebook(out: Path, table: Path, column: str | None = None, unmarked_as_zero: bool = False) -> Summary:
    if not table.is_file():
        raise ValueError(f"TABLE must be the file that you downloaded from Canvas or Moodle, and {table} is no file.")
    rows = read_table(table)
    # The pages must be up to date with the spreadsheet before they are packed.
    update(out)
    with editing(out) as folder:
        assignment, pages = folder.assignment, pages_of(folder)
        everyone = standings(folder.record, assignment)
        counted = {each.owner.key for each in everyone if each.counts}
        entries, held_back = [], defaultdict(list)
        for each in (each for each in everyone if each.counts or each.owner.key not in counted):
            if reason := _why_held_back(each, unmarked_as_zero):
                held_back[reason].append(each.row.student)
            total, comment = None if reason else each.total, each.row.typed.get(each.columns.comment, "")
            page = (out / pages[each.number]).read_bytes()
            entries.append(Entry(each.row.student, each.row.path, each.owner.sender, total, comment, page, each.counts))
        filled = fill(rows, entries, Columns(assignment).max_total, assignment.title, column)
        files = {f"{filled.platform}-grades.csv": filled.csv, f"{filled.platform}-feedback.zip": filled.feedback}
        if table.resolve() in [(out / name).resolve() for name in files]:
            raise ValueError(
                f"TABLE {table} is what this command writes. Give it a fresh download, under another name."
            )
        for name, data in files.items():
            folder.write(name, data)
    return Summary(filled, [out / name for name in files], held_back, folder.record.notices)


def _why_held_back(standing: Standing, unmarked_as_zero: bool) -> str:
    if not standing.counts:
        return f"`{standing.columns.counts}` is no"
    if standing.faults:
        return "an entry cannot be used, as the status column says"
    if standing.changed:
        return "an answer changed after it was marked; confirm the mark with Enter on the marking page"
    if standing.to_mark and not unmarked_as_zero:
        return "the marking is not finished"
    return ""
