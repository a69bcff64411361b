"""The table of grades: writing it, and reading its lines back."""

import re
from collections.abc import Collection
from pathlib import Path

from companion.course._sheets import as_csv, as_text, from_text, number, read_table
from companion.course.record.columns import Columns
from companion.course.record.rows import Record, digest
from companion.course.record.standing import Standing

TABLE = "grades.csv"
# What Excel's other choices under Save As make of it.
COPIES = ("grades.xlsx", "grades.txt")
# It stands in each tag. No code page has it, so a line that still does has kept its other characters too.
WITNESS = "⋅"

Line = dict[str, str]


def grades_csv(record: Record, standings: list[Standing]) -> bytes:
    """Each line ends in a tag, which names the student and this version of the line in a form that Excel leaves be."""
    columns, lines = standings[0].columns, []
    for standing in standings:
        line = line_of(standing)
        tag = f"r{standing.number}-{digest(repr(line))[:8]}"
        record.lines[tag] = line
        record.lines.pop(f"{TABLE}:{tag}", None)
        lines.append(line | {columns.tag: tag.replace("-", WITNESS)})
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


def read_lines(path: Path, columns: Columns) -> list[Line]:
    heading, *rows = read_table(path) or [["student"]]
    names = _names([from_text(name) for name in heading], (*columns.computed, *columns.entered))
    if "student" not in names:
        raise ValueError(f"the first line of {path} must name its columns, `student` among them. Mend or move it.")
    return [dict(zip(names, map(from_text, row), strict=True)) for row in rows]


def spelling(heading: str) -> str:
    """The same whatever a heading's case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", heading.lower())


def _names(heading: list[str], ours: Collection[str]) -> list[str]:
    """A heading that is spelt like one of ours is that one, unless ours is there too."""
    missing = {spelling(name): name for name in ours if name not in heading}
    names: list[str] = []
    for position, typed in enumerate(heading, 1):
        name = typed if typed in ours else missing.pop(spelling(typed), typed)
        names.append(name if name and name not in names else f"{name or 'column'} {position}")
    return names
