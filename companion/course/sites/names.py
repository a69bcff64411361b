"""What the name that a course site gives a file says about it."""

import re
from dataclasses import dataclass
from datetime import datetime

# Moodle's mod/assign/classes/downloader.php: NAME_PARTICIPANT_assignsubmission_PLUGIN is a folder, which ended in "_"
# before version 4.1, or else it starts each file's name. Underscores in NAME are made spaces.
_MOODLE = re.compile(r"(?P<name>.*?)_(?P<id>[0-9]+)_assignsubmission_[a-z]+(?:[_.].*)?")
# Brightspace: "USER-FOLDER - NAME - DATE TIME" is a folder, or is followed by " - FILE". Its source is closed, so this
# and Blackboard's rule rest on other people's programs that read their downloads.
_BRIGHTSPACE = re.compile(r"(?P<id>[0-9]+)-[0-9]+ - (?P<name>.+?) ?- (?P<time>[^-]*\b20[0-9]{2}\b.*?)(?: - .*)?")
_BRIGHTSPACE_TIME = re.compile(r"(.*20[0-9]{2}) ([0-9]{1,2})[_:.]?([0-9]{2})(?: ([AP]M))?")
# Blackboard: TITLE_USERNAME_attempt_TIME_FILE, beside a receipt TITLE_USERNAME_attempt_TIME.txt.
_BLACKBOARD = re.compile(r"(?P<id>.+?_.+?)_attempt_(?P<time>20[0-9]{2}(?:-[0-9]{2}){2,5})(?P<rest>[_.].*)?")
# Canvas's lib/content_zipper.rb: NAME[_LATE]_USER_ATTACHMENT_FILE, with link.html or text.html after USER for what is
# no file. NAME is in lower case. Under anonymous grading there is none, and USER is anon_CODE.
_CANVAS = re.compile(
    r"(?:(?P<name>[\w-]+?)_(?:(?:LATE|late)_)?(?P<id>[1-9][0-9]+)|(?:LATE_)?(?P<code>anon_[A-Za-z0-9]{5}))"
    r"_(?:(?P<attachment>[1-9][0-9]*)_.+|(?:link|text)(?:\.html)?)"
)
_NOBODYS_WORDS = re.compile(
    r"answers?|assignment|copy of|exercises?|homework|hw|lab|notebook|problem.?set|ps(?:et)?|solutions?|student"
    r"|submission|untitled|week|[\W\d_]",
    re.IGNORECASE,
)
# A browser's second download, and Jupyter's duplicate.
_COPY = re.compile(r"(?: ?\(\d+\)|-Copy\d+)+$")


@dataclass(frozen=True)
class Sender:
    """Plain values only, since a grading folder stores it as JSON."""

    # "canvas", "moodle", "blackboard" or "brightspace". It is empty for a name that is no platform's.
    platform: str = ""
    # The same for all of one student's files.
    id: str = ""
    name: str = ""
    late: bool = False
    # In ISO format, in the site's own time zone.
    time: str = ""
    # Of two attempts, the later has the larger number. It is 0 if the name does not say.
    order: int = 0


def sender_of(path: str) -> Sender:
    """The outermost name that is a platform's counts, since the student chose those inside it."""
    found = (read(part) for part in path.split("/") for read in (_moodle, _brightspace, _blackboard, _canvas))
    return next(filter(None, found), Sender())


def person(student: str, sender: Sender, assignment: str) -> str:
    """A key that is equal just for one student's attempts. In doubt they are two students, so that both get a mark."""
    if sender.platform:
        # ann_2026_10_05 and bob_2026_10_05 have the shape of Canvas's names, and one "ID".
        return f"{sender.platform}:{sender.id}:{sender.name if sender.platform == 'canvas' else ''}"
    parts = student.split("/")
    if len(parts) > 1 and is_our_name(parts[-1], assignment):
        parts.pop()
    if len(parts) > 1 and re.fullmatch(r"attempt[ _-]?\d+", parts[-1], re.IGNORECASE):
        parts.pop()
    # "homework" and "homework (1)" are what a browser makes of two students' attachments.
    if _names_someone(_COPY.sub("", parts[-1]).replace(assignment, "")):
        parts[-1] = _COPY.sub("", parts[-1])
    return ":" + "/".join(parts)


def is_our_name(stem: str, assignment: str) -> bool:
    """Whether a file still has the name that it was handed out with, or is a copy of that."""
    return _COPY.sub("", stem).removeprefix("Copy of ").casefold() == assignment.casefold()


def is_receipt(name: str) -> bool:
    found = _BLACKBOARD.fullmatch(name)
    return found is not None and found["rest"] == ".txt"


def _names_someone(text: str) -> bool:
    return bool(_NOBODYS_WORDS.sub("", text))


def _moodle(part: str) -> Sender | None:
    found = _MOODLE.fullmatch(part)
    return Sender("moodle", found["id"], found["name"]) if found else None


def _brightspace(part: str) -> Sender | None:
    if not (found := _BRIGHTSPACE.fullmatch(part)):
        return None
    time = None
    if clock := _BRIGHTSPACE_TIME.match(found["time"].replace(",", "").replace("\u202f", " ")):
        day, hour, minute, half = clock.groups("")
        text, hours = f"{day} {hour}:{minute}{half}", "%I:%M%p" if half else "%H:%M"
        time = _time(text, *(f"{date} %Y {hours}" for date in ("%b %d", "%B %d", "%d %b", "%d %B")))
    return _timed("brightspace", found["id"], found["name"], time)


def _blackboard(part: str) -> Sender | None:
    if not (found := _BLACKBOARD.fullmatch(part)):
        return None
    # A title and a username may both hold underscores, so the ID is the two together.
    return _timed("blackboard", found["id"], "", _time(found["time"], "%Y-%m-%d-%H-%M-%S", "%Y-%m-%d"))


def _canvas(part: str) -> Sender | None:
    if not (found := _CANVAS.fullmatch(part)):
        return None
    name = found["name"] or ""
    if name and (name != name.lower() or re.search(r"_\d+(_|$)", name) or not _names_someone(name)):
        return None
    late = "late_" in part[len(name) : found.start("id" if name else "code")].lower()
    # Attachments are numbered as they are uploaded.
    return Sender("canvas", found["id"] or found["code"], name, late, order=int(found["attachment"] or 0))


def _time(text: str, *layouts: str) -> datetime | None:
    for layout in layouts:
        try:
            return datetime.strptime(text, layout)
        except ValueError:
            continue
    return None


def _timed(platform: str, id: str, name: str, time: datetime | None) -> Sender:
    if time is None:
        return Sender(platform, id, name)
    return Sender(platform, id, name, time=time.isoformat(), order=int(f"{time:%Y%m%d%H%M%S}"))
