"""The table of grades: writing it, and reading its lines back."""

import re
from collections.abc import Collection
from pathlib import Path

from companion.course._sheets import as_csv, as_text, from_text, number, read_table
from companion.course.record.columns import Columns
from companion.course.record.rows import Record, digest
from companion.course.record.standing import Standing

TABLE = "grades.csv"
# What Excel's other choices under Save As make of it, and each marker's own copy.
COPIES = ("grades.xlsx", "grades.txt", "grades.by-*.xlsx", "grades.by-*.csv")
# It stands in each tag. No code page has it, so a line that still does has kept its other characters too.
WITNESS = "⋅"

Line = dict[str, str]


def grades_csv(record: Record, standings: list[Standing]) -> bytes:
    """Each line ends in a tag, which names the student and this version of the line in a form that Excel leaves be."""
    columns, lines = standings[0].columns, []
    for standing in standings:
        row, line = standing.row, line_of(standing)
        if record.lines.get(row.tag) != line:
            # A line that returns to what it once was must not pass for that version.
            row.tag = f"r{standing.number}-{digest(repr((row.tag, line)))[:8]}"
            record.lines[row.tag] = line
        lines.append(line | {columns.tag: row.tag.replace("-", WITNESS)})
    names = sorted(dict.fromkeys(name for line in lines for name in line), key=columns.tag.__eq__)
    cells = ([as_text(line.get(name, ""), is_prose=name in columns.comments) for name in names] for line in lines)
    # Without the BOM, Excel would read it in the Windows code page.
    return as_csv([map(as_text, names), *cells]).encode("utf-8-sig", "replace")


def line_of(standing: Standing) -> Line:
    row, columns = standing.row, standing.columns
    line = {
        "student": " ".join(row.student.splitlines()),
        "score": number(standing.score),
        "max_score": number(columns.max_score),
        "status": " ".join("; ".join(standing.notes).splitlines()) or "ok",
        **{name: number(row.mark(name).points) for name in columns.coding},
        **dict.fromkeys([*columns.written, columns.adjustment], ""),
        columns.total: number(standing.total),
        columns.out_of: number(columns.max_total),
        columns.to_mark: " ".join(standing.to_mark),
        columns.counts: "",
        columns.late: "yes" * standing.is_late,
        **dict.fromkeys([*map(columns.comment_on, columns.written), columns.comment, columns.whose], ""),
        **row.typed,
    }
    marks = {name: standing.entered(name) for name in (*columns.most, "score", columns.adjustment)}
    line |= {name: number(points) for name, points in marks.items() if points is not None}
    # Neither entry stands alone in the cell, so that typing either is a change.
    line |= {name: f"CHOOSE: {' OR '.join(entry or '(blank)' for entry in row.entries(name))}" for name in row.rivals}
    return line | ({} if columns.counts in standing.faults else {columns.counts: "yes" if standing.counts else "no"})


def read_lines(path: Path, record: Record, columns: Columns) -> list[Line]:
    rows = [[from_text(cell) for cell in row] for row in read_table(path) or [["student"]]]
    # Someone may have put a title above the headings.
    start = next((index for index, row in enumerate(rows) if "student" in map(spelling, row)), None)
    if start is None:
        raise ValueError(f"the first line of {path} must name its columns, `student` among them. Mend or move it.")
    typed = dict.fromkeys(name for row in record.rows for name in row.typed)
    names = _names(rows[start], (*typed, *columns.computed, *columns.entered))
    return [dict(zip(names, row, strict=True)) for row in rows[start + 1 :]]


def spelling(heading: str) -> str:
    """The same whatever a heading's case, spaces and punctuation, and with a misread BOM before it."""
    return re.sub(r"[\W_]", "", heading.removeprefix("ï»¿").casefold())


def _names(heading: list[str], known: Collection[str]) -> list[str]:
    """A heading that is spelt like a known one is that one, unless that is there too."""
    missing = {spelling(name): name for name in known if name not in heading}
    names: list[str] = []
    for position, typed in enumerate(heading, 1):
        name = typed if typed in known else missing.pop(spelling(typed), typed)
        names.append(name if name and name not in names else f"{name or 'column'} {position}")
    return names
