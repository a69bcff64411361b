"""What a grading folder knows about a class. The table and the pages are all written from it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from companion.course._formats import FOLDER_FORMAT
from companion.course.running.kernel import Limits
from companion.course.running.scoring import Mark, Result
from companion.course.sites.names import Sender


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode("utf-8", "replace") if isinstance(data, str) else data).hexdigest()


@dataclass
class Row:
    """One submission. Rows are only ever added, so a row's place in the record identifies it."""

    student: str
    path: str
    sender: Sender
    # Which run of `grade` first saw it, counting from 1.
    run: int = 1
    # Which run brought its present file, if a later one.
    renewed: int = 0
    # The digest of the folder's copy of the file. It is empty if there is none.
    notebook: str = ""
    # That of its page in a folder of format 1, which kept no notebooks.
    old_page: str = ""
    result: Result = field(default_factory=lambda: Result([], []))
    notes: list[str] = field(default_factory=list)
    # A digest of the answer to each question, which is empty for a blank one. A file that was not graded has none.
    answers: dict[str, str] = field(default_factory=dict)
    # All that the instructor has entered, as typed, by column; and the answers that the marks were given for.
    typed: dict[str, str] = field(default_factory=dict)
    marked_on: dict[str, str] = field(default_factory=dict)
    # Entries whose markers had not seen the one in `typed`, by column. They wait for someone to choose.
    rivals: dict[str, list[str]] = field(default_factory=dict)
    # The tag of its line in the table as last written.
    tag: str = ""

    def entries(self, column: str) -> list[str]:
        if column in self.typed or column in self.rivals:
            return [self.typed.get(column, ""), *self.rivals.get(column, [])]
        return []

    def mark(self, question: str) -> Mark:
        return next((mark for mark in self.result.marks if mark.question == question), Mark(question, 0.0))

    @property
    def tested(self) -> dict[str, float]:
        return {mark.question: mark.points for mark in self.result.marks}


@dataclass
class Record:
    assignment: str
    format: int = FOLDER_FORMAT
    # The names, under .grading/sources, of each version of the source. The last is in force.
    sources: list[str] = field(default_factory=list)
    seed: int = 0
    limits: Limits = field(default_factory=Limits)
    due: str = ""
    rows: list[Row] = field(default_factory=list)
    handed_out: list[str] = field(default_factory=list)
    # Two rows, and how their answers are alike.
    alike: list[tuple[int, int, list[str]]] = field(default_factory=list)
    # Each output's digest as we last wrote or read it, and a digest of what each page was written from.
    files: dict[str, str] = field(default_factory=dict)
    drawn_from: dict[str, str] = field(default_factory=dict)
    # The cells of every version of a line of the table, by its tag, to tell an edit from a stale copy.
    lines: dict[str, dict[str, str]] = field(default_factory=dict)
    # What the instructor should know, until they have seen it.
    notices: list[str] = field(default_factory=list)

    def tell(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def record_from(stored: dict[str, Any]) -> Record:
    rows = [
        Row(**{**row, "sender": Sender(**row["sender"]), "result": result_from(row["result"])})
        for row in stored["rows"]
    ]
    return Record(
        **{**stored, "limits": Limits(**stored["limits"]), "rows": rows, "alike": [*map(tuple, stored["alike"])]}
    )


def result_from(stored: dict[str, Any]) -> Result:
    return Result([Mark(**mark) for mark in stored["marks"]], stored["notes"])
