"""The columns of the table of grades, and what may be typed into each."""

from companion.course._sheets import as_number
from companion.course.source.assignment import Assignment

YES, NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0")


class Columns:
    def __init__(self, assignment: Assignment) -> None:
        self.coding = {question.name: question.points for question in assignment.questions}
        self.written = {cell.id: cell.points for cell in assignment.with_role("written")}
        self.most = self.coding | self.written
        self.max_score, self.max_total = assignment.max_score, sum(self.most.values())
        self.adjustment, self.total, self.out_of = map(self._free, ("adjustment", "total", "max_total"))
        self.to_mark, self.counts, self.late = map(self._free, ("to_mark", "counts", "late"))
        self.comment, self.whose, self.tag = map(self._free, ("comment", "whose", "row_id"))
        self.comments = (*map(self.comment_on, self.most), self.comment)
        self.computed = ("student", "max_score", "status", self.total, self.out_of, self.to_mark, self.late, self.tag)
        self.entered = (*self.most, *self.comments, "score", self.adjustment, self.counts, self.whose)

    def comment_on(self, question: str) -> str:
        return self._free(f"{question}_comment")

    def fault(self, column: str, value: str) -> str:
        """Why a typed value cannot be used, or nothing if it can."""
        found, most = as_number(value), (self.most | {"score": self.max_score}).get(column)
        if value and most is not None and (found is None or not 0 <= found <= most):
            return f"{column} must be a number from 0 to {most:g}"
        if value and column == self.adjustment and found is None:
            return f"{column} must be a number, such as -2"
        if value and column == self.counts and value.lower() not in YES + NO:
            return f"{column} must be yes or no"
        return ""

    def _free(self, name: str) -> str:
        """A source may have given the name to a question."""
        return self._free(f"{name}_") if name in self.most else name
