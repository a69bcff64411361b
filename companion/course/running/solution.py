"""Running a source's own solution in a kernel."""

import re
from typing import NamedTuple

from nbformat import NotebookNode

from companion.course.checks.blocks import GRADING_VARIABLE
from companion.course.running.kernel import Kernel, Limits, Stopped, run_to_end
from companion.course.source.assignment import Assignment

# MyST's role for the value of an expression.
QUOTED = re.compile(r"\{eval\}`([^`]+)`")
_LIMITS = Limits(seconds=600.0, gigabytes=float("inf"))

Outputs = dict[str, list[NotebookNode]]


class Solution(NamedTuple):
    # By the id of each code cell.
    outputs: Outputs
    # By each expression that a model answer quotes.
    values: dict[str, float]


def quoted_expressions(assignment: Assignment) -> list[str]:
    return [expression for cell in assignment.with_role("written") for expression in QUOTED.findall(cell.source)]


def run_solution(assignment: Assignment) -> Solution:
    """Raises if any cell fails, hidden tests included, or if a quoted expression is no number."""
    return run_to_end(_run_solution(assignment))


async def _run_solution(assignment: Assignment) -> Solution:
    kernel, solution = Kernel(assignment.seed, grading=False), Solution({}, {})

    async def run(source: str, place: str) -> list[NotebookNode]:
        try:
            outputs = await kernel.execute(source, _LIMITS)
            errors = [f"{out.ename}: {out.evalue}" for out in outputs if out.output_type == "error"]
        except Stopped:
            errors = [f"it killed the kernel, or ran for over {_LIMITS.seconds:g} s."]
        if errors:
            raise ValueError(f"the solution in {assignment.path} fails at {place}, so mend that. {errors[0]}")
        return outputs

    try:
        await kernel.start()
        await run(f"__import__('os').environ[{GRADING_VARIABLE!r}] = 'validate'", "its start")
        for cell in assignment.with_role("given", "answer", "test", "experiment"):
            solution.outputs[cell.id] = await run(cell.source, cell.id)
        for expression in quoted_expressions(assignment):
            outputs = await run(f"float(({expression})).hex()", f"the number {{eval}}`{expression}`")
            (result,) = (out.data["text/plain"] for out in outputs if out.output_type == "execute_result")
            solution.values[expression] = float.fromhex(result.strip("'"))
    finally:
        await kernel.stop()
    return solution
