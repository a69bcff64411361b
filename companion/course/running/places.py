"""Where in a student's notebook a test is taken. A place is the number of steps above it."""

from companion.course.source.assignment import Cell, Question
from companion.course.submissions.answers import Step


def of_test(steps: list[Step], question: Question, test: Cell) -> list[int]:
    """Where its copies stand below the answer, from the top, or else wherever it could have stood."""
    own = [index for index, step in enumerate(steps) if question.name in step.answers]
    if copies := [index for index in range(own[0], len(steps)) if steps[index].copy_of == test.id]:
        # Something may have been typed into the copy.
        return [index + offset for index in copies for offset in range(1 + (steps[index].runs != "nothing"))]
    others = (index for index in range(own[0], len(steps)) if steps[index].answers and index not in own)
    end = next(others, len(steps))
    return list(range(max(index for index in own if index < end) + 1, end + 1))


def next_answer(steps: list[Step], step: int) -> int:
    """Helpers are often written below their first use, but above this."""
    return next((index for index in range(step + 1, len(steps)) if steps[index].answers), len(steps))
