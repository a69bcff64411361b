"""Running the master's tests on one student's answers."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from companion.course.running.kernel import Limits, Report
from companion.course.running.session import Session
from companion.course.source.assignment import Assignment, Question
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
    """Once a question is lost, later answers are lent the master's solution to it, so that a mistake costs once."""

    def __init__(
        self,
        assignment: Assignment,
        work: Work,
        limits: Limits,
        seconds: float,
        progress: Callable[[Result], None] | None,
    ) -> None:
        self._work, self._progress = work, progress
        self._deadline = time.monotonic() + seconds
        self.session = Session(assignment, work.steps, limits, self._seconds_to_spare)
        self._points = {question.name: 0.0 for question in assignment.questions}
        self._reports = {question.name: self._before_testing(question) for question in assignment.questions}

    async def mark(self, question: Question) -> None:
        steps, own = self._work.steps, self._work.answering(question.name)
        if own:
            # The cells up to the next answer, since helpers are often written below their first use.
            end = next((index for index in range(own[-1] + 1, len(steps)) if steps[index].answers), len(steps))
            outcome = Report()
            for test in question.tests:
                report = self._with_cause(await self.session.test(question, test, end), question, own[-1])
                self._points[question.name] += 0.0 if report.problem else test.points
                outcome = outcome if outcome.problem else report
                if test is question.tests[-1]:
                    self._reports[question.name] = outcome
                self.report_progress()
        if self._reports[question.name].problem:
            self.session.lent += sorted(question.defines)

    def report_progress(self) -> None:
        if self._progress:
            self._progress(self.result())

    def result(self) -> Result:
        marks = [
            Mark(name, self._points[name], "Not answered." if problem == "unanswered" else message, output)
            for name, (problem, message, output, _) in self._reports.items()
        ]
        return Result(marks, self._notes())

    def _before_testing(self, question: Question) -> Report:
        if self._work.answering(question.name):
            return Report("unreached", "Grading ended before this answer was tested.")
        if question.name in self._work.untouched:
            return Report("unanswered")
        return Report("missing", f"No cell defines `{min(question.defines)}`.")

    def _seconds_to_spare(self) -> float:
        waiting = sum(report.problem == "unreached" for report in self._reports.values())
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
        problems = {name: report.problem for name, report in self._reports.items()}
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
