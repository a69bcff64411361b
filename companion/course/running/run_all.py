"""A notebook as Jupyter's Run All has it, where the given cells and the self-checks share the student's names."""

from dataclasses import replace

from companion.course.source import syntax
from companion.course.source.assignment import Assignment
from companion.course.submissions.answers import Step
from companion.course.submissions.needs import Needs


def steps(own: list[Step]) -> list[Step]:
    return [replace(step, runs="all") if step.copy_of else step for step in own]


def shared_constants(assignment: Assignment) -> set[str]:
    """The given values that tests read. Under Run All a test and an answer agree on them, whatever the student set."""
    given = (statement for cell in assignment.with_role("given") for statement in syntax.statements(cell.source))
    constants = set().union(*(statement.binds for statement in given if statement.kind == "assignment"))
    read = set().union(*(syntax.used_names(cell.source) for cell in assignment.with_role("given", "test")))
    return constants & read & assignment.given_names


def in_doubt(assignment: Assignment, own: list[Step], replaced: set[str]) -> set[str]:
    """The questions that need a name which Run All might give another value, as it does those in `replaced`."""
    tests, given = {cell.id for cell in assignment.with_role("test")}, assignment.given_names
    statements: list[syntax.Statement] = []
    differing = set(replaced)
    for step in own:
        found = syntax.statements(step.cell.source)
        statements += found
        changed = set().union(*(statement.binds for statement in found))
        altered = set().union(*(statement.alters for statement in found))
        if step.copy_of in tests:
            differing |= changed | (altered - given)
        elif step.runs != "nothing":
            assigned = {name for statement in found if statement.kind != "definition" for name in statement.binds}
            differing |= (changed & given) | (assigned & assignment.answer_names)
    needs = Needs(statements)
    return {
        question.name
        for question in assignment.questions
        if (needs.names(question.defines) - question.defines) & differing
    }
