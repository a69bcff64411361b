"""Blocks that report on a student's answer without stopping the notebook."""

import os
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

import numpy as np

from companion.course.checks.calls import naming_the_last_call

# nbgrader sets this while it grades, and so do we.
GRADING_VARIABLE = "NBGRADER_EXECUTION"
SEEDS = 2**32
_ALLOWED = ("companion.course", "companion.notebook")


@contextmanager
def checking(name: str) -> Iterator[None]:
    """Run the checks on the answer called `name`, and print the verdict.

    In a student's notebook a failure is printed and the next cell runs. Under `companion course grade` or nbgrader
    it is raised, and if `name` is a function of the notebook, the message ends with the block's last call to it. So
    check each result before the next call. The checks also fail if anything in the block calls the package's
    mathematics, since the student is to write that.

    >>> from companion.course import compare
    >>> with checking("double"):
    ...     compare("answer", 2 * 21, 42)
    ✓ double passes these checks.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be text, such as the name of the function to check, got {name!r}.")
    is_grading = bool(os.environ.get(GRADING_VARIABLE))
    try:
        with naming_the_last_call(name) if is_grading else nullcontext(), _package_calls() as calls:
            yield
        if calls:
            raise AssertionError(f"It calls {calls[0]}. Write it with NumPy, SciPy or JAX alone.")
    except Exception as error:
        if is_grading:
            raise
        print(f"✗ {name}: {_explain(error)}", file=sys.stderr)
    else:
        print(f"✓ {name} passes these checks.")


@contextmanager
def experiment() -> Iterator[None]:
    """Run an experiment built from a student's answers, or say which answer it is waiting for.

    >>> def slope():
    ...     raise NotImplementedError()
    >>> with experiment():
    ...     slope()
    The experiment has to wait: `slope` is not answered yet.
    """
    try:
        yield
    except NotImplementedError as error:
        print(f"The experiment has to wait: {_explain(error)}")


def unseen(name: str) -> np.random.Generator:
    """A generator of inputs for the hidden test called `name`.

    Its numbers depend on the name and on the environment variable `COMPANION_SEED`, which grading sets to the
    course's seed. The seed is not in the student's notebook.

    >>> bool(unseen("first").random() == unseen("first").random())
    True
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be text, such as the name of the question, got {name!r}.")
    seed = os.environ.get("COMPANION_SEED", "").strip() or "0"
    if not (seed.isdecimal() and int(seed) < SEEDS):
        raise ValueError(f"COMPANION_SEED must be a whole number from 0 to {SEEDS - 1}, got {seed!r}.")
    return np.random.default_rng([int(seed), zlib.crc32(name.encode())])


@contextmanager
def _package_calls() -> Iterator[list[str]]:
    """Collect the package's modules that get called. Tracing sees through any alias, which patching would not."""
    calls: list[str] = []

    def trace(frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__")
        if isinstance(module, str) and module.startswith("companion.") and not module.startswith(_ALLOWED):
            calls.append(".".join(module.split(".")[:2]))

    before = sys.gettrace()
    # A shape checker may have wrapped it, and the wrapper would run at every call.
    sys.settrace(getattr(trace, "__wrapped__", trace))
    try:
        yield calls
    finally:
        sys.settrace(before)


def _explain(error: Exception) -> str:
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, NotImplementedError) and not str(error):
        return f"`{frames[-1][0].f_code.co_name}` is not answered yet."
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") == "__main__"]
    place = traceback.StackSummary.extract(own[-1:])
    where = f"\n  in `{place[0].name}`, at: {place[0].line}" if place else ""
    return f"{type(error).__name__}: {error}{where}"
