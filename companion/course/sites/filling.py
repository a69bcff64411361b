"""Filling in the table that a course site gave the instructor, and packing the feedback that it takes back."""

import io
import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from companion.course._sheets import as_number, number
from companion.course.sites import canvas, moodle, moodle_columns
from companion.course.sites.names import Sender, sender_of
from companion.course.sites.roster import Grade, Person, Roster, Unmatched, listed

_RIVALS = (
    "No grade, since several rows are one person's. If they are attempts, type one's name into the other's `whose`"
)


@dataclass(frozen=True)
class Entry:
    """A student's work."""

    student: str
    path: str
    sender: Sender
    # None for work that is held back.
    total: float | None
    comment: str
    page: bytes
    # Work that does not count shows only that its author sent something.
    counts: bool = True


@dataclass(frozen=True)
class Filled:
    platform: str
    csv: bytes
    feedback: bytes
    filled: int
    # Our rows that are nobody's in the table, each with the reason, and its people who sent nothing.
    unmatched: list[str]
    absent: list[str]
    notes: list[str]


def fill(
    table: list[list[str]], entries: Sequence[Entry], max_total: float, title: str, column: str | None = None
) -> Filled:
    """Whoever gets no grade is left out of the CSV, so that the site keeps what it has for them."""
    roster = _recognise(table, title, column, [entry.sender for entry in entries])
    claims, unmatched = _match(roster, entries)
    scale, notes = _scale(roster, max_total)

    grades, pages, filled = [], {}, 0
    # Those to whom each remark applies.
    remarks: dict[str, list[object]] = defaultdict(list)
    for person in roster.people:
        if not (counted := [entry for entry in claims.get(person, []) if entry.counts]):
            continue
        entry, *rivals = counted
        if rivals:
            students = " and ".join(each.student for each in counted)
            remarks[_RIVALS].append(f"{person} has {students}")
        elif person.barred:
            remarks[f"No grade, since they are {person.barred}"].append(person)
        elif entry.total is not None:
            # Canvas exports and compares two decimals.
            points = round(entry.total * scale, 2) + 0.0
            grade = Grade(person, number(points), entry.comment.strip())
            grades.append(grade)
            if reason := roster.skips(grade):
                remarks[reason].append(person)
            else:
                filled += 1
                if person.grade and as_number(person.grade) != points:
                    remarks["These grades change"].append(f"{person} from {person.grade} to {grade.points}")
            # An ID that the instructor gave does not say which of the site's files this is.
            if name := roster.page_name(person, entry.sender) or roster.page_name(person, sender_of(entry.path)):
                pages[name] = entry.page
            else:
                remarks["The site takes no page except for a file that it holds, so send it yourself"].append(person)

    notes += [f"{remark}: {listed(people)}." for remark, people in remarks.items()] + roster.notes(grades)
    absent = [str(person) for person in roster.absent(claims)]
    return Filled(roster.platform, roster.csv(grades), _zipped(pages), filled, unmatched, absent, notes)


def _recognise(table: list[list[str]], title: str, column: str | None, senders: list[Sender]) -> Roster:
    roster: Roster
    if (start := next((index for index, row in enumerate(table) if canvas.is_heading(row)), None)) is not None:
        roster = canvas.Gradebook(table[start:], title, column, senders)
    elif start := moodle.first_participant(table):
        roster = moodle.Worksheet(table[start - 1 :], column)
    else:
        raise ValueError(
            "The table is neither Canvas's gradebook nor a Moodle assignment's grading worksheet with students in it. "
            f"{canvas.DOWNLOAD} {moodle_columns.DOWNLOAD}"
        )
    counts = Counter(person.id for person in roster.people if person.id.isdecimal())
    if repeated := [id for id, count in counts.items() if count > 1]:
        raise ValueError(f"The table has the ID {repeated[0]} in several rows. Download it again, and do not edit it.")
    return roster


def _match(roster: Roster, entries: Sequence[Entry]) -> tuple[dict[Person, list[Entry]], list[str]]:
    site = roster.platform.title()
    mend = f"To say whose a row is, type {roster.platform}:ID into its `whose` column in grades.csv"
    claims, reasons = defaultdict(list), []
    for entry in entries:
        try:
            if entry.sender.platform != roster.platform:
                raise Unmatched(f"its file has no name from {site}")
            for person in roster.authors(entry.sender):
                claims[person].append(entry)
        except Unmatched as reason:
            reasons.append((entry, f"{entry.student}: {reason}"))
    if claims:
        return claims, [f"{reason}. {mend}." for entry, reason in reasons if entry.counts]
    ours = {entry.sender: reason for entry, reason in reasons if entry.sender.platform == roster.platform}
    if not ours:
        cause = f"No file has the name that {site} gives it. Download the submissions from {site}, and grade that zip"
    elif all(sender.id.startswith("anon_") for sender in ours):
        cause = "The files are anonymous, and Canvas imports no grades for anonymous work. Enter them in SpeedGrader"
    else:
        example = next(iter(ours.values()))
        cause = f"For one, {example}. Download the table of the same course and assignment as the submissions"
    raise ValueError(f"No student can be matched with {site}'s table. {cause}. {mend}.")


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
