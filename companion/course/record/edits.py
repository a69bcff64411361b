"""Taking in what was typed into a copy of the table, which may be older than the record or than another copy."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from companion.course._sheets import as_number, is_same
from companion.course.record.columns import Columns
from companion.course.record.entries import enter
from companion.course.record.rows import Record
from companion.course.record.standing import Standing
from companion.course.record.table import TABLE, WITNESS, Line, line_of

_TAG = re.compile(r"r([0-9]+)(.*)([0-9a-f]{8})")


class _Edit(NamedTuple):
    standing: Standing
    column: str
    value: str
    # The cell when we wrote its line, when this file was last read, and as the record has it now.
    written: str
    read: str
    now: str
    # Where this file's line is remembered in the record.
    memory: str
    # Whether the marker saw the cell as we wrote it.
    is_informed: bool
    # Whether the cell is back as we wrote it.
    is_undoing: bool

    def __str__(self) -> str:
        return f"{self.column} of {self.standing.row.student!r}"


def take_edits(record: Record, standings: list[Standing], columns: Columns, file: str, lines: list[Line]) -> list[str]:
    """Enter each cell that has changed since `file` was written or last read. Returns what could not be taken."""
    remarks: list[str] = []
    edits: list[_Edit] = []
    for line in lines:
        standing, tag = _owner(record, standings, line["student"], line.get(columns.tag, ""))
        if standing is None:
            remarks.append(f"{line['student']!r} is no student here")
        else:
            edits += _edits(record, standing, file, tag, line)
    is_same_copy = _is_same_copy(file, edits)
    for edit in edits:
        if refusal := _refusal(record, edit, is_same_copy):
            remarks.append(refusal)
        else:
            _take(record, edit, file, is_same_copy)
    return remarks


def _owner(record: Record, standings: list[Standing], student: str, tag: str) -> tuple[Standing | None, str]:
    """The name decides, since tags may have been left behind in a sort. They help where Excel has spoilt a name."""
    named = [each for each in standings if each.row.student == student]
    named = named or [each for each in standings if is_same(each.row.student, student)]
    if (found := _TAG.fullmatch(tag)) and (key := f"r{found[1]}-{found[3]}") in record.lines:
        tagged = next(each for each in standings if each.number == int(found[1]))
        # Excel shortens a long number to 1.23E+11.
        is_spoilt = _is_garbled(tagged.row.student, student) or ("E+" in student and tagged.row.student.isdecimal())
        if is_same(tagged.row.student, student) or (is_spoilt and not named):
            return tagged, key
    return named[0] if len(named) == 1 else None, ""


def _edits(record: Record, standing: Standing, file: str, tag: str, line: Line) -> Iterator[_Edit]:
    columns, now = standing.columns, line_of(standing)
    # An open spreadsheet is saved again and again with its old tags, and each edit must count only once.
    memory = f"{file}:{tag or standing.row.student}"
    written, is_known = record.lines.get(tag, {}), bool(tag) or memory in record.lines
    # Of a line with no tag, we know at first only that a blank cell asks for nothing.
    read = record.lines.get(memory, written) if is_known else now | {name: "" for name in line if not line[name]}
    record.lines[memory] = read | line
    typed_tag = line.get(columns.tag, "")
    # A table of format 2 has no witness in its tags, which shows nothing either way.
    is_intact, is_spoilt = WITNESS in typed_tag, bool(tag) and WITNESS not in typed_tag and typed_tag != tag
    for name, value in _changed(read, line, standing):
        first, last, present = (each.get(name, "") for each in (written, read, now))
        if not (is_same(present, value) or (is_spoilt and _is_garbled(first, value))):
            is_informed = is_known and (is_intact or first.isascii())
            is_undoing = is_informed and is_same(first, line[name])
            yield _Edit(standing, name, value, first, last, present, memory, is_informed, is_undoing)


def _changed(before: Line, line: Line, standing: Standing) -> Iterator[tuple[str, str]]:
    def added(*names: str) -> float:
        return sum(as_number((before | line).get(name, "")) or 0.0 for name in names)

    columns = standing.columns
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
        elif name == "score" and name in standing.row.typed:
            yield name, ""


def _is_garbled(ours: str, theirs: str) -> bool:
    """Whether they differ only where ours has characters that a trip through a code page can spoil."""
    parts = re.split(r"([^\x00-\x7f]+)", ours)
    pattern = (re.escape(part) if part.isascii() else rf"(?:[?\x80-\U0010ffff]*+|.{{{len(part)}}})" for part in parts)
    return re.fullmatch("".join(pattern), theirs) is not None


def _is_same_copy(file: str, edits: list[_Edit]) -> bool:
    """Whether a cell that changes for a second time is a change of mind, and not another marker's copy of the table."""
    if file == TABLE:
        # We rewrite it after each reading, so a line with an old tag could come from anyone's copy.
        return all(edit.is_undoing and edit.value for edit in edits)
    # A workbook is one marker's, unless it has new entries and lacks some that it had.
    return len({edit.is_undoing for edit in edits}) < 2


def _refusal(record: Record, edit: _Edit, is_same_copy: bool) -> str:
    row, columns = edit.standing.row, edit.standing.columns
    if edit.column in columns.computed:
        return f"{edit.column} is computed, and was changed for {row.student!r}"
    fault = columns.fault(edit.column, edit.value)
    if fault and edit.now and (edit.column in row.rivals or not columns.fault(edit.column, edit.now)):
        record.lines[edit.memory][edit.column] = edit.read
        return f"{edit} stays {edit.now}: the file has {edit.value!r}, and {fault}"
    if edit.is_undoing and not is_same_copy and (not edit.value or edit.column == columns.counts):
        return f"{edit} stays {edit.now!r}, which this copy lacks; to change it, open {TABLE} afresh"
    if not edit.is_informed:
        earlier = (line for tag, line in record.lines.items() if tag.startswith(f"r{edit.standing.number}-"))
        if any(is_same(line.get(edit.column, ""), edit.value) for line in earlier):
            return f"{edit} stays {edit.now!r}, since without its {columns.tag} the line may only be out of date"
    return ""


def _take(record: Record, edit: _Edit, file: str, is_same_copy: bool) -> None:
    row, columns = edit.standing.row, edit.standing.columns
    if edit.column not in columns.entered and not any(edit.column in each.typed for each in record.rows):
        record.tell(f"The column {edit.column!r} is kept as your own, and counts for nothing.")
    seen = edit.read if is_same_copy else edit.written
    is_choosing = edit.column in row.rivals and seen == edit.now
    replacing = row.entries(edit.column) if is_choosing else [seen]
    enter(record, columns, edit.standing.number, edit.column, edit.value, replacing if edit.is_informed else [])
    if edit.is_informed and edit.read != edit.written and edit.column not in row.rivals:
        record.tell(f"{file} has changed its own entry for {edit} from {edit.read!r} to {edit.value!r}.")
