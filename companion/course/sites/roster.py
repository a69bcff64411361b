"""What a course site's table of grades holds, whichever site it came from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from companion.course.sites.names import Sender


@dataclass(frozen=True)
class Person:
    id: str
    name: str
    grade: str
    cells: tuple[str, ...]
    # Why this person must not be given a grade, if so.
    barred: str = ""
    is_real: bool = True


@dataclass(frozen=True)
class Grade:
    person: Person
    # With a decimal point, which Canvas's importer and Moodle's unformat_float read in any language.
    points: str
    comment: str


class Roster(ABC):
    platform: str
    people: list[Person]
    # It is 0 if the site has none.
    maximum: float

    def senders(self, sender: Sender) -> list[Person]:
        """Those whose work it is."""
        return [person for person in self.people if person.id == sender.id]

    @abstractmethod
    def csv(self, grades: list[Grade]) -> bytes:
        """Only these people and this assignment, so that an old download cannot undo a newer grade."""

    @abstractmethod
    def notes(self, grades: list[Grade]) -> list[str]: ...

    @abstractmethod
    def page_name(self, person: Person, sender: Sender) -> str:
        """The name under which the site takes back a page of feedback, or nothing if it takes none."""


def plain(text: str) -> str:
    """For comparing names and headings whatever their case, spaces and punctuation."""
    return " ".join("".join(each if each.isalnum() else " " for each in text.casefold()).split())


def listed(names: list[str]) -> str:
    """Names may hold commas."""
    return "; ".join(names)
