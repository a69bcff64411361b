"""Grading a class. Whoever is in the folder already stays there, and is graded again if the source has changed."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from markupsafe import escape
from tqdm import tqdm

from companion.course._sheets import number
from companion.course.marking.likeness import Outline, alike, outlines
from companion.course.marking.update import editing, work_of
from companion.course.record.columns import Columns
from companion.course.record.folder import GradingFolder
from companion.course.record.intake import Arrival, admit
from companion.course.record.people import owners
from companion.course.record.rows import Record, Row, digest
from companion.course.record.standing import NOT_GRADED, Standing, standings
from companion.course.running.kernel import Limits, run_to_end
from companion.course.running.scoring import Mark, Result, mark_work, require_full_marks
from companion.course.source.assignment import Assignment
from companion.course.submissions.answers import Work, find_work, handed_out
from companion.course.submissions.collecting import Submission, collect
from companion.course.submissions.reading import SubmittedNotebook, read_notebook

# By the row's number. Notebooks are read as they are needed, since a whole class's pictures might not fit in memory.
Readers = dict[int, Callable[[], bytes]]
_MOST_PAIRS = 40


class Summary(NamedTuple):
    standings: list[Standing]
    resumed: int
    ignored: list[str]
    # A line for each student whose points from the tests are not what they were.
    changes: list[str]
    notices: list[str]


@dataclass
class _Outcome:
    result: Result
    notes: list[str]
    answers: dict[str, str] = field(default_factory=dict)
    outlines: dict[str, Outline] = field(default_factory=dict)


def earlier_settings(assignment: Assignment, out: Path) -> tuple[int, Limits]:
    """The seed and the limits of the last run into the folder, or the defaults."""
    record = GradingFolder(out, assignment).record
    return record.seed, record.limits


def grade(
    assignment: Assignment,
    submissions: Path,
    out: Path,
    limits: Limits,
    jobs: int | None = None,
    due: str | None = None,
    student: str = "",
) -> Summary:
    if submissions.resolve() == out.resolve():
        raise ValueError("OUT must not be the SUBMISSIONS folder, which grading never changes. Choose another OUT.")
    # This copy of the record is never saved. The folder is locked only afterwards, so that marking can go on.
    draft = GradingFolder(out, assignment)
    with collect(submissions, assignment.name, out) as (files, ignored):
        if not files:
            raise ValueError(f"SUBMISSIONS {submissions} holds no notebook, only {len(ignored)} other files.")
        if student and len(files) > 1:
            raise ValueError(f"--student says whose one file is, but {submissions} holds {len(files)}. Give only that.")
        arrivals, columns = [Arrival(file, _digest_of(file)) for file in files], Columns(assignment)
        readers = _readers(draft, admit(draft.record, columns, arrivals, student))
        sources = [*map(draft.source, draft.record.sources), assignment]
        known = {*draft.record.handed_out, *handed_out(sources, _legible(readers))}
        batch = _Batch(assignment, draft, limits, known)
        graded = run_to_end(batch.run(readers, jobs or _jobs_that_fit(limits)))
        outcomes = {(row.path, row.notebook): graded[k] for k, row in enumerate(draft.record.rows) if k in graded}
        for file, name in arrivals:
            if name and not draft.has(f"notebooks/{name}.ipynb"):
                draft.keep(f"notebooks/{name}.ipynb", file.read())

    with editing(out, assignment) as folder:
        record, before = folder.record, [row.tested for row in folder.record.rows]
        counted = {each.owner.key: each.row for each in standings(record, assignment) if each.counts}
        arrived = admit(record, columns, arrivals, student)
        folder.adopt(assignment.path.name, assignment.text.encode())
        record.seed, record.limits, record.handed_out = assignment.seed, limits, sorted(known)
        record.due = record.due if due is None else due
        found = {k: outcomes[key] for k, row in enumerate(record.rows) if (key := (row.path, row.notebook)) in outcomes}
        for k, outcome in found.items():
            row = record.rows[k]
            row.result, row.notes, row.answers = outcome.result, outcome.notes, outcome.answers
            _date_old_marks(folder, row)
        record.alike = _pairs(record, assignment, found)
    changes = [_change(row, old) for row, old in zip(record.rows, before, strict=False) if row.tested != old]
    everyone = standings(record, assignment)
    for each in (each for each in everyone if each.number in arrived):
        earlier = counted.get(each.owner.key)
        if earlier and earlier is not each.row and (each.counts or each.number >= len(before)):
            changes.append(_new_attempt(each, earlier))
        elif student and not earlier:
            record.tell(f"{each.row.student!r} is the row of a student who had none.")
    if kept := sum(bool(row.old_page) and k not in found for k, row in enumerate(record.rows) if not row.notebook):
        record.tell(f"{kept} keep the points of an earlier release. To regrade them, give their files again.")
    return Summary(everyone, batch.resumed, ignored, changes, record.notices)


def _digest_of(file: Submission) -> str:
    try:
        return digest(file.read())
    except ValueError:
        return ""


def _readers(folder: GradingFolder, arrived: dict[int, Submission]) -> Readers:
    rows = enumerate(folder.record.rows)
    stored = {k: partial(folder.kept, f"notebooks/{row.notebook}.ipynb") for k, row in rows if row.notebook}
    return {**stored, **{k: file.read for k, file in arrived.items()}}


def _legible(readers: Readers) -> Iterator[SubmittedNotebook]:
    for read in readers.values():
        with suppress(ValueError):
            yield read_notebook(read())


def _jobs_that_fit(limits: Limits) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, int(psutil.virtual_memory().available / 1e9 / limits.gigabytes)))


def _date_old_marks(folder: GradingFolder, row: Row) -> None:
    """Format 1 did not note which answer a mark was for, but its page shows that answer."""
    if row.old_page and (undated := row.typed.keys() & row.answers.keys() - row.marked_on.keys()):
        page, work = folder.kept(f"pages/{row.old_page}.html").decode("utf-8", "replace"), work_of(folder, row)
        for name in undated:
            is_shown = all(f">{escape(cell.source)}<" in page for cell in work.written.get(name, []))
            row.marked_on[name] = row.answers[name] if is_shown else "another"


def _pairs(record: Record, assignment: Assignment, found: dict[int, _Outcome]) -> list[tuple[int, int, list[str]]]:
    people = [owner.key for owner in owners(record, Columns(assignment))]
    pairs = alike(assignment, {k: outcome.outlines for k, outcome in found.items()})
    return [(a, b, how) for a, b, how in pairs if people[a] != people[b]][:_MOST_PAIRS]


def _change(row: Row, old: dict[str, float]) -> str:
    def shown(points: float | None) -> str:
        return "none" if points is None else number(points)

    parts = [
        f"{name} {shown(old.get(name))} → {shown(row.tested.get(name))}" + ", overridden" * (name in row.typed)
        for name in old | row.tested
        if old.get(name) != row.tested.get(name)
    ]
    return f"{row.student!r}: {number(sum(old.values()))} → {number(row.result.score)} ({'; '.join(parts)})"


def _new_attempt(standing: Standing, earlier: Row) -> str:
    scores = f"{number(earlier.result.score)} → {number(standing.row.result.score)}"
    if standing.counts:
        return f"{standing.row.student!r} now counts in place of {earlier.student!r}: {scores}"
    return f"{standing.row.student!r} does not count, but would in place of {earlier.student!r} give {scores}"


class _Batch:
    def __init__(self, assignment: Assignment, folder: GradingFolder, limits: Limits, known: set[str]) -> None:
        self._assignment, self._folder, self._limits, self._known = assignment, folder, limits, known
        self._outcomes: dict[int, _Outcome] = {}
        self.resumed = 0
        # A result stands only while everything that it depends on is unchanged, and prose is not among that.
        code = [(cell.id, cell.source, cell.points) for cell in assignment.with_role("given", "answer", "test")]
        grader = [digest(file.read_bytes()) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
        self._settings = repr((code, assignment.seed, limits, grader))

    async def run(self, readers: Readers, jobs: int) -> dict[int, _Outcome]:
        pending = {k: read for k, read in readers.items() if not self._settle_without_running(k, read)}
        if pending:
            done = len(readers) - len(pending)
            with tqdm(total=len(readers), initial=done, unit=" notebook", desc="Testing the solution") as bar:
                await require_full_marks(self._assignment, self._limits)
                bar.set_description("Grading")
                try:
                    async with asyncio.TaskGroup() as workers:
                        for _ in range(min(jobs, len(pending))):
                            workers.create_task(self._work_through(pending, bar))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
        return self._outcomes

    def _settle_without_running(self, row: int, read: Callable[[], bytes]) -> bool:
        try:
            work = self._open(read)
        except ValueError as error:
            marks = [Mark(question.name, 0.0, NOT_GRADED) for question in self._assignment.questions]
            self._outcomes[row] = _Outcome(Result(marks, []), [str(error)])
            return True
        if result := self._folder.recall(self._key(work)):
            self.resumed += 1
            self._record(row, work, result)
        return result is not None

    async def _work_through(self, pending: Readers, bar: tqdm) -> None:
        while pending:
            row = next(iter(pending))
            work = self._open(pending.pop(row))
            result = self._folder.recall(self._key(work)) or await mark_work(self._assignment, work, self._limits)
            self._folder.remember(self._key(work), result)
            self._record(row, work, result)
            bar.update()

    def _open(self, read: Callable[[], bytes]) -> Work:
        return find_work(self._assignment, read_notebook(read()), self._known)

    def _key(self, work: Work) -> str:
        return digest(repr((self._settings, work.steps, sorted(work.untouched))))

    def _record(self, row: int, work: Work, result: Result) -> None:
        questions = [question.name for question in self._assignment.questions]
        answers = {name: [work.steps[index].cell for index in work.answering(name)] for name in questions}
        # An answer that was typed somewhere else is not blank.
        answers |= {name: cells or work.other_text for name, cells in work.written.items()}
        digests = {
            name: digest(repr([(cell.source.split(), () if cell.is_code else cell.pictures) for cell in cells]))[:16]
            for name, cells in answers.items()
            if cells
        }
        self._outcomes[row] = _Outcome(
            result, work.notes, dict.fromkeys(answers, "") | digests, outlines(self._assignment, work)
        )
