"""Moodle's grading worksheet, as its mod/assign/gradingtable.php writes it and mod/assign/feedback/offline reads it."""

import html
import re
from collections.abc import Callable
from typing import NamedTuple

from companion.course._sheets import as_csv, as_number, as_text
from companion.course.sites.names import Sender
from companion.course.sites.roster import Grade, Person, Roster, listed, plain

DOWNLOAD = (
    "In Moodle, tick Offline grading worksheet among the assignment's feedback types, "
    "and choose Download grading worksheet on its page of submissions."
)
# "Participant 12", or in German "Teilnehmer/in12". The number is this assignment's own, and is in the files' names.
_IDENTIFIER = re.compile(r"[^\W\d]\D*(\d+)")
_TIME = re.compile(r"'?-|.*\d{4}.*\d\D{1,3}\d\d.*")
_NEEDS_POINTS = "Set its grade type to Point in Moodle, and download the worksheet again."


class _Columns(NamedTuple):
    identifier: int
    name: int
    grade: int
    maximum: int
    modified: int
    comments: int | None


def first_participant(table: list[list[str]]) -> int | None:
    """Below the headings, and with a time or a dash under "Last modified", as no other table has."""
    for index, row in enumerate(table[1:], 1):
        if "identifier" in map(plain, table[index - 1]) or (
            _IDENTIFIER.fullmatch(row[0].strip()) and any(_TIME.fullmatch(cell.strip()) for cell in row[4:])
        ):
            return index
    return None


class Worksheet(Roster):
    platform = "moodle"

    def __init__(self, table: list[list[str]], column: str | None) -> None:
        self._headings, *rows = [[cell.strip() for cell in row] for row in table]
        words = list(map(plain, self._headings))
        self._is_english = "identifier" in words and ("grade" in words or "maximum grade" in words)
        identifier = words.index("identifier") if self._is_english else 0
        identified = [(found[1], row) for row in rows if (found := _IDENTIFIER.fullmatch(row[identifier]))]
        if not identified:
            raise ValueError(f"The table has no participants' identifiers. {DOWNLOAD}")
        rows = [row for _, row in identified]
        self._at = at = _by_heading(words) if self._is_english else _by_contents(rows)
        if not all(words[index] for index in (at.identifier, at.grade, at.modified)):
            raise ValueError(f"The row above the first participant does not hold Moodle's headings. {DOWNLOAD}")
        self._unused_column = column if column and plain(column) != words[at.grade] else None

        maxima = {as_number(row[at.maximum]) for row in rows}
        if len(maxima) > 1 or not (maximum := maxima.pop()):
            raise ValueError(f"The worksheet does not give the assignment one maximum grade. {_NEEDS_POINTS}")
        self.maximum = maximum

        self.people = []
        for id, row in identified:
            is_locked = dict(zip(words, map(plain, row), strict=True)).get("grade can be changed") == "no"
            barred = "locked or overridden in Moodle's gradebook" * is_locked
            self.people.append(Person(id, row[at.name], row[at.grade], tuple(row), barred))

    def senders(self, sender: Sender) -> list[Person]:
        # classes/downloader.php names a group's files by the group, whose number may also be some participant's.
        # The group's column is before the grade's, with at most the marker's between them.
        name, groups = plain(sender.name), slice(max(2, self._at.grade - 2), self._at.grade)
        alone = super().senders(sender)
        if not name or any(plain(person.name) == name for person in alone):
            return alone
        return [person for person in self.people if name in map(plain, person.cells[groups])] or alone

    def csv(self, grades: list[Grade]) -> bytes:
        at = self._at
        # The importer finds its columns by their headings. It needs the identifier, the grade and the time.
        comments = at.comments if any(grade.comment for grade in grades) else None
        kept = sorted({at.identifier, at.name, at.grade, at.maximum, at.modified, comments or at.grade})
        rows = [self._headings]
        for grade in grades:
            row = list(grade.person.cells)
            row[at.name], row[at.grade] = as_text(row[at.name]), grade.points
            if comments and grade.comment:
                row[comments] = f"<p>{'<br>'.join(map(html.escape, grade.comment.splitlines()))}</p>"
            rows.append(row)
        return as_csv([row[index] for index in kept] for row in rows).encode("utf-8-sig")

    def notes(self, grades: list[Grade]) -> list[str]:
        # It compares each grade's time with the worksheet's, and a file of feedback changes that time.
        notes = [
            "Upload the worksheet before the zip: Moodle skips a student whose grade or feedback has changed since "
            "the worksheet was downloaded."
        ]
        if not self._is_english:
            # The importer reads times with PHP's strtotime, which knows only English.
            notes.append(
                f'The grades are in "{self._headings[self._at.grade]}". Upload it with Moodle in the same language. '
                "If students are skipped, tick the box that allows updating records modified more recently."
            )
        if self._unused_column:
            notes.append(f'--column "{self._unused_column}" was not needed: a worksheet is for one assignment.')
        if over := [grade.person.name for grade in grades if not 0 <= float(grade.points) <= self.maximum]:
            notes.append(f"Moodle will skip these grades, which are below 0 or above its maximum: {listed(over)}.")
        commented = [grade for grade in grades if grade.comment]
        if (comments := self._at.comments) is None:
            return notes + ["The worksheet has no column for comments, so they are only on the pages."] * bool(
                commented
            )
        if replaced := [each.person.name for each in commented if _differs(each.person.cells[comments], each.comment)]:
            notes.append(f"This replaces the comments that Moodle has for {listed(replaced)}.")
        return notes

    def page_name(self, person: Person, sender: Sender) -> str:
        # feedback/file/importziplib.php splits it at underscores, into name, participant, plugin and file.
        return f"{plain(person.name).title() or 'Student'}_{person.id}_assignsubmission_file_feedback.html"


def _by_heading(words: list[str]) -> _Columns:
    if "scale" in words:
        raise ValueError(f"The assignment is graded on a scale, which has no points. {_NEEDS_POINTS}")
    needed = ["Identifier", "Grade", "Maximum grade", "Last modified (grade)"]
    if missing := [heading for heading in needed if plain(heading) not in words]:
        raise ValueError(f'The worksheet has no column "{missing[0]}". {DOWNLOAD}')
    identifier, grade, maximum, modified = (words.index(plain(heading)) for heading in needed)
    # Blind marking leaves out the names.
    name = words.index("full name") if "full name" in words else identifier
    comments = words.index("feedback comments") if "feedback comments" in words else None
    return _Columns(identifier, name, grade, maximum, modified, comments)


def _by_contents(rows: list[list[str]]) -> _Columns:
    """In every language the maximum follows the grade, and the comments follow the last of the times."""
    columns = [set(cells) for cells in zip(*rows, strict=True)]

    def holding(fits: Callable[[str], object]) -> list[int]:
        return [index for index, cells in enumerate(columns) if all(map(fits, cells))]

    times = holding(_TIME.fullmatch)
    grades = holding(lambda cell: not cell or as_number(cell) is not None)
    # After the maximum come only "Grade can be changed", and perhaps the state of the marking workflow.
    maxima = [
        index
        for index in holding(as_number)
        if len(columns[index]) == 1 and index - 1 in grades and {index + 2, index + 3} & set(times)
    ]
    if not maxima:
        raise ValueError(f"No maximum grade was found in the table. If the assignment has a scale: {_NEEDS_POINTS}")
    maximum, modified = maxima[-1], times[-1]
    # Under blind marking the second column is the status.
    name = 1 if maximum > 3 and len(columns[1]) > len(rows) / 2 else 0
    return _Columns(0, name, maximum - 1, maximum, modified, modified + 1 if modified + 1 < len(columns) else None)


def _differs(old: str, comment: str) -> bool:
    text = html.unescape(re.sub(r"<[^>]*>", "", old))
    return "".join(text.split()) not in ("", "".join(comment.split()))
