"""The table of grades: writing it, and taking in what was typed into it."""

from collections.abc import Iterator
from pathlib import Path

from companion.course._sheets import as_csv, as_number, as_text, from_text, number, read_table
from companion.course.record.rows import Record, digest
from companion.course.record.standing import Columns, Standing, enter

TABLE = "grades.csv"
# What Excel's other choices under Save As make of it.
COPIES = ("grades.xlsx", "grades.txt")

Line = dict[str, str]


def grades_csv(record: Record, standings: list[Standing]) -> str:
    """Each line ends in a tag, which names the student and this version of the line in a form that Excel leaves be."""
    lines = []
    for standing in standings:
        line = line_of(standing)
        tag = f"r{standing.number}-{digest(repr(line))[:8]}"
        record.lines[tag] = line
        record.lines.pop(f"{TABLE}:{tag}", None)
        lines.append(line | {standing.columns.tag: tag})
    names = sorted(dict.fromkeys(name for line in lines for name in line), key=standings[0].columns.tag.__eq__)
    return as_csv([map(as_text, names), *([as_text(line.get(name, "")) for name in names] for line in lines)])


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
        **dict.fromkeys([*map(columns.comment_on, columns.written), columns.comment], ""),
        **row.typed,
    }
    marks = {name: standing.entered(name) for name in (*columns.most, "score", columns.adjustment)}
    line |= {name: number(points) for name, points in marks.items() if points is not None}
    return line | ({} if columns.counts in standing.faults else {columns.counts: "yes" if standing.counts else "no"})


def read_lines(path: Path) -> list[Line]:
    heading, *rows = read_table(path) or [["student"]]
    names: list[str] = []
    for position, name in enumerate(map(from_text, heading), 1):
        names.append(name if name and name not in names else f"{name or 'column'} {position}")
    if "student" not in names:
        raise ValueError(f"the first line of {path} must name its columns, `student` among them. Mend or move it.")
    return [dict(zip(names, map(from_text, row), strict=True)) for row in rows]


def take_edits(record: Record, standings: list[Standing], columns: Columns, file: str, lines: list[Line]) -> list[str]:
    """Enter each cell that differs from what its line was when we wrote it. Returns what could not be taken."""
    left: list[str] = []
    taken: dict[tuple[int, str], str] = {}
    for line in lines:
        standing, tag = _owner(record, standings, line["student"], line.get(columns.tag, ""))
        if standing is None:
            left.append(f"{line['student']!r} is no student here")
            continue
        # An open spreadsheet is saved again and again with its old tags, and each edit must count only once.
        seen = f"{file}:{tag or standing.row.student}"
        before = record.lines.get(seen) or record.lines.get(tag)
        if before is None:
            before, line = line_of(standing), {name: value for name, value in line.items() if value}
        for name, value in _edits(before, line, columns):
            if name in columns.computed:
                left.append(f"{name} is computed, and was changed for {standing.row.student!r}")
            elif tag and name != "score" and is_same(record.lines[tag].get(name, ""), value):
                # Either an edit was undone, or this copy is older than that edit.
                left.append(f"{name} of {standing.row.student!r} is as it was before its last edit, so type it afresh")
            elif taken.setdefault((standing.number, name), value) != value:
                left.append(f"{standing.row.student!r} has two lines that differ in {name}")
            else:
                enter(record, columns, standing.number, name, value)
        record.lines[seen] = before | line
    return left


def is_same(ours: str, theirs: str) -> bool:
    """Whether a cell may be ours after a trip through Excel, which rewrites numbers and may misread accents."""
    if as_number(ours) is not None:
        return as_number(ours) == as_number(theirs)
    misread = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in ours.encode("utf-8", "replace"))
    versions = (ours, misread, ours.encode("cp1252", "replace").decode("cp1252"))
    return theirs in (from_text(as_text(version)) for version in versions)


def _owner(record: Record, standings: list[Standing], student: str, tag: str) -> tuple[Standing | None, str]:
    """The name decides, since tags may have been left behind in a sort. They help where Excel has spoilt a name."""
    tagged = [each for each in standings if tag.startswith(f"r{each.number}-") and tag in record.lines]
    named = [each for each in standings if each.row.student == student]
    alike = named or [each for each in standings if is_same(each.row.student, student)]
    if tagged and (not alike or is_same(tagged[0].row.student, student)):
        return tagged[0], tag
    return alike[0] if len(alike) == 1 else None, ""


def _edits(before: Line, line: Line, columns: Columns) -> Iterator[tuple[str, str]]:
    def added(*names: str) -> float:
        return sum(as_number((before | line).get(name, "")) or 0.0 for name in names)

    # Whoever types marks may well bring these up to date too, by hand or with a formula.
    sums = {
        "score": (added(*columns.coding), added(*columns.most)),
        columns.total: (added(*columns.most, columns.adjustment), added("score", *columns.written, columns.adjustment)),
    }
    for name, value in line.items():
        if name in ("student", columns.tag, columns.to_mark) or is_same(before.get(name, ""), value):
            continue
        found = as_number(value)
        if found is None or all(abs(found - each) > 1e-6 for each in sums.get(name, ())):
            yield name, value
        elif name == "score":
            yield name, ""
