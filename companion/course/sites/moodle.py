"""Moodle's grading worksheet, as its mod/assign/gradingtable.php writes it and mod/assign/feedback/offline reads it."""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from companion.course._sheets import as_csv, as_number, as_text
from companion.course.sites.moodle_columns import DOWNLOAD, NEEDS_POINTS, TIME, by_contents, by_heading
from companion.course.sites.names import Sender
from companion.course.sites.roster import Grade, Person, Roster, Unmatched, letters, listed, squeezed

# "Participant 12", or in German "Teilnehmer/in12". The number is this assignment's own, and is in the files' names.
_IDENTIFIER = re.compile(r"[^\W\d]\D*(\d+)")
# The importer knows its columns by just these spellings.
_IMPORTED = ("Identifier", "Grade", "Last modified (grade)", "Feedback comments")
# What clean_filename deletes.
_NOT_IN_FILE_NAMES = re.compile(r"""[\x00-\x1f\x7f-\x9f&<>"`|':\\/]""")
# The words under "Grade can be changed".
_YES = squeezed("yes,ja,oui,sí,sì,si,sim,kyllä,tak,ano,igen,da,да,так,ναι,evet,ya,có,はい,是,예,نعم,כן").split(",")
_NO = squeezed(
    "no,nein,non,não,nee,nej,nei,ei,nie,ne,nem,nu,нет,ні,όχι,hayır,tidak,không,いいえ,否,아니오,아니요,لا,לא"
).split(",")


def first_participant(table: list[list[str]]) -> int | None:
    """Below the headings, and with a time or a dash under "Last modified", as no other table has."""
    for index, row in enumerate(table[1:], 1):
        if "identifier" in map(squeezed, table[index - 1]) or (
            _IDENTIFIER.fullmatch(row[0].strip()) and any(TIME.fullmatch(cell.strip()) for cell in row[4:])
        ):
            return index
    return None


class Worksheet(Roster):
    platform = "moodle"

    def __init__(self, table: list[list[str]], column: str | None) -> None:
        self._headings, *rows = [[cell.strip() for cell in row] for row in table]
        words = list(map(squeezed, self._headings))
        self._is_english = "identifier" in words and ("grade" in words or "maximumgrade" in words)
        identifier = words.index("identifier") if self._is_english else 0
        identified = [(found[1], row) for row in rows if (found := _IDENTIFIER.fullmatch(row[identifier]))]
        if not identified:
            raise ValueError(f"The table has no participants' identifiers. {DOWNLOAD}")
        rows = [row for _, row in identified]
        self._at = at = by_heading(words) if self._is_english else by_contents(words, rows)
        if not all(words[index] for index in (at.identifier, at.grade, at.modified)):
            raise ValueError(f"The row above the first participant does not hold Moodle's headings. {DOWNLOAD}")
        self._unused_column = column if column and squeezed(column) != words[at.grade] else None

        maxima = {as_number(row[at.maximum]) for row in rows}
        if len(maxima) > 1 or not (maximum := maxima.pop()):
            raise ValueError(f"The worksheet does not give the assignment one maximum grade. {NEEDS_POINTS}")
        self.maximum = maximum

        self.people = []
        for id, row in identified:
            is_locked = squeezed(_cell(row, at.changeable)) in _NO
            barred = "locked or overridden in Moodle's gradebook" * is_locked
            self.people.append(Person(self.platform, id, row[at.name], row[at.grade], tuple(row), barred))

    def authors(self, sender: Sender) -> list[Person]:
        """A file's number is a participant's or a group's, and only the name beside it says which."""
        if not sender.name and not sender.is_doubtful:
            return [self.with_id(sender.id)]
        readings = self._groups_called(sender.name)
        readings += [[person] for person in self.people if person.id == sender.id and self._is_own(sender.name, person)]
        if not readings:
            raise Unmatched(f'"{sender.name}" is neither a group in the worksheet nor its participant {sender.id}')
        if any(reading != readings[0] for reading in readings):
            raise Unmatched(f'"{sender.name}" could be {" or ".join(map(listed, readings))}')
        return readings[0]

    def _groups_called(self, name: str) -> list[list[Person]]:
        """The worksheet has no group's number, and names that differ may be one in a file's name."""
        groups = defaultdict(list)
        for column in self._at.groups:
            for person in self.people:
                if (cell := person.cells[column]) and name.strip() in _in_file_names(cell):
                    # One submission has one time, which tells apart two groups of the very same name.
                    groups[column, cell, _cell(person.cells, self._at.submitted)].append(person)
        return list(groups.values())

    def _is_own(self, name: str, person: Person) -> bool:
        """Whether it is what Moodle calls this person in a file's name."""
        # Under blind marking that is "Participant", as in the identifier.
        own = [person.name, person.cells[self._at.identifier].removesuffix(person.id)]
        # Before version 4.1 each member had a copy of a group's files.
        copies = [f"{person.cells[column]}-{each}" for column in self._at.groups for each in own]
        is_by_group = self._is_english and self._at.groups
        names = copies if is_by_group else own + copies
        return letters(name) in {letters(form) for each in names for form in _in_file_names(each)}

    def skips(self, grade: Grade) -> str:
        # process_import_grades, in feedback/offline/locallib.php. It still takes the comment.
        points = float(grade.points)
        if not 0 <= points <= self.maximum:
            return "Not filled, since Moodle skips a grade below 0 or above its maximum"
        if points == 0 and as_number(grade.person.grade) != 0:
            return "Not filled, since Moodle's importer can skip a grade of 0, so enter it there yourself"
        return ""

    def csv(self, grades: list[Grade]) -> bytes:
        at = self._at
        # The importer finds its columns by their headings. It needs the identifier, the grade and the time.
        comments = at.comments if any(grade.comment for grade in grades) else None
        kept = sorted({at.identifier, at.name, at.grade, at.maximum, at.modified, comments or at.grade})
        spellings = {squeezed(heading): heading for heading in _IMPORTED if self._is_english}
        rows = [[spellings.get(squeezed(heading), heading) for heading in self._headings]]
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
        said = {_cell(grade.person.cells, self._at.changeable) for grade in grades}
        if unknown := sorted(word for word in said if word and squeezed(word) not in _YES):
            notes.append(
                f"Whether a grade can be changed is given in words that are not known here: {listed(unknown)}. "
                "Moodle skips those for whom it says no."
            )
        commented = [grade for grade in grades if grade.comment]
        if (comments := self._at.comments) is None:
            return notes + ["The worksheet has no column for comments, so they are only on the pages."] * bool(
                commented
            )
        if replaced := [each.person for each in commented if _differs(each.person.cells[comments], each.comment)]:
            notes.append(f"This replaces the comments that Moodle has for {listed(replaced)}.")
        return notes

    def page_name(self, person: Person, sender: Sender) -> str:
        name = " ".join(filter(None, map(letters, person.name.split()))).title()
        # feedback/file/importziplib.php splits it at underscores, into name, participant, plugin and file.
        return f"{name or 'Student'}_{person.id}_assignsubmission_file_feedback.html"


def _cell(row: Sequence[str], column: int | None) -> str:
    return "" if column is None else row[column]


def _in_file_names(name: str) -> set[str]:
    """What classes/downloader.php may make of a name. It escapes a group's first, so that "R&D" becomes "Ramp;D"."""
    text = unicodedata.normalize("NFC", html.unescape(name)).replace("_", " ")
    return {_NOT_IN_FILE_NAMES.sub("", form).strip() for form in (text, html.escape(text, quote=False))}


def _differs(old: str, comment: str) -> bool:
    text = html.unescape(re.sub(r"<[^>]*>", "", old))
    return "".join(text.split()) not in ("", "".join(comment.split()))
