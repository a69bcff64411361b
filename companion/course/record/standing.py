"""Where each submission stands: the tests' points and the instructor's entries, put together."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from companion.course._sheets import as_number
from companion.course.record.rows import Record, Row
from companion.course.sites.names import person
from companion.course.source.assignment import Assignment

NOT_GRADED = "Not graded."
_YES, _NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0")


class Columns:
    """The names of the table's columns."""

    def __init__(self, assignment: Assignment) -> None:
        self.coding = {question.name: question.points for question in assignment.questions}
        self.written = {cell.id: cell.points for cell in assignment.with_role("written")}
        self.most = self.coding | self.written
        self.max_score, self.max_total = assignment.max_score, sum(self.most.values())
        self.adjustment, self.total, self.out_of = map(self._free, ("adjustment", "total", "max_total"))
        self.to_mark, self.counts, self.late = map(self._free, ("to_mark", "counts", "late"))
        self.comment, self.tag = self._free("comment"), self._free("row_id")
        self.computed = ("student", "max_score", "status", self.total, self.out_of, self.to_mark, self.late, self.tag)
        self.entered = (
            *self.most,
            *map(self.comment_on, self.most),
            "score",
            self.adjustment,
            self.counts,
            self.comment,
        )

    def comment_on(self, question: str) -> str:
        return self._free(f"{question}_comment")

    def fault(self, column: str, value: str) -> str:
        """Why a typed value cannot be used, or nothing if it can."""
        found, most = as_number(value), (self.most | {"score": self.max_score}).get(column)
        if value and most is not None and (found is None or not 0 <= found <= most):
            return f"{column} must be a number from 0 to {most:g}"
        if value and column == self.adjustment and found is None:
            return f"{column} must be a number, such as -2"
        if value and column == self.counts and value.lower() not in _YES + _NO:
            return f"{column} must be yes or no"
        return ""

    def _free(self, name: str) -> str:
        """A source may have given the name to a question."""
        return self._free(f"{name}_") if name in self.most else name


@dataclass
class Standing:
    number: int
    row: Row
    columns: Columns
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
        return {name: fault for name, value in self.row.typed.items() if (fault := self.columns.fault(name, value))}

    @property
    def to_mark(self) -> list[str]:
        return list(
            dict.fromkeys([*(name for name in self.columns.written if self.points(name) is None), *self.faults])
        )

    @property
    def notes(self) -> list[str]:
        attempts = [f"one of {self.attempts} attempts"] * (self.attempts > 1)
        changed = [f"{name} changed after it was marked" for name in self.changed]
        return [*self.row.result.notes, *self.row.notes, *attempts, *changed, *self.faults.values()]


def standings(record: Record, assignment: Assignment) -> list[Standing]:
    """In the order of the students' names."""
    columns, found = Columns(assignment), []
    for numbers in _attempts(record):
        choices = {number: record.rows[number].typed.get(columns.counts, "").lower() for number in numbers}
        allowed = [number for number in numbers if choices[number] not in _NO]
        chosen = max(allowed, key=lambda k: (choices[k] in _YES, _preference(record.rows[k])), default=None)
        for number in numbers:
            row = record.rows[number]
            found.append(Standing(number, row, columns, number == chosen, len(numbers), _is_late(row, record.due)))
    return sorted(found, key=lambda standing: standing.row.student.casefold())


def enter(record: Record, columns: Columns, number: int, column: str, value: str, answer: str | None = None) -> None:
    """Take one entry. `answer` is the digest of what the marker had before them, if that is known."""
    row = record.rows[number]
    if column == columns.counts and value.lower() in _YES:
        for other in next(numbers for numbers in _attempts(record) if number in numbers):
            if record.rows[other].typed.get(column, "").lower() in _YES:
                del record.rows[other].typed[column]
    row.marked_on.pop(column, None)
    # Typing the tests' own points takes an override back, so that a later regrade reaches the question again.
    if not value or (column in columns.coding and as_number(value) == row.tested.get(column)):
        row.typed.pop(column, None)
        return
    row.typed[column] = value
    if column in row.answers:
        row.marked_on[column] = row.answers[column] if answer is None else answer


def _attempts(record: Record) -> list[list[int]]:
    groups = defaultdict(list)
    for number, row in enumerate(record.rows):
        groups[person(row.student, row.sender, record.assignment)].append(number)
    return list(groups.values())


def _preference(row: Row) -> tuple[object, ...]:
    """The last attempt that could be graded counts, or the best where nothing says which was last."""
    return _was_graded(row), row.sender.time, row.sender.order, row.run, row.result.score


def _was_graded(row: Row) -> bool:
    return any(mark.message != NOT_GRADED for mark in row.result.marks)


def _is_late(row: Row, due: str) -> bool:
    if due and row.sender.time:
        return datetime.fromisoformat(row.sender.time) > datetime.fromisoformat(due)
    return row.sender.late
