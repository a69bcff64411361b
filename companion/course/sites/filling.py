"""Filling in the table that a course site gave the instructor, and packing the feedback that it takes back."""

import io
import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from companion.course._sheets import as_number, number
from companion.course.sites import canvas, moodle
from companion.course.sites.names import Sender
from companion.course.sites.roster import Grade, Person, Roster, listed


@dataclass(frozen=True)
class Entry:
    """A student's attempt that counts."""

    student: str
    path: str
    sender: Sender
    # None while marking is unfinished.
    total: float | None
    comment: str
    page: bytes


@dataclass(frozen=True)
class Filled:
    platform: str
    csv: bytes
    feedback: bytes
    filled: int
    # Our students who are not in the table, and its people who sent nothing.
    unmatched: list[str]
    absent: list[str]
    notes: list[str]


def fill(
    table: list[list[str]], entries: Sequence[Entry], max_total: float, title: str, column: str | None = None
) -> Filled:
    """Whoever gets no grade is left out of the CSV, so that the site keeps what it has for them."""
    roster = _recognise(table, title, column)
    claims, unmatched = _match(roster, entries)
    scale, notes = _scale(roster, max_total)

    grades, pages = [], {}
    # The names of those to whom each remark applies.
    remarks: dict[str, list[str]] = defaultdict(list)
    for person in filter(claims.__contains__, roster.people):
        entry, *rivals = claims[person]
        if rivals:
            students = " and ".join(each.student for each in claims[person])
            remarks["No grade, since several submissions have one ID"].append(f"{person.name} ({students})")
        elif person.barred:
            remarks[f"No grade, since they are {person.barred}"].append(person.name)
        elif entry.total is not None:
            # Canvas exports and compares two decimals.
            points = round(entry.total * scale, 2) + 0.0
            grades.append(Grade(person, number(points), entry.comment.strip()))
            if person.grade and as_number(person.grade) != points:
                remarks["These grades change"].append(f"{person.name} from {person.grade} to {number(points)}")
            if name := roster.page_name(person, entry.sender):
                pages[name] = entry.page
            else:
                remarks["The site takes no page for a link or typed text, so send it yourself"].append(person.name)

    notes += [f"{remark}: {listed(names)}." for remark, names in remarks.items()] + roster.notes(grades)
    absent = [person.name for person in roster.people if person.is_real and person not in claims]
    return Filled(roster.platform, roster.csv(grades), _zipped(pages), len(grades), unmatched, absent, notes)


def _recognise(table: list[list[str]], title: str, column: str | None) -> Roster:
    roster: Roster
    if (start := next((index for index, row in enumerate(table) if canvas.is_heading(row)), None)) is not None:
        roster = canvas.Gradebook(table[start:], title, column)
    elif start := moodle.first_participant(table):
        roster = moodle.Worksheet(table[start - 1 :], column)
    else:
        raise ValueError(
            "The table is neither Canvas's gradebook nor a Moodle assignment's grading worksheet with students in it. "
            f"{canvas.DOWNLOAD} {moodle.DOWNLOAD}"
        )
    counts = Counter(person.id for person in roster.people if person.id.isdecimal())
    if repeated := [id for id, count in counts.items() if count > 1]:
        raise ValueError(f"The table has the ID {repeated[0]} in several rows. Download it again, and do not edit it.")
    return roster


def _match(roster: Roster, entries: Sequence[Entry]) -> tuple[dict[Person, list[Entry]], list[str]]:
    claims, unmatched = defaultdict(list), []
    ours = [entry for entry in entries if entry.sender.platform == roster.platform]
    for entry in entries:
        people = roster.senders(entry.sender) if entry.sender.platform == roster.platform else []
        unmatched += [entry.student] * (not people)
        for person in people:
            claims[person].append(entry)
    if claims:
        return claims, unmatched
    site = roster.platform.title()
    if not ours:
        cause = f"no file has the name that {site} gives it. Download the submissions from {site}, and grade that zip"
    elif all(entry.sender.id.startswith("anon_") for entry in ours):
        cause = "the files are anonymous, and Canvas imports no grades for anonymous work. Enter them in SpeedGrader"
    else:
        cause = "none has an ID that is in it. Download the table of the same course and assignment as the submissions"
    raise ValueError(f"No student can be matched with {site}'s table: {cause}.")


def _scale(roster: Roster, max_total: float) -> tuple[float, list[str]]:
    site, ours, theirs = roster.platform.title(), number(max_total), number(roster.maximum)
    if ours == theirs:
        return 1.0, []
    differ = f"The assignment is out of {theirs} in {site}, and {ours} here"
    if roster.maximum <= 0 or max_total <= 0:
        return 1.0, [f"{differ}. The grades are not scaled: set its points to {ours} there, and download it again."]
    return roster.maximum / max_total, [f"{differ}, so each grade is scaled by {theirs}/{ours}. The pages are not."]


def _zipped(pages: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, page in pages.items():
            # With no time in it, the same pages make the same zip.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, page, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
