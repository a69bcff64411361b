"""What a course site's table of grades holds, whichever site it came from."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from dataclasses import dataclass

from companion.course.sites.names import Sender


class Unmatched(Exception):
    """Says why a file is not known to be the work of anyone in the table."""


@dataclass(frozen=True)
class Person:
    platform: str
    id: str
    name: str
    grade: str
    cells: tuple[str, ...]
    # Why this person must not be given a grade, if so.
    barred: str = ""
    is_real: bool = True

    def __str__(self) -> str:
        """Two people may have one name, and the ID is as `whose` takes it."""
        return f"{self.name} ({self.platform}:{self.id})"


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

    def with_id(self, id: str) -> Person:
        for person in self.people:
            if person.id == id:
                return person
        raise Unmatched(f"nobody in the table has the ID {id}")

    def absent(self, claimed: Container[Person]) -> list[Person]:
        """Those who are known to have sent nothing."""
        return [person for person in self.people if person.is_real and person not in claimed]

    def skips(self, grade: Grade) -> str:
        """Why the site's importer may pass over this grade, if it may."""
        return ""

    @abstractmethod
    def authors(self, sender: Sender) -> list[Person]:
        """Those whose work it is. Raises Unmatched if that is in doubt."""

    @abstractmethod
    def csv(self, grades: list[Grade]) -> bytes:
        """Only these people and this assignment, so that an old download cannot undo a newer grade."""

    @abstractmethod
    def notes(self, grades: list[Grade]) -> list[str]: ...

    @abstractmethod
    def page_name(self, person: Person, sender: Sender) -> str:
        """The name under which the site takes back a page of feedback, or nothing if it takes none."""


def squeezed(heading: str) -> str:
    """For comparing headings whatever their case and spaces."""
    return "".join(unicodedata.normalize("NFC", heading).casefold().split())


def letters(name: str) -> str:
    """For comparing a name with what a site left of it in a file's name. Hindi's and Thai's vowels are marks."""
    folded = unicodedata.normalize("NFC", name.casefold())
    return "".join(each for each in folded if unicodedata.category(each)[0] in "LMN")


def listed(people: Iterable[object]) -> str:
    """Names may hold commas."""
    return "; ".join(map(str, people))
