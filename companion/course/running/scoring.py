"""Running the master's tests on one student's answers."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from companion.course.running import places, run_all
from companion.course.running.kernel import Limits, Report
from companion.course.running.session import STOPS, Session
from companion.course.source.assignment import Assignment, Cell, Question
from companion.course.submissions.answers import Step, Work
from companion.course.submissions.reading import SubmittedCell

_WORDS = {
    "time": "timeout (endless loop?)",
    "memory": "memory limit",
    "died": "kernel died",
    "output": "endless output",
    "input": "input() called",
    "syntax": "syntax error",
    "name": "undefined name",
    "error": "error",
}
_LISTED = {"unanswered": "unanswered", "missing": "no answer found", "unreached": "not reached"}
# An answer with one of these problems could only fail or hold up those that call it.
_HOPELESS = (*STOPS, "output", "input", "syntax", "unanswered", "missing")


@dataclass(frozen=True)
class Mark:
    question: str
    points: float
    message: str = ""
    output: str = ""


@dataclass(frozen=True)
class Result:
    marks: list[Mark]
    notes: list[str]

    @property
    def score(self) -> float:
        return sum(mark.points for mark in self.marks) + 0.0


async def mark_work(
    assignment: Assignment,
    work: Work,
    limits: Limits,
    seconds: float = math.inf,
    progress: Callable[[Result], None] | None = None,
) -> Result:
    """Depends on nothing of `work` but its `steps` and `untouched`.

    The whole takes at most `seconds`, which are shared out so that slow answers leave time for the rest. At the start
    and after each test, `progress` is given the result as it would stand if the run ended there.
    """
    marker = _Marker(assignment, Work(work.steps, untouched=work.untouched), limits, seconds, progress)
    try:
        marker.report_progress()
        async with asyncio.timeout(seconds if seconds < math.inf else None) as budget:
            for question in assignment.questions:
                await marker.mark(question)
            await marker.mark_as_run_all()
    except TimeoutError:
        if not budget.expired():
            raise
    finally:
        await marker.session.stop()
    return marker.result()


async def require_full_marks(assignment: Assignment, limits: Limits) -> None:
    """A broken environment or too tight a limit must stop the run, and not give the class zeros."""
    answers = enumerate(assignment.with_role("answer"), 1)
    steps = [Step(SubmittedCell(number, True, cell.source, cell.id, (), ()), (cell.id,)) for number, cell in answers]
    result = await mark_work(assignment, Work(steps), limits)
    for question, mark in zip(assignment.questions, result.marks, strict=True):
        if mark.points < question.points:
            raise ValueError(
                f"the solution in {assignment.path} fails its own question {question.name}, so no grade could be "
                f"trusted. Mend the source, or raise --timeout or --memory. The test said: {mark.message}"
            )


class _Marker:
    """Once a question is lost, later answers are lent the master's solution to it, so that a mistake costs once.

    That, and leaving out the cells that were handed out, can itself fail an answer, which then gets a second chance.
    """

    def __init__(
        self,
        assignment: Assignment,
        work: Work,
        limits: Limits,
        seconds: float,
        progress: Callable[[Result], None] | None,
    ) -> None:
        self._assignment, self._work, self._limits, self._progress = assignment, work, limits, progress
        self._deadline = time.monotonic() + seconds
        self.session = Session(assignment, work.steps, limits, self._seconds_to_spare)
        # By the id of each test.
        self._reports = {
            test.id: self._before_testing(question) for question in assignment.questions for test in question.tests
        }

    async def mark(self, question: Question) -> None:
        for test in question.tests if self._work.answering(question.name) else ():
            self._reports[test.id] = await self._test(question, test)
            self.report_progress()
        if failed := self._failed(question):
            is_hopeless = self._outcome(question).problem in _HOPELESS
            await self.session.lend(question, None if is_hopeless else failed[0])

    async def mark_as_run_all(self) -> None:
        """Repeat each failed test that could go otherwise with every cell run, and the student's own answers."""
        questions = self._assignment.questions
        usable = [question for question in questions if self._outcome(question).problem not in _HOPELESS]
        replaced = {name for question in usable for name in question.defines} & self.session.lent.keys()
        doubted = run_all.in_doubt(self._assignment, self._work.steps, replaced)
        retests = [
            (question, test)
            for question in questions
            if question.name in doubted and self._work.answering(question.name)
            for test in self._failed(question)
            if self._reports[test.id].problem not in STOPS
        ]
        if not retests:
            return
        await self.session.stop()
        steps = run_all.steps(self._work.steps)
        session = Session(
            self._assignment, steps, self._limits, self._seconds_to_spare, self.session.has_stopped, keeps_answers=False
        )
        session.lent = dict.fromkeys(self.session.lent.keys() - replaced | run_all.shared_constants(self._assignment))
        try:
            for question, test in retests:
                reports = await session.test(question, test, places.of_test(steps, question, test))
                if not reports[-1].problem:
                    self._reports[test.id] = reports[-1]
                    self.report_progress()
        finally:
            await session.stop()

    async def _test(self, question: Question, test: Cell) -> Report:
        steps, last = self._work.steps, self._work.answering(question.name)[-1]
        ends = sorted({*places.of_test(steps, question, test), places.next_answer(steps, last)})
        reports = await self.session.test(question, test, ends)
        if reports[-1].problem == "name":
            reports[-1] = await self.session.test_out_of_order(question, test, ends[-1])
        if not reports[-1].problem:
            return reports[-1]
        # The student is told of the last version, before scratch work has spoilt it.
        telling = (report for end, report in zip(ends, reports, strict=True) if end > last and report.problem != "name")
        return self._with_cause(next(telling, reports[-1]), question, last)

    def _failed(self, question: Question) -> list[Cell]:
        return [test for test in question.tests if self._reports[test.id].problem]

    def _outcome(self, question: Question) -> Report:
        return self._reports[(self._failed(question) or question.tests[-1:])[0].id]

    def report_progress(self) -> None:
        if self._progress:
            self._progress(self.result())

    def result(self) -> Result:
        marks = []
        for question in self._assignment.questions:
            points = sum(test.points for test in question.tests if not self._reports[test.id].problem) + 0.0
            outcome = self._outcome(question)
            message = "Not answered." if outcome.problem == "unanswered" else outcome.message
            marks.append(Mark(question.name, points, message, outcome.output))
        return Result(marks, self._notes())

    def _before_testing(self, question: Question) -> Report:
        if self._work.answering(question.name):
            return Report("unreached", "Grading ended before this answer was tested.")
        if question.name in self._work.untouched:
            return Report("unanswered")
        return Report("missing", f"No cell defines `{min(question.defines)}`.")

    def _seconds_to_spare(self) -> float:
        waiting = sum(
            self._reports[question.tests[-1].id].problem == "unreached" for question in self._assignment.questions
        )
        return (self._deadline - time.monotonic()) / (waiting + 1)

    def _with_cause(self, report: Report, question: Question, step: int) -> Report:
        """A test that lacks a name says less than the statement that failed to define it."""
        failures, cell = self.session.failures, self.session.spans[step]
        if report.problem == "name" and (causes := failures.keys() & (self.session.needed_by(question) or cell)):
            return failures[min(causes, key=lambda number: (number not in cell, number))]
        in_cell = (failures[number] for number in cell if number in failures)
        broken = next((failure for failure in in_cell if failure.problem == "syntax"), None)
        if report.problem and broken:
            return report._replace(message=f"{report.message}\nIts cell also has a {broken.message}")
        return report

    def _notes(self) -> list[str]:
        problems = {question.name: self._outcome(question).problem for question in self._assignment.questions}
        notes = [f"{_WORDS[problem]} in {name}" for name, problem in problems.items() if problem in _WORDS]
        faults = self.session.failures | self.session.stops
        for step, span in zip(self._work.steps, self.session.spans, strict=True):
            found = [faults[number].problem for number in span if number in faults]
            found = [problem for problem in found if problem in _WORDS]
            # The first error tends to cause the later ones.
            shown = found[:1] + [self.session.stops[number].problem for number in span if number in self.session.stops]
            said = {problems.get(name) for name in step.answers}
            notes += [f"{_WORDS[problem]} in cell {step.cell.number}" for problem in shown if problem not in said]
        for problem, words in _LISTED.items():
            if names := [name for name, found in problems.items() if found == problem]:
                notes.append(f"{words}: {'all' if len(names) == len(problems) else ', '.join(names)}")
        return list(dict.fromkeys(notes))
