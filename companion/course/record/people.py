"""Whose each row is: what its file's name says, unless the instructor has said otherwise."""

import re
from dataclasses import replace
from typing import NamedTuple

from companion.course.record.columns import Columns
from companion.course.record.rows import Record
from companion.course.sites.names import Sender, person

_SITE_ID = re.compile(r"(canvas|moodle) *: *([0-9]+)", re.IGNORECASE)


class Owner(NamedTuple):
    # Equal just for one student's attempts.
    key: str
    # Who they are on the course site.
    sender: Sender


def site_id(whose: str) -> Sender | None:
    found = _SITE_ID.fullmatch(whose)
    return Sender(found[1].lower(), found[2]) if found else None


def owners(record: Record, columns: Columns) -> list[Owner]:
    """One for each row."""
    rows = {row.student: row for row in record.rows}

    def owner(name: str) -> Owner:
        passed: list[str] = []
        while name in rows and name not in passed:
            passed.append(name)
            name = rows[name].typed.get(columns.whose, name)
        if name in rows:
            # Rows that name each other must all end at the same one.
            name = min(passed[passed.index(name) :])
        sender = rows[name].sender if name in rows else site_id(name) or Sender()
        if sender.platform == "canvas" and not sender.name and len(files := _from_canvas(record, sender.id)) == 1:
            # Canvas's files give the same kind of ID. Moodle's may give a group's.
            ((key, order),) = files.items()
            return Owner(key, replace(sender, order=order))
        return Owner(person(name, sender), sender)

    return [owner(row.student) for row in record.rows]


def _from_canvas(record: Record, id: str) -> dict[str, int]:
    """The number of the last file of each student whose files have this ID."""
    senders = (row.sender for row in record.rows if (row.sender.platform, row.sender.id) == ("canvas", id))
    in_order = sorted((sender for sender in senders if not sender.is_doubtful), key=lambda sender: sender.order)
    return {person("", sender): sender.order for sender in in_order}
