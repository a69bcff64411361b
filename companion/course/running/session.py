"""One student's code in a kernel, which is started again whenever that code stops it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from companion.course.running.kernel import Kernel, Limits, Report, Stopped
from companion.course.source import syntax
from companion.course.source.assignment import Assignment, Cell, Question
from companion.course.submissions.answers import Step
from companion.course.submissions.needs import Needs

# The master's own cells import JAX, which takes long on a cold or busy machine.
_SECONDS_TO_PREPARE = 300.0
# The share of the time limit that is left to code that has used it up before.
_SHARE_OF_A_SUSPECT = 1 / 6


class Session:
    """Runs the student's statements in their own order. One that fails is passed over.

    Once anything has stopped the kernel, scratch work is left out, so that it cannot do so again.
    """

    def __init__(
        self, assignment: Assignment, steps: list[Step], limits: Limits, seconds_to_spare: Callable[[], float]
    ) -> None:
        self._assignment, self._steps, self._limits = assignment, steps, limits
        self._seconds_to_spare = seconds_to_spare
        self._statements: list[syntax.Statement] = []
        # For each step, the numbers of its statements.
        self.spans: list[range] = []
        for step in steps:
            first = len(self._statements)
            self._statements += syntax.statements(step.cell.source)
            self.spans.append(range(first, len(self._statements)))
        self._needs = Needs(self._statements)
        self._needed = self._needs.positions(name for question in assignment.questions for name in question.defines)
        self._kernel: Kernel | None = None
        self._loaded = 0
        self._has_stopped = False
        self._left_out: set[int] = set()
        # For each time that ran out, the student's functions that could have been running.
        self._suspects: list[set[str]] = []
        self._too_slow: set[str] = set()
        # What went wrong, by the number of the statement.
        self.failures: dict[int, Report] = {}
        self.stops: dict[int, Report] = {}
        # The names for which the master's solution stands in.
        self.lent: list[str] = []

    def needed_by(self, question: Question) -> set[int]:
        return self._needs.positions(question.defines, set(self.lent) - question.defines)

    async def test(self, question: Question, test: Cell, end: int) -> Report:
        """Test an answer after the steps before `end`, or after all of them if it lacks a name."""
        await self._load(end)
        report = await self._test(question, test, end)
        if report.problem == "name":
            await self._load_everything()
            report = await self._test(question, test, len(self._steps))
        return report

    async def stop(self) -> None:
        kernel, self._kernel, self._loaded = self._kernel, None, 0
        if kernel:
            await kernel.stop()

    async def _test(self, question: Question, test: Cell, end: int) -> Report:
        functions = self._functions_behind(question.defines)
        seconds = self._seconds(functions)
        kernel = await self._start()
        limits = Limits(seconds, self._limits.gigabytes)
        try:
            arguments = {"source": syntax.as_python(test.source), "names": sorted(question.defines)}
            return await kernel.call("test", limits, lent=self.lent, **arguments)
        except Stopped as stopped:
            report = _explain(stopped, limits)
        ran_scratch = any(self._is_scratch(number) for step in range(self._loaded) for number in self._chosen(step))
        self._has_stopped = True
        await self.stop()
        if report.problem == "time":
            # The answer explains every earlier wait that it had a part in, which clears the helpers that it calls.
            self._suspects = [*(found for found in self._suspects if not found & question.defines), functions]
            self._too_slow |= question.defines
        elif ran_scratch:  # That may be what filled the memory.
            await self._load(end)
            return await self._test(question, test, end)
        return report

    async def _load(self, end: int) -> None:
        while self._loaded < end:
            await self._start()
            if await self._run(self._loaded, self._chosen(self._loaded)):
                self._loaded += 1

    async def _load_everything(self) -> None:
        """For cells out of order: run them all, then repeat the statements that lacked a name while that helps."""
        before = None
        while True:
            await self._load(len(self._steps))
            lacking = {number for number in self._needed if self._lacked_a_name(number)}
            if before is not None and len(lacking) >= before:
                return
            before = len(lacking)
            for step in range(len(self._steps)):
                if not await self._run(step, [number for number in self._chosen(step) if number in lacking]):
                    before = None
                    break

    def _lacked_a_name(self, number: int) -> bool:
        """And no later statement has taken its place."""
        if self.failures.get(number, Report()).problem != "name":
            return False
        statement, later = self._statements[number], range(number + 1, len(self._statements))
        replaced = (self._statements[other].binds for other in later if other not in self.failures)
        return not any(names & statement.binds - statement.uses for names in replaced)

    def _chosen(self, step: int) -> list[int]:
        def is_chosen(number: int) -> bool:
            kind = self._statements[number].kind
            if self._steps[step].definitions_only:
                return kind in ("import", "definition") or (number in self._needed and kind != "block")
            return not (self._has_stopped and self._is_scratch(number))

        return [number for number in self.spans[step] if number not in self._left_out and is_chosen(number)]

    def _is_scratch(self, number: int) -> bool:
        statement = self._statements[number]
        # Such as `sys.setrecursionlimit(10_000)`, on which an answer can depend without naming it.
        is_setting = statement.kind == "simple" and not statement.uses & self._needs.own
        return not (number in self._needed or is_setting or statement.kind in ("import", "definition", "broken"))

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
        if was_slow or self._has_stopped:
            self._left_out.add(number)
            self.failures[number] = report
        self._has_stopped = True

    def _functions_behind(self, names: Iterable[str]) -> set[str]:
        functions = {name for found in self._statements if found.kind == "definition" for name in found.binds}
        answers = {name for question in self._assignment.questions for name in question.defines}
        return self._needs.names(names, self.lent) & (functions | answers)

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
        given = set().union(*(syntax.bound_names(cell.source) for cell in self._assignment.with_role("given")))
        answers = set().union(*(question.defines for question in self._assignment.questions))
        limits = Limits(max(self._limits.seconds, _SECONDS_TO_PREPARE), self._limits.gigabytes)
        try:
            await kernel.start()
            names = {"given": sorted(given - answers), "answers": sorted(answers)}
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
