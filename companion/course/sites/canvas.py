"""Canvas's gradebook, as its lib/gradebook_exporter.rb writes it and its lib/gradebook_importer.rb reads it."""

import re

from companion.course._sheets import as_csv, as_number, as_text, number
from companion.course.sites.names import Sender
from companion.course.sites.roster import Grade, Person, Roster, listed, plain

DOWNLOAD = "In Canvas, export the gradebook from Grades."
_ASSIGNMENT = re.compile(r"(?P<title>.*) \((?P<id>\d+)\)", re.DOTALL)
# Sums, which the importer passes over. They may end in a grading period, such as "(2026)".
_SUM = re.compile(r"(Current|Final|Override) (Score|Points|Grade)")
_BARRED = {"EX": "excused in Canvas", "N/A": "not assigned this work in Canvas, or still anonymous there"}


def is_heading(row: list[str]) -> bool:
    """Canvas writes these in English whatever its language."""
    words = set(map(plain, row))
    return "id" in words and ("student" in words or {"lastname", "firstname"} <= words)


class Gradebook(Roster):
    platform = "canvas"

    def __init__(self, table: list[list[str]], title: str, column: str | None) -> None:
        headings, *rows = [[cell.strip() for cell in row] for row in table]
        at = {plain(heading): index for index, heading in reversed(list(enumerate(headings)))}
        names = [at["student"]] if "student" in at else [at["lastname"], at["firstname"]]
        grade = _choose(headings, title, column)
        self._heading, self._was_named, self._section = headings[grade], column is not None, at.get("section")

        # This row, and the one that says "Manual Posting" or "Muted", have no ID.
        possible = next((row for row in rows if not row[at["id"]] and "points possible" in map(plain, row)), None)
        if possible is None or (maximum := as_number(possible[grade] or "0")) is None:
            raise ValueError(f'The table gives no number of Points Possible for "{self._heading}". {DOWNLOAD}')
        self.maximum = maximum

        self.people = []
        for row in rows:
            if row[at["id"]] and not is_heading(row):
                name = ", ".join(row[index] for index in names)
                barred, is_real = _BARRED.get(row[grade].upper(), ""), plain(name) != "student test"
                # A program that takes the IDs for numbers may write 101.0.
                id = re.sub(r"[.,]00?$", "", row[at["id"]])
                self.people.append(Person(id, name, row[grade], tuple(row), barred, is_real))

    def csv(self, grades: list[Grade]) -> bytes:
        # The importer needs the first three, and knows the assignment by the number that ends its heading.
        rows = [["Student", "ID", "Section", self._heading], ["    Points Possible", "", "", number(self.maximum)]]
        for grade in grades:
            section = "" if self._section is None else grade.person.cells[self._section]
            rows.append([as_text(grade.person.name), grade.person.id, as_text(section), grade.points])
        return as_csv(rows).encode()

    def notes(self, grades: list[Grade]) -> list[str]:
        notes = [] if self._was_named else [f'The grades are for "{self._heading}". If that is wrong, give --column.']
        if spoilt := [person.name for person in self.people if not person.id.isdecimal()]:
            notes.append(
                f"These IDs are not whole numbers, as when a spreadsheet has shortened them: {listed(spoilt)}."
            )
        if grades:
            # infer_comment_context_from_filename, in app/models/abstract_assignment.rb, sets the display name.
            notes.append(
                "Canvas gives each page the name of the file that the student sent, "
                "so tell students to change its ending to .html."
            )
        return notes

    def page_name(self, person: Person, sender: Sender) -> str:
        # The first two numbers between underscores must be the user, and one of the files that the user handed in.
        name = "".join(filter(str.isalpha, sender.name)) or "student"
        return f"{name}_{person.id}_{sender.order}_feedback.html" if sender.order else ""


def _choose(headings: list[str], title: str, column: str | None) -> int:
    """A near miss such as "Assignment 1" may be another assignment, so it is never taken."""
    found = {index: _ASSIGNMENT.fullmatch(heading) for index, heading in enumerate(headings)}
    assignments = {index: match for index, match in found.items() if match and not _SUM.search(match[0])}
    if not assignments:
        raise ValueError(f"The table has no assignment's column. Publish the assignment. {DOWNLOAD}")
    if column is None:
        subject = plain(title.partition(": ")[2] or title)
        fitting = [index for index, match in assignments.items() if f" {subject} " in f" {plain(match['title'])} "]
        # One word, such as "Kernels", is in the titles of other work too.
        fitting *= len(subject.split()) > 2
        fitting = [index for index, match in assignments.items() if plain(match["title"]) == plain(title)] or fitting
    else:
        fitting = [index for index, match in assignments.items() if plain(column) in map(plain, match.group(0, 1, 2))]
    if len(fitting) == 1:
        return fitting[0]
    choices = ", ".join(f'"{headings[index]}"' for index in fitting or assignments)
    raise ValueError(
        f'{"Several columns are" if fitting else "No column is"} called "{column or title}". '
        f"Give --column with one of {choices}."
        + ("" if fitting else " If the assignment is not among them, publish it and export the gradebook again.")
    )
