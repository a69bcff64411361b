"""One student's code in a kernel, which is started again whenever that code stops it."""

import builtins
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from companion.course.running.kernel import Kernel, Limits, Report, Stopped
from companion.course.running.runtime import Lent
from companion.course.source import syntax
from companion.course.source.assignment import Assignment, Cell, Question
from companion.course.submissions.answers import Step
from companion.course.submissions.needs import Needs

# The master's own cells import JAX, which takes long on a cold or busy machine.
_SECONDS_TO_PREPARE = 300.0
# The share of the time limit that is left to code that has used it up before.
_SHARE_OF_A_SUSPECT = 1 / 6
STOPS = ("time", "memory", "died")


class Session:
    """Runs the student's statements in their own order. One that fails is passed over.

    Once anything has stopped the kernel, scratch work is left out, so that it cannot do so again.
    """

    def __init__(
        self,
        assignment: Assignment,
        steps: list[Step],
        limits: Limits,
        seconds_to_spare: Callable[[], float],
        has_stopped: bool = False,
        keeps_answers: bool = True,
    ) -> None:
        self._assignment, self._steps, self._limits = assignment, steps, limits
        self._seconds_to_spare, self._keeps_answers = seconds_to_spare, keeps_answers
        self._statements: list[syntax.Statement] = []
        # For each step, the numbers of its statements.
        self.spans: list[range] = []
        for step in steps:
            first = len(self._statements)
            self._statements += syntax.statements(step.cell.source) if step.runs != "nothing" else ()
            self.spans.append(range(first, len(self._statements)))
        self._needs = Needs(self._statements)
        self._needed = self._needs.positions(assignment.answer_names)
        self._kernel: Kernel | None = None
        # How many steps the kernel has been through, and whether it has also run statements out of their turn.
        self._loaded = 0
        self._is_disordered = False
        self.has_stopped = has_stopped
        self._left_out: set[int] = set()
        # For each time that ran out, the student's functions that could have been running.
        self._suspects: list[set[str]] = []
        self._too_slow: set[str] = set()
        # What went wrong, by the number of the statement.
        self.failures: dict[int, Report] = {}
        self.stops: dict[int, Report] = {}
        # The names for which the master's solution stands in.
        self.lent: Lent = {}
        # For each answer that has passed a test, after how many steps.
        self._passed_at: dict[str, int] = {}

    def needed_by(self, question: Question) -> set[int]:
        return self._needs.positions(question.defines, self.lent.keys() - question.defines)

    async def test(self, question: Question, test: Cell, ends: list[int]) -> list[Report]:
        """Test an answer after the steps before each of `ends` in turn, until it passes. Gives a report for each."""
        reports = [await self._test(question, test, ends[0])]
        for before, end in pairwise(ends):
            if not reports[-1].problem:
                break
            between = {number for step in range(before, end) for number in self._chosen(step)}
            if between & self.needed_by(question):
                self._too_slow -= question.defines
            elif reports[-1].problem in STOPS or not any(map(self._is_setting, between)):
                reports.append(reports[-1])
                continue
            reports.append(await self._test(question, test, end))
        return reports

    async def test_out_of_order(self, question: Question, test: Cell, end: int) -> Report:
        """For an answer that lacks a name. Fetch that alone, lest other cells spoil the rest, and then run them all."""
        first = Report("name")
        if ahead := self._makers_of_what_lacks(question, end):
            first = await self._test(question, test, end, ahead)
            if not first.problem or first.problem in STOPS:
                return first
        last = await self._test(question, test, len(self._steps), set())
        return first if last.problem and first.problem != "name" else last

    async def lend(self, question: Question, test: Cell | None) -> None:
        """Have the solution stand in for a lost answer, with the habits that this shows in `test`."""
        habits: Lent = {}
        is_called = any(question.defines & self._statements[number].uses for number in self._needed)
        if test and is_called and self._kernel:
            try:
                report = await self._call("observe", question, test, self._limits_of(question), self.lent)
                habits = report.value or {}
            except Stopped:
                await self.stop()
        self.lent |= {name: habits.get(name) for name in sorted(question.defines)}

    async def stop(self) -> None:
        kernel, self._kernel, self._loaded, self._is_disordered = self._kernel, None, 0, False
        if kernel:
            await kernel.stop()

    async def _test(self, question: Question, test: Cell, end: int, ahead: set[int] | None = None) -> Report:
        await (self._load(end) if ahead is None else self._load_out_of_order(end, ahead))
        limits = self._limits_of(question)
        try:
            report = await self._call("test", question, test, limits, self.lent)
            if report.problem in ("wrong", "error") and (doubted := self._doubted_answers(question, end)):
                plain = await self._call("test", question, test, limits, self.lent | dict.fromkeys(doubted))
                report = plain if plain.problem in ("", "wrong") else report
            if not report.problem:
                self._passed_at |= dict.fromkeys(question.defines, end)
            return report
        except Stopped as stopped:
            report = _explain(stopped, limits)
        ran_scratch = any(self._is_scratch(number) for step in range(self._loaded) for number in self._chosen(step))
        self.has_stopped = True
        await self.stop()
        if report.problem == "time":
            # The answer explains every earlier wait that it had a part in, which clears the helpers that it calls.
            self._suspects = [found for found in self._suspects if not found & question.defines]
            self._suspects.append(self._functions_behind(question.defines))
            self._too_slow |= question.defines
        elif ran_scratch:  # That may be what filled the memory.
            return await self._test(question, test, end, ahead)
        return report

    def _doubted_answers(self, question: Question, end: int) -> set[str]:
        """Those that it calls, and whose form may have been their mistake, or that have changed since they passed."""
        doubted = {name for name, habits in self.lent.items() if habits}
        for name, passed_at in self._passed_at.items():
            if any(self._needs.positions([name]).intersection(span) for span in self.spans[passed_at:end]):
                doubted.add(name)
        return doubted & self._needs.names(question.defines) - question.defines

    async def _call(self, method: str, question: Question, test: Cell, limits: Limits, lent: Lent) -> Report:
        kernel = await self._start()
        source, names = syntax.as_python(test.source), sorted(question.defines)
        return await kernel.call(method, limits, source=source, names=names, lent=lent)

    def _limits_of(self, question: Question) -> Limits:
        return Limits(self._seconds(self._functions_behind(question.defines)), self._limits.gigabytes)

    async def _load(self, end: int) -> None:
        """Leave the kernel as the steps before `end` do. Only a new one can undo what came after them."""
        if self._is_disordered or any(self._chosen(step) for step in range(end, self._loaded)):
            await self.stop()
        await self._start()
        while self._loaded < end:
            if await self._run(self._loaded, self._chosen(self._loaded)):
                self._loaded += 1

    async def _load_out_of_order(self, end: int, ahead: set[int]) -> None:
        """Also run the later statements in `ahead`, then repeat those that lacked a name while that helps."""
        await self._load(end)
        waiting, before = ahead, None
        while True:
            if not await self._run_out_of_turn(waiting):
                await self._load(end)
                waiting, before = ahead, None
                continue
            tried = ahead.union(*self.spans[:end])
            waiting = {number for number in self._needed & tried if self._lacked_a_name(number, tried)}
            if not waiting or (before is not None and len(waiting) >= before):
                return
            before = len(waiting)

    async def _run_out_of_turn(self, numbers: set[int]) -> bool:
        """Whether the kernel survived."""
        self._is_disordered |= bool(numbers)
        for step in range(len(self._steps)):
            if not await self._run(step, [number for number in self._chosen(step) if number in numbers]):
                return False
        return True

    def _makers_of_what_lacks(self, question: Question, end: int) -> set[int]:
        above = {number for span in self.spans[:end] for number in span}
        made = self._assignment.given_names.union(vars(builtins), self.lent)
        made.update(*(self._statements[number].binds for number in above - self.failures.keys()))
        return self._needs.positions(self._needs.names(question.defines, self.lent), made) - above

    def _lacked_a_name(self, number: int, tried: set[int]) -> bool:
        """And no later statement has taken its place."""
        if self.failures.get(number, Report()).problem != "name":
            return False
        statement = self._statements[number]
        replaced = (self._statements[other].binds for other in tried - self.failures.keys() if other > number)
        return not any(names & statement.binds - statement.uses for names in replaced)

    def _chosen(self, step: int) -> list[int]:
        def is_chosen(number: int) -> bool:
            kind = self._statements[number].kind
            if self._steps[step].runs == "definitions":
                return kind in ("import", "definition") or (number in self._needed and kind != "block")
            return not (self.has_stopped and self._is_scratch(number))

        return [number for number in self.spans[step] if number not in self._left_out and is_chosen(number)]

    def _is_scratch(self, number: int) -> bool:
        is_harmless = self._statements[number].kind in ("import", "definition", "broken")
        return not (number in self._needed or is_harmless or self._is_setting(number))

    def _is_setting(self, number: int) -> bool:
        """Such as `sys.setrecursionlimit(10_000)`, on which an answer can depend without naming it."""
        statement = self._statements[number]
        return statement.kind == "simple" and not statement.uses & self._needs.own

    async def _run(self, step: int, numbers: list[int]) -> bool:
        """Whether the kernel survived."""
        if not numbers:
            return True
        kernel, cell = await self._start(), self._steps[step].cell
        statements = {number: self._statements[number] for number in numbers}
        called = [statement.uses for statement in statements.values() if statement.kind != "definition"]
        limits = Limits(self._seconds(self._functions_behind(set().union(*called))), self._limits.gigabytes)
        try:
            report = await kernel.call(
                "run",
                limits,
                source=syntax.as_python(cell.source),
                label=f"cell {cell.number}",
                statements=[(number, statement.line, statement.text) for number, statement in statements.items()],
                lent=self.lent,
                keep=self._keeps_answers,
            )
        except Stopped as stopped:
            number, seconds = kernel.position()
            self._blame(number if number in statements else numbers[0], seconds, stopped, limits)
            await self.stop()
            return False
        for number in numbers:
            self.failures.pop(number, None)
        self.failures |= {number: Report(problem, message) for number, problem, message in report.failures}
        return True

    def _blame(self, number: int, seconds: float, stopped: Stopped, limits: Limits) -> None:
        """The first time, scratch work may have used up the limit, so the statement that crossed it can run again."""
        report = self.stops[number] = _explain(stopped, limits)
        was_slow = report.problem == "time" and seconds > limits.seconds / 2
        if was_slow:
            self._suspects.append(self._functions_behind(self._statements[number].uses))
        if was_slow or self.has_stopped:
            self._left_out.add(number)
            self.failures[number] = report
        self.has_stopped = True

    def _functions_behind(self, names: Iterable[str]) -> set[str]:
        functions = {name for found in self._statements if found.kind == "definition" for name in found.binds}
        return self._needs.names(names, self.lent) & (functions | self._assignment.answer_names)

    def _seconds(self, functions: Collection[str]) -> float:
        """One endless loop, in an answer or in a helper of many, must not use the whole limit again and again."""
        waits = Counter(name for found in self._suspects for name in found)
        is_suspect = any(waits[name] > 1 or name in self._too_slow for name in functions)
        return min(self._limits.seconds * (_SHARE_OF_A_SUSPECT if is_suspect else 1), self._seconds_to_spare())

    async def _start(self) -> Kernel:
        if self._kernel:
            return self._kernel
        self._kernel = kernel = Kernel(self._assignment.seed)
        cells = [syntax.as_python(cell.source) for cell in self._assignment.with_role("given", "answer")]
        limits = Limits(max(self._limits.seconds, _SECONDS_TO_PREPARE), self._limits.gigabytes)
        try:
            await kernel.start()
            names = {"given": sorted(self._assignment.given_names), "answers": sorted(self._assignment.answer_names)}
            problem = (await kernel.call("prepare", limits, cells=cells, **names)).message
        except Stopped as stopped:
            problem = _explain(stopped, limits).message
        if problem:
            raise ValueError(
                f"the cells of {self._assignment.path} fail here before any student's code runs. Mend the source or "
                f"the environment, or raise --memory. {problem}"
            )
        return kernel


def _explain(stopped: Stopped, limits: Limits) -> Report:
    messages = {
        "time": f"Stopped at the time limit of {round(limits.seconds, 1):g} s.",
        "memory": f"Stopped at the memory limit of {limits.gigabytes:g} GB.",
        "died": "The kernel died: it crashed, or the machine ran out of memory.",
    }
    return Report(stopped.args[0], messages[stopped.args[0]])
