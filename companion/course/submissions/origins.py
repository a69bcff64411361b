"""Telling which of the source's cells each cell of a submission started as."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from companion.course.source import syntax
from companion.course.source.assignment import Assignment, Cell
from companion.course.source.digests import digest, lines
from companion.course.submissions.reading import SubmittedCell, without_pictures

# The roles of the cells that a student fills in.
OWN = ("answer", "written")
# The id of a cell that has no grade_id. It holds a position, which changes when the source gains a cell.
_NUMBERED = re.compile(r"cell--\d+")
_STUB = re.compile(r"raise NotImplementedError\(\)|YOUR ANSWER HERE")
# The share of a master cell's lines that an edited copy must keep to be known by its text alone.
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Traced:
    cell: SubmittedCell
    origin: Cell | None
    # It is as the source has it now, or as an earlier version had it.
    unchanged: bool

    @property
    def role(self) -> str:
        return self.origin.role if self.origin else ""


def trace(assignment: Assignment, cells: list[SubmittedCell], handed_out: Collection[str]) -> list[Traced]:
    defines = {question.name: question.defines for question in assignment.questions}
    traced = []
    for cell in cells:
        cell = _in_its_own_type(assignment, cell, handed_out)
        origin = _origin(assignment, defines, cell)
        traced.append(Traced(cell, origin, _is_unchanged(cell, origin, handed_out)))
    return _place_rewritten(assignment, traced)


def not_added(assignment: Assignment, traced: list[Traced]) -> list[Traced]:
    """The cells that seem to have come with the notebook: by their origin, their ids, or the gap that they fill."""
    placed = _place_rewritten(assignment, [replace(entry, unchanged=True) for entry in traced])
    return [
        entry
        for entry, guess in zip(traced, placed, strict=True)
        if entry.origin or guess.origin or entry.cell.grade_id or any(map(_NUMBERED.fullmatch, entry.cell.other_ids))
    ]


def is_code(master: Cell) -> bool:
    return master.original.cell_type == "code"


def _in_its_own_type(assignment: Assignment, cell: SubmittedCell, handed_out: Collection[str]) -> SubmittedCell:
    """One stray key turns a cell from code into text, or back. An answer in a text cell is `find_work`'s to judge."""
    same = (master for master in assignment.cells if lines(cell.source) == lines(master.shown))
    if master := next(same, None):
        return replace(cell, is_code=is_code(master))
    master = next((master for master in assignment.cells if master.id == cell.grade_id), None)
    if master and master.role == "written" and cell.is_code and syntax.is_prose(cell.source):
        return replace(cell, is_code=False)
    if master and is_code(master) and _was_handed_out(cell, handed_out):
        return replace(cell, is_code=True)
    return cell


def _origin(assignment: Assignment, defines: dict[str, set[str]], cell: SubmittedCell) -> Cell | None:
    """The master's cell that this one started as, known by its text, what it defines, or its ids."""
    alike = [master for master in assignment.cells if is_code(master) == cell.is_code]
    own = lines(cell.source)
    labelled = [master for master in alike if master.id in (cell.grade_id, *cell.other_ids)]
    candidates = [master for master in alike if own in (lines(master.shown), lines(master.source))]
    if cell.is_code and not candidates:
        defined = syntax.bound_names(cell.source)
        candidates = [master for master in alike if defined & defines.get(master.id, set())]
    if candidates:
        return next((master for master in labelled if master in candidates), candidates[0])
    if labelled and not _NUMBERED.fullmatch(labelled[0].id):
        return labelled[0]

    def overlap(master: Cell) -> float:
        shown = set(lines(master.shown))
        return len(shown.intersection(own)) / len(shown) if shown and master.role not in OWN else 0.0

    best = max([*labelled, *alike], key=overlap, default=None)
    return best if best and overlap(best) >= _LEAST_OVERLAP else next(iter(labelled), None)


def _was_handed_out(cell: SubmittedCell, handed_out: Collection[str]) -> bool:
    found = digest(cell.source)
    return found == cell.stamp or found in handed_out


def _is_unchanged(cell: SubmittedCell, origin: Cell | None, handed_out: Collection[str]) -> bool:
    is_own = origin is not None and origin.role in OWN
    if _was_handed_out(cell, handed_out) and (not is_own or _STUB.search(cell.source)):
        return True
    if origin is None:
        return False
    if not cell.is_code:
        return lines(cell.source) == lines(without_pictures(origin.shown))
    return syntax.essence(cell.source) in map(
        syntax.essence, [origin.shown] if is_own else [origin.shown, origin.source]
    )


def _place_rewritten(assignment: Assignment, traced: list[Traced]) -> list[Traced]:
    """A cell that the source has since rewritten shares no text with it, but still follows the same cell."""
    following = {before.id: after for before, after in zip(assignment.cells, assignment.cells[1:], strict=False)}
    recognised = {
        entry.origin.id
        for entry in traced
        if entry.origin and set(lines(entry.origin.shown)).intersection(lines(entry.cell.source))
    }
    placed, expected = [], assignment.cells[0] if assignment.cells else None
    for entry in traced:
        is_guess = entry.origin is None or (
            _NUMBERED.fullmatch(entry.origin.id) and set(lines(entry.origin.shown)).isdisjoint(lines(entry.cell.source))
        )
        if entry.unchanged and is_guess:
            fits = expected and expected.role not in OWN and is_code(expected) == entry.cell.is_code
            entry = replace(entry, origin=expected if expected and fits and expected.id not in recognised else None)
        if entry.origin:
            expected = following.get(entry.origin.id)
        elif expected and expected.role == "written" and not entry.cell.is_code:
            expected = following.get(expected.id)
        placed.append(entry)
    return placed
