"""Where each submission stands: the tests' points and the instructor's entries, put together."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from companion.course._sheets import as_number
from companion.course.record.columns import NO, YES, Columns
from companion.course.record.people import Owner, owners
from companion.course.record.rows import Record, Row
from companion.course.source.assignment import Assignment

NOT_GRADED = "Not graded."


@dataclass
class Standing:
    number: int
    row: Row
    columns: Columns
    owner: Owner
    counts: bool
    attempts: int
    is_late: bool

    def entered(self, column: str) -> float | None:
        value = self.row.typed.get(column, "")
        return None if self.columns.fault(column, value) else as_number(value)

    def points(self, question: str) -> float | None:
        """None for a written answer that awaits its mark. A blank one needs none."""
        if (typed := self.entered(question)) is not None:
            return typed
        if question in self.columns.coding:
            return self.row.mark(question).points
        return 0.0 if self.row.answers.get(question) == "" else None

    def comment_on(self, question: str) -> str:
        return self.row.typed.get(self.columns.comment_on(question), "")

    @property
    def changed(self) -> list[str]:
        """The answers that are no longer those that were marked."""
        return [name for name, then in self.row.marked_on.items() if then != self.row.answers.get(name, "")]

    @property
    def was_graded(self) -> bool:
        return _was_graded(self.row)

    @property
    def score(self) -> float:
        typed = self.entered("score")
        return sum(self.points(name) or 0.0 for name in self.columns.coding) + 0.0 if typed is None else typed

    @property
    def written(self) -> float:
        return sum(self.points(name) or 0.0 for name in self.columns.written) + 0.0

    @property
    def total(self) -> float:
        return max(0.0, self.score + self.written + (self.entered(self.columns.adjustment) or 0.0))

    @property
    def faults(self) -> dict[str, str]:
        """What keeps an entry from being used, by column."""
        faults = {name: fault for name, value in self.row.typed.items() if (fault := self.columns.fault(name, value))}
        return faults | {name: f"{name} has different entries, so choose one" for name in self.row.rivals}

    @property
    def to_mark(self) -> list[str]:
        return list(
            dict.fromkeys([*(name for name in self.columns.written if self.points(name) is None), *self.faults])
        )

    @property
    def notes(self) -> list[str]:
        attempts = [f"one of {self.attempts} attempts"] * (self.attempts > 1)
        changed = [f"{name} changed after it was marked" for name in self.changed]
        overridden = ["score is overridden"] * (self.entered("score") is not None)
        whose = self.row.typed.get(self.columns.whose, self.row.student)
        is_stray = self.attempts == 1 and whose != self.row.student and not self.owner.sender.platform
        stray = [f"no other row is {whose!r}"] * is_stray
        return [
            *self.row.result.notes,
            *self.row.notes,
            *attempts,
            *stray,
            *overridden,
            *changed,
            *self.faults.values(),
        ]


def standings(record: Record, assignment: Assignment) -> list[Standing]:
    """In the order of the students' names."""
    columns, found = Columns(assignment), []
    everyone, attempts = owners(record, columns), defaultdict(list)
    for number, owner in enumerate(everyone):
        attempts[owner.key].append(number)
    for numbers in attempts.values():
        choices = {number: record.rows[number].typed.get(columns.counts, "").lower() for number in numbers}
        allowed = [number for number in numbers if choices[number] not in NO]
        chosen = max(allowed, key=lambda k: (choices[k] in YES, _preference(record.rows[k])), default=None)
        for number in numbers:
            row, counts = record.rows[number], number == chosen
            found.append(
                Standing(number, row, columns, everyone[number], counts, len(numbers), _is_late(row, record.due))
            )
    return sorted(found, key=lambda standing: standing.row.student.casefold())


def _preference(row: Row) -> tuple[object, ...]:
    """The last attempt that could be graded counts, or the best where nothing says which was last.

    A file that did not come through the course site is taken to have come after those that did.
    """
    when = not row.sender.platform, row.sender.time, row.sender.order, max(row.run, row.renewed)
    return _was_graded(row), when, row.result.score


def _was_graded(row: Row) -> bool:
    return any(mark.message != NOT_GRADED for mark in row.result.marks)


def _is_late(row: Row, due: str) -> bool:
    if due and row.sender.time:
        return datetime.fromisoformat(row.sender.time) > datetime.fromisoformat(due)
    return row.sender.late
