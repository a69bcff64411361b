"""Canvas's gradebook, as its lib/gradebook_exporter.rb writes it and its lib/gradebook_importer.rb reads it."""

import re
from collections.abc import Container, Sequence
from itertools import product

from companion.course._sheets import as_csv, as_number, as_text, number
from companion.course.sites.names import Sender
from companion.course.sites.roster import Grade, Person, Roster, Unmatched, letters, listed, squeezed

DOWNLOAD = "In Canvas, export the gradebook from Grades."
_ASSIGNMENT = re.compile(r"(?P<title>.*?)\s*\(\s*(?P<id>\d+)\s*\)", re.DOTALL)
# Sums, which the importer passes over. They may end in a grading period, such as "(2026)".
_SUM = re.compile(r"(current|final|override)(score|points|grade)")
_BARRED = {"EX": "excused in Canvas", "N/A": "not assigned this work in Canvas, or still anonymous there"}


def is_heading(row: list[str]) -> bool:
    """Canvas writes these in English whatever its language."""
    words = set(map(squeezed, row))
    return "id" in words and ("student" in words or {"lastname", "firstname"} <= words)


class Gradebook(Roster):
    platform = "canvas"

    def __init__(self, table: list[list[str]], title: str, column: str | None, senders: Sequence[Sender]) -> None:
        headings, *rows = [[cell.strip() for cell in row] for row in table]
        at = {squeezed(heading): index for index, heading in reversed(list(enumerate(headings)))}
        names = [at["student"]] if "student" in at else [at["lastname"], at["firstname"]]
        grade, self._heading = _choose(headings, title, column)
        self._section = at.get("section")

        # This row, and the one that says "Manual Posting" or "Muted", have no ID.
        possible = next((row for row in rows if not row[at["id"]] and "pointspossible" in map(squeezed, row)), None)
        if possible is None or (maximum := as_number(possible[grade] or "0")) is None:
            raise ValueError(f'The table gives no number of Points Possible for "{self._heading}". {DOWNLOAD}')
        self.maximum = maximum

        self.people = []
        for row in rows:
            if row[at["id"]] and not is_heading(row):
                name = ", ".join(row[index] for index in names)
                barred, is_real = _BARRED.get(row[grade].upper(), ""), letters(name) != "studenttest"
                # A program that takes the IDs for numbers may write 101.0.
                id = re.sub(r"[.,]00?$", "", row[at["id"]])
                self.people.append(Person(self.platform, id, name, row[grade], tuple(row), barred, is_real))
        self._groups = self._groups_among(senders)

    def _groups_among(self, senders: Sequence[Sender]) -> dict[Sender, Person]:
        """A group's file has the group's name and one member's ID, and the gradebook does not name groups.

        So a name that is not the user's is a group's only in a download in which no name is any user's.
        """
        people = {person.id: person for person in self.people}
        sure = [each for each in senders if each.platform == self.platform and each.name and not each.is_doubtful]
        users = {sender: people[sender.id] for sender in sure if sender.id in people}
        is_by_group = len(set(users.values())) > 1 and not any(_is_named(*pair) for pair in product(sure, self.people))
        return users if is_by_group else {}

    def authors(self, sender: Sender) -> list[Person]:
        if sender.id.startswith("anon_"):
            raise Unmatched("it is anonymous")
        person = self.with_id(sender.id)
        if sender.name and not _is_named(sender, person) and sender not in self._groups:
            raise Unmatched(f'its name says "{sender.name}", but its number is that of {person}')
        return [person]

    def absent(self, claimed: Container[Person]) -> list[Person]:
        return [] if self._groups else super().absent(claimed)

    def csv(self, grades: list[Grade]) -> bytes:
        # The importer needs the first three, and knows the assignment by the number that ends its heading.
        rows = [["Student", "ID", "Section", self._heading], ["    Points Possible", "", "", number(self.maximum)]]
        for grade in grades:
            section = "" if self._section is None else grade.person.cells[self._section]
            rows.append([as_text(grade.person.name), grade.person.id, as_text(section), grade.points])
        # The importer asks only that the first heading contains "Student", so Excel can have its BOM.
        return as_csv(rows).encode("utf-8-sig")

    def notes(self, grades: list[Grade]) -> list[str]:
        notes = []
        if groups := dict.fromkeys(f"{sender.name} to {person}" for sender, person in self._groups.items()):
            # grade_student, in app/models/abstract_assignment.rb.
            notes.append(
                f"Each group's grade goes to one member, and Canvas gives it to the others: {listed(groups)}. "
                "The table does not say who is in a group, so those who sent nothing are not listed."
            )
        if spoilt := [person for person in self.people if not person.id.isdecimal()]:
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
        if (sender.platform, sender.id) != (self.platform, person.id) or not sender.order:
            return ""
        name = letters(sender.name).lstrip("0123456789") or "student"
        return f"{name}_{person.id}_{sender.order}_feedback.html"


def _is_named(sender: Sender, person: Person) -> bool:
    """The gradebook and the files both have the user's sortable name, unless someone has turned it round."""
    return letters(sender.name) in map(letters, (person.name, "".join(person.name.rsplit(maxsplit=1)[::-1])))


def _choose(headings: list[str], title: str, column: str | None) -> tuple[int, str]:
    """The column's place and its heading. A near miss may be another assignment, so it is never taken."""
    found = {index: _ASSIGNMENT.fullmatch(heading) for index, heading in enumerate(headings)}
    assignments = {index: match for index, match in found.items() if match and not _SUM.search(squeezed(match[0]))}
    if not assignments:
        raise ValueError(f"The table has no assignment's column. Publish the assignment. {DOWNLOAD}")
    wanted = squeezed(column or title)
    fitting = [index for index, match in assignments.items() if wanted in map(squeezed, match.group(0, 1, 2))]
    if len(fitting) == 1:
        return fitting[0], assignments[fitting[0]].expand(r"\g<title> (\g<id>)")
    choices = ", ".join(f'"{headings[index]}"' for index in fitting or assignments)
    raise ValueError(
        f'{"Several columns are" if fitting else "No column is"} called "{column or title}". '
        f"Give --column with one of {choices}."
        + ("" if fitting else " If the assignment is not among them, publish it and export the gradebook again.")
    )
