"""Finding the student's own work among the cells of a submission."""

import builtins
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from companion.course.source import seeding, syntax
from companion.course.source.assignment import Assignment
from companion.course.source.digests import digest, lines
from companion.course.source.markers import TEXT_STUB
from companion.course.submissions.needs import Needs
from companion.course.submissions.origins import OWN, Traced, not_added, trace
from companion.course.submissions.reading import SubmittedCell, SubmittedNotebook

_SETUP = "def set_up(repository"


@dataclass(frozen=True)
class Step:
    """A code cell of the student's notebook."""

    cell: SubmittedCell
    answers: tuple[str, ...] = ()
    # How much of it is the student's own work.
    runs: Literal["all", "definitions", "nothing"] = "all"
    # The id of the source's given cell or test that it started as.
    copy_of: str = ""


@dataclass
class Work:
    steps: list[Step] = field(default_factory=list)
    written: dict[str, list[SubmittedCell]] = field(default_factory=dict)
    other_text: list[SubmittedCell] = field(default_factory=list)
    # The data URL of each, or a notice that it is missing.
    figures: list[str] = field(default_factory=list)
    # Questions whose cell is there, but as it was handed out.
    untouched: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    # The saved text output of the experiment and of added cells, one entry a cell.
    printed: list[str] = field(default_factory=list)
    # Code cells that the student added, apart from those that hold an answer.
    added: list[SubmittedCell] = field(default_factory=list)

    def answering(self, question: str) -> list[int]:
        return [index for index, step in enumerate(self.steps) if question in step.answers]


def handed_out(sources: Iterable[Assignment], notebooks: Iterable[SubmittedNotebook]) -> set[str]:
    """Digests of the cells that are the instructor's: those of every version of the source, and those that most of
    the class holds verbatim. An answer is never among them, however many students give it.
    """
    versions = list(sources)
    known = {digest(cell.shown) for version in versions for cell in version.cells}
    known |= {digest(cell.source) for version in versions for cell in version.with_role("test")}
    tests = [{cell.id for cell in version.with_role("test")} for version in versions]
    every_test = set().union(*tests)
    known |= {_not_handed_out(id) for ids in tests for id in every_test - ids}
    holders: Counter[str] = Counter()
    size = 0
    for notebook in notebooks if versions else ():
        try:
            traced = _traced(versions[-1], notebook, known)
        except ValueError:
            continue
        size += 1
        holders.update(_perhaps_handed_out(versions[-1], traced))
        if ids := {entry.cell.grade_id for entry in traced} - {""}:
            holders.update(map(_not_handed_out, every_test - ids))
    return known | {found for found, count in holders.items() if count > max(1, size / 2)}


def find_work(assignment: Assignment, notebook: SubmittedNotebook, handed_out: Collection[str] = ()) -> Work:
    """Raises a ValueError, fit for the student's row, if this is not the assignment."""
    traced = _traced(assignment, notebook, handed_out)
    work = Work()
    if not any(entry.cell.grade_id for entry in traced):
        work.notes.append("no cell metadata")
    _sort_code(assignment, traced, work)
    revived = _revive(assignment, traced, work)
    _sort_text(assignment, [entry for entry in traced if entry.cell.number not in revived], work)
    _note_changes(assignment, traced, handed_out, work)
    return work


def _not_handed_out(test: str) -> str:
    """Stands for the absence of a test that the source gained later, which no student has deleted."""
    return digest(f"\0 no test {test}")


def _perhaps_handed_out(assignment: Assignment, traced: list[Traced]) -> set[str]:
    has_blank = any(entry.cell.source.strip() == TEXT_STUB for entry in traced)

    def may_hold_an_answer(entry: Traced) -> bool:
        if entry.origin and entry.role == "text":
            return has_blank and set(lines(entry.origin.shown)) < set(lines(entry.cell.source))
        return entry.role in OWN

    unstamped = [
        entry for entry in not_added(assignment, traced) if not (entry.cell.stamp or may_hold_an_answer(entry))
    ]
    return {digest(entry.cell.source) for entry in traced if entry.unchanged or entry in unstamped}


def _traced(assignment: Assignment, notebook: SubmittedNotebook, handed_out: Collection[str]) -> list[Traced]:
    cells = [cell for cell in notebook.cells if cell.source.strip() or cell.pictures]
    # Names decide, since a student may have pasted this week's answers into last week's notebook.
    defined = set().union(*(syntax.bound_names(_as_code(cell).source) for cell in cells))
    found = sum(bool(question.defines & defined) for question in assignment.questions)
    if notebook.assignment not in ("", assignment.name) and 2 * found < len(assignment.questions):
        raise ValueError(f"wrong assignment: this is {notebook.assignment[:40]!r}, not {assignment.name!r}")
    ids = {cell.grade_id for cell in cells}
    if not (found or notebook.assignment or any(question.name in ids for question in assignment.questions)):
        raise ValueError(f"wrong assignment: it has none of the questions of {assignment.name!r}")
    return trace(assignment, cells, handed_out)


def _as_code(cell: SubmittedCell) -> SubmittedCell:
    return cell if cell.is_code else replace(cell, is_code=True, source=syntax.code_in_text(cell.source))


def _sort_code(assignment: Assignment, traced: list[Traced], work: Work) -> None:
    defines = {question.name: question.defines for question in assignment.questions}
    for entry in traced:
        cell, origin = entry.cell, entry.origin
        if not cell.is_code:
            continue
        role = entry.role or ("set-up" if _SETUP in cell.source else "")
        if role in ("experiment", ""):
            work.figures += [*cell.pictures, *cell.missing_pictures]
            _note_missing_pictures(cell, work)
            work.printed += [cell.printed] * bool(cell.printed)
        copy_of = origin.id if origin and role in ("given", "test") else ""
        if entry.unchanged:
            if origin and role == "answer":
                work.untouched.add(origin.id)
            elif copy_of:
                work.steps.append(Step(cell, (), "nothing", copy_of))
            continue
        if syntax.installs(cell.source):
            work.notes.append(f"pip or conda line skipped in cell {cell.number}")
        defined = syntax.bound_names(cell.source)
        answers = tuple(name for name, names in defines.items() if names & defined or (origin and origin.id == name))
        # A student's own copy of a test or of the experiment matters only for helpers that were typed into it.
        is_ours = role in ("test", "experiment", "set-up")
        work.steps.append(Step(cell, answers, "definitions" if is_ours else "all", copy_of))
        if not role:
            work.added.append(cell)
        if origin and role == "test":
            work.notes.append(f"edited test {origin.id} ignored")
    if added := len(work.added):
        work.notes.append(f"{added} added helper cell{'s' * (added > 1)}")


def _revive(assignment: Assignment, traced: list[Traced], work: Work) -> set[int]:
    """Take what the answers need, and no code defines, from text cells and from cells of an earlier source.

    Returns the numbers of the text cells that turned out to be code. An attempt that a student put aside as text
    never replaces the one in a code cell.
    """
    defines = {question.name: question.defines for question in assignment.questions}
    tested = assignment.answer_names
    spare = [
        (entry, _as_code(entry.cell))
        for entry in reversed(traced)
        if (entry.unchanged and entry.role != "answer" if entry.cell.is_code else not entry.unchanged)
    ]
    revived = set()
    while spare:
        sources = (step.cell.source for step in work.steps if step.runs != "nothing")
        running = [statement for source in sources for statement in syntax.statements(source)]
        provided = assignment.given_names.union(*(statement.binds for statement in running))
        wanted = Needs(running).names(tested) - provided - vars(builtins).keys()
        if not (found := next((pair for pair in spare if wanted & syntax.bound_names(pair[1].source)), None)):
            break
        spare.remove(found)
        entry, cell = found
        bound, is_text = syntax.bound_names(cell.source), not entry.cell.is_code
        if is_text and not entry.origin and bound & tested and bound & tested <= wanted:
            revived.add(cell.number)
        else:
            # A block of a test or of the experiment would run all of it.
            is_check = entry.role in ("test", "experiment")
            own = [
                statement for statement in syntax.statements(cell.source) if not is_check or statement.kind != "block"
            ]
            needed = sorted(Needs(own).positions(wanted, provided))
            cell = replace(cell, source="\n".join(own[index].text for index in needed))
        if not cell.source:
            continue
        work.steps.append(Step(cell, tuple(name for name, names in defines.items() if names & wanted & bound)))
        work.notes += [f"code in text cell {cell.number} was run"] * is_text
    work.steps.sort(key=lambda step: step.cell.number)
    return revived


def _sort_text(assignment: Assignment, traced: list[Traced], work: Work) -> None:
    """A written answer is its own cell, and any new text that follows that cell or its prompt."""
    pairs = zip(assignment.cells, assignment.cells[1:], strict=False)
    prompts = {prompt.id: answer.id for prompt, answer in pairs if answer.role == "written"}
    work.written = {cell.id: [] for cell in assignment.with_role("written")}
    current = None
    for entry in traced:
        cell, origin = entry.cell, entry.origin
        # All stubs read alike, so a stub's origin may be any of them.
        is_stub = entry.unchanged and entry.role == "written"
        if origin and not is_stub:
            current = origin.id if origin.role == "written" else prompts.get(origin.id)
        if cell.is_code or (entry.unchanged and not (is_stub and cell.pictures)):
            continue
        found = work.written[current] if current else work.other_text
        if all((cell.source, cell.pictures) != (other.source, other.pictures) for other in found):
            found.append(cell)
            _note_missing_pictures(cell, work)


def _note_missing_pictures(cell: SubmittedCell, work: Work) -> None:
    if cell.missing_pictures:
        work.notes.append(f"picture missing in cell {cell.number}")


def _note_changes(assignment: Assignment, traced: list[Traced], handed_out: Collection[str], work: Work) -> None:
    code = [entry.origin.id for entry in traced if entry.origin and entry.cell.is_code]
    counts = Counter(code)
    work.notes += [f"duplicated cell {id}" for id, count in counts.items() if count > 1]
    work.notes += [
        f"deleted test {cell.id} restored"
        for cell in assignment.with_role("test")
        if not counts[cell.id] and _not_handed_out(cell.id) not in handed_out
    ]
    once = [id for id in code if counts[id] == 1]
    if once != [cell.id for cell in assignment.cells if counts[cell.id] == 1]:
        work.notes.append("reordered cells")
    text = "\n".join(entry.cell.source for entry in traced if entry.cell.is_code)
    for name, value in assignment.numbers.items():
        found = [match[2] for match in seeding.assignment_line(name).finditer(text)]
        if found and value not in found:
            work.notes.append(f"other numbers than this seed's: {name} is {found[0][:20]}, not {value}")
            break
