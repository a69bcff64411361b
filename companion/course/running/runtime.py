"""What runs inside a grading kernel. It is sent there as text with `stand_ins`, and imports nothing else of ours.

There are two namespaces. The student's cells run in the kernel's own. The master's cells and tests run in another,
which borrows only the answer under test, so that neither side's variables can overwrite the other's.
"""

import __future__

import ast
import contextlib
import inspect
import io
import json
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from companion.course.running.stand_ins import Habits, observed, stand_in

# The names for which the master's values stand in, each with the habits to keep, if any.
Lent = dict[str, Habits | None]

REPORT = "application/vnd.dlt-companion.report+json"
_KEPT_CHARACTERS = 2_000
# Beyond this, printing is taken to be endless. Stray debugging output is merely cut short.
_MOST_CHARACTERS = 20_000_000
_LEAST_COST_OF_A_WRITE = 10
_COST_OF_A_DISPLAY = 5_000
# They would change the grader's environment, wipe the given names, wait for a person, or only take time.
_IDLE_MAGICS = ("pip", "conda", "mamba", "uv", "matplotlib", "reset", "debug", "pdb", "timeit")


class TooMuchOutput(BaseException):
    pass


class Output(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self) -> None:
        self.kept, self.written, self.spent = "", 0, 0

    def write(self, text: str, cost: int = _LEAST_COST_OF_A_WRITE) -> int:
        if self.written < _KEPT_CHARACTERS:
            self.kept += text[: _KEPT_CHARACTERS - self.written]
        self.written += len(text)
        self.spent += max(len(text), cost)
        if self.spent > _MOST_CHARACTERS:
            raise TooMuchOutput
        return len(text)


class Namespace:
    """Runs code as Jupyter does: it may `await`, and an import from `__future__` holds for later cells."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT

    async def execute(self, source: str, label: str) -> None:
        code = compile(source, f"<{label}>", "exec", self.flags, dont_inherit=True)
        self.flags |= code.co_flags & __future__.annotations.compiler_flag
        outcome = eval(code, self.names)
        if code.co_flags & inspect.CO_COROUTINE:
            await outcome


class Runtime:
    def __init__(self, shell: Any, position: str) -> None:
        self.student = Namespace(shell.user_ns)
        self.master = Namespace({"__name__": "__main__", "get_ipython": lambda: shell})
        self.solutions: dict[str, Any] = {}
        self.given: dict[str, Any] = {}
        # For each name that is lent, what the student had there, and what was put in its place.
        self.replaced: dict[str, Any] = {}
        self.loans: dict[str, Any] = {}
        self.output = Output()
        self.failures: list[tuple[int, str, str]] = []
        self.position = Path(position)
        self.publish = shell.display_pub.publish
        shell.display_pub.publish = lambda *_, **__: self.output.write("[a displayed object]\n", _COST_OF_A_DISPLAY)
        shell.display_pub.clear_output = lambda *_, **__: None
        # A shell command could change the grader's environment, and no answer needs one.
        shell.system = lambda *_: None
        shell.getoutput = lambda *_, **__: []
        shell.find_cell_magic("script")  # Some versions of IPython load these magics only when asked for one.
        scripts = ["script", *shell.magics_manager.registry["ScriptMagics"].script_magics]
        for magic in (*_IDLE_MAGICS, *scripts):
            shell.register_magic_function(lambda line, cell=None: None, "line_cell", magic)
        self.student.names.update(exit=sys.exit, quit=sys.exit)
        sys.breakpointhook = lambda *_, **__: None
        warnings.filterwarnings("ignore", ".*non-interactive, and thus cannot be shown")
        # If a container runs out of memory before our limit acts, Linux is to end this kernel and not the grader.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")

    async def call(self, request: str) -> None:
        method, arguments = json.loads(request)
        self.output, self.failures = Output(), []
        report: dict[str, Any] = {"problem": "", "message": ""}
        with contextlib.redirect_stdout(self.output), contextlib.redirect_stderr(self.output):
            try:
                report["value"] = await getattr(self, method)(**arguments)
            except BaseException as error:
                report = {"problem": _kind(error), "message": _describe(error)}
            # Jupyter closes a cell's figures once it has shown them.
            with contextlib.suppress(Exception):
                sys.modules["matplotlib.pyplot"].close("all")
        kept, more = self.output.kept, self.output.written - len(self.output.kept)
        report.update(output=kept + f"\n[{more:,} more characters]" * (more > 0), failures=self.failures)
        self.publish({REPORT: {"json": json.dumps(report)}})

    async def prepare(self, cells: list[str], given: list[str], answers: list[str]) -> None:
        for position, source in enumerate(cells, 1):
            await self.master.execute(source, _remembered(source, f"master cell {position}"))
        names = self.master.names
        self.solutions = {name: names[name] for name in answers if name in names}
        self.given = {name: names[name] for name in given if name in names}
        self.student.names.update(self.given)

    async def run(self, source: str, label: str, statements: list[list[Any]], lent: Lent, keep: bool) -> None:
        """Run the statements of a student's cell, each with its number and its line, and go on after any that fails."""
        _remembered(source, label)
        for number, line, text in statements:
            # In a file, which the grader can read even if the statement ends this process.
            self.position.write_text(str(number))
            self._lend(lent)
            try:
                with self._keeping_answers() if keep else contextlib.nullcontext():
                    await self.student.execute("\n" * (line - 1) + text, label)
            except BaseException as error:
                self.failures.append((number, _kind(error), _describe(error)))
                self.output.spent = 0

    async def test(self, source: str, names: list[str], lent: Lent) -> None:
        self._lend(lent)
        if missing := [name for name in names if name not in self.student.names]:
            raise NameError(f"the notebook does not define `{missing[0]}`")
        with self._borrowing({name: self.student.names[name] for name in names}):
            await self.master.execute(source, _remembered(source, "test"))

    async def observe(self, source: str, names: list[str], lent: Lent) -> dict[str, Habits]:
        """Repeat a failed test, to learn the forms in which its answers take and return their values."""
        self._lend(lent)
        habits: dict[str, Habits] = {name: {} for name in names if name in self.student.names}
        answers = {name: observed(self.student.names[name], self.solutions.get(name), habits[name]) for name in habits}
        with contextlib.suppress(Exception), self._borrowing(answers):
            await self.master.execute(source, "test")
        return habits

    def _lend(self, lent: Lent) -> None:
        names, masters = self.student.names, self.given | self.solutions
        for name in self.loans.keys() - lent.keys():
            if names.get(name) is self.loans.pop(name) and name in self.replaced:
                names[name] = self.replaced[name]
        for name in lent.keys() & masters.keys():
            if name in names and names[name] is not self.loans.get(name):
                self.replaced[name] = names[name]
            habits = lent[name]
            loan = stand_in(self.replaced.get(name), masters[name], habits) if habits else masters[name]
            names[name] = self.loans[name] = loan

    @contextlib.contextmanager
    def _keeping_answers(self) -> Iterator[None]:
        """A slip such as `spread = spread(x)` in a scratch line does not take the answer away."""
        names = self.student.names
        functions = {name: names[name] for name in self.solutions if callable(names.get(name))}
        try:
            yield
        finally:
            names.update({name: old for name, old in functions.items() if not callable(names.get(name))})

    @contextlib.contextmanager
    def _borrowing(self, answers: dict[str, Any]) -> Iterator[None]:
        self.master.names.update(answers)
        os.environ["NBGRADER_EXECUTION"] = "autograde"
        try:
            yield
        finally:
            os.environ.pop("NBGRADER_EXECUTION", None)
            self.master.names.update({name: self.solutions[name] for name in answers if name in self.solutions})


def _remembered(source: str, label: str) -> str:
    """Lets tracebacks and `inspect.getsource` find the cell's text."""
    linecache.cache[f"<{label}>"] = (len(source), None, [f"{row}\n" for row in source.split("\n")], f"<{label}>")
    return label


def _kind(error: BaseException) -> str:
    if type(error).__name__ == "StdinNotImplementedError" or isinstance(error, EOFError):
        return "input"
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in _text(error):
        return "memory"
    if isinstance(error, NotImplementedError) and not error.args:
        return "unanswered"
    kinds = {TooMuchOutput: "output", SyntaxError: "syntax", NameError: "name", AssertionError: "wrong"}
    return next((kind for cause, kind in kinds.items() if isinstance(error, cause)), "error")


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_KEPT_CHARACTERS]
    except Exception:
        return ""


def _describe(error: BaseException) -> str:
    if isinstance(error, AssertionError):
        return _text(error) or "A test failed."
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith("<cell")]
    where = f"\nin {own[-1].filename[1:-1]}, at: {(own[-1].line or '')[:200]}" if own else ""
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    return f"{type(error).__name__}: {_text(error)}{where}{notes}"
