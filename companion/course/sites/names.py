"""What the name that a course site gives a file says about it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

# Moodle's mod/assign/classes/downloader.php: NAME_NUMBER_assignsubmission_PLUGIN is a folder, which ended in "_"
# before version 4.1, or else it starts each file's name. NUMBER is a participant's or a group's, and the default group
# has none.
_MOODLE = re.compile(r"(?P<name>.*?)(?:_(?P<id>[0-9]+))?_assignsubmission_[a-z]+(?:[_.].*)?")
# Brightspace: "USER-FOLDER - NAME - DATE TIME" is a folder, or is followed by " - FILE". Its source is closed, so this
# and Blackboard's rule rest on other people's programs that read their downloads.
_BRIGHTSPACE = re.compile(r"(?P<id>[0-9]+)-[0-9]+ - (?P<name>.+?) ?- (?P<time>[^-]*\b20[0-9]{2}\b.*?)(?: - .*)?")
_BRIGHTSPACE_TIME = re.compile(r"(.*20[0-9]{2}) ([0-9]{1,2})[_:.]?([0-9]{2})(?: ([AP]M))?")
# Blackboard: TITLE_USERNAME_attempt_TIME_FILE, beside a receipt TITLE_USERNAME_attempt_TIME.txt.
_BLACKBOARD = re.compile(r"(?P<id>.+?_.+?)_attempt_(?P<time>20[0-9]{2}(?:-[0-9]{2}){2,5})(?P<rest>[_.].*)?")
# Canvas's lib/content_zipper.rb: NAME[_LATE]_USER_ATTACHMENT_FILE, with link.html or text.html after USER for what is
# no file. NAME is a user's or a group's. Under anonymous grading there is none, and USER is anon_CODE.
_CANVAS = re.compile(
    r"(?:(?:LATE_)?(?P<code>anon_[A-Za-z0-9]{5})|(?P<name>.+?)_(?:(?:LATE|late)_)?(?P<id>[1-9][0-9]*))"
    r"_(?:(?P<attachment>[1-9][0-9]*)_.+|(?:link|text)(?:\.html)?)"
)
_DATE = re.compile(r"20[0-9]{2}_[0-9]{1,2}_[0-9]{1,2}(?![0-9])")
_ATTEMPT = re.compile(r"/attempt[ _-]?\d+$", re.IGNORECASE)
# A browser's second download, and Jupyter's duplicate.
COPY_ENDING = re.compile(r"(?: ?\(\d+\)|-Copy\d+)+$")


@dataclass(frozen=True)
class Sender:
    """Plain values only, since a grading folder stores it as JSON."""

    # "canvas", "moodle", "blackboard" or "brightspace". It is empty for a name that is no platform's.
    platform: str = ""
    # The same for all of one student's files, or one group's.
    id: str = ""
    # It is empty if the instructor gave the ID.
    name: str = ""
    late: bool = False
    # In ISO format, in the site's own time zone.
    time: str = ""
    # Of two attempts, the later has the larger number. It is 0 if the name does not say.
    order: int = 0
    # The file's name has the site's shape, but its ID may be just a number.
    is_doubtful: bool = False


def sender_of(path: str) -> Sender:
    """The outermost name that is a platform's counts, since the student chose those inside it."""
    found = (read(part) for part in path.split("/") for read in (_moodle, _brightspace, _blackboard, _canvas))
    return next(filter(None, found), Sender())


def doubted(senders: Iterable[Sender]) -> set[Sender]:
    """Those of one download that may only look like Canvas's, as hw_1_5001_ann and hw_1_5002_bob do.

    What Canvas makes has several names and IDs in it, and one name to each ID.
    """
    named = {sender for sender in senders if sender.platform == "canvas" and sender.name}
    names = defaultdict(set)
    for sender in named:
        names[sender.id].add(sender.name)
    sound = {sender for sender in named if len(names[sender.id]) == 1}
    return named - sound if len({sender.name for sender in sound}) > 1 else named


def person(student: str, sender: Sender) -> str:
    """A key that is equal just for one student's attempts. In doubt they are two students, so that both get a mark."""
    if not sender.platform or sender.is_doubtful:
        return ":" + _ATTEMPT.sub("", student)
    if sender.platform == "moodle" and sender.name:
        # A file's number may be a group's, whereas the instructor's is always a participant's.
        return f"moodle:{sender.id}:file"
    return f"{sender.platform}:{sender.id}:{sender.name if sender.platform == 'canvas' else ''}"


def is_our_name(stem: str, assignment: str) -> bool:
    """Whether a file still has the name that it was handed out with, or is a copy of that."""
    return COPY_ENDING.sub("", stem).removeprefix("Copy of ").casefold() == assignment.casefold()


def is_receipt(name: str) -> bool:
    found = _BLACKBOARD.fullmatch(name)
    return found is not None and found["rest"] == ".txt"


def _moodle(part: str) -> Sender | None:
    if not (found := _MOODLE.fullmatch(part)):
        return None
    # Nothing is left of a group's name such as "<>", and its number must not pass for one that the instructor gave.
    return Sender("moodle", found["id"] or "", found["name"], is_doubtful=not found["name"])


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
    if name and (not _is_as_canvas_leaves_it(name) or _DATE.match(part, found.start("id"))):
        return None
    late = "late_" in part[len(name) : found.start("id" if name else "code")].lower()
    # Attachments are numbered as they are uploaded.
    return Sender("canvas", found["id"] or found["code"], name, late, order=int(found["attachment"] or 0))


def _is_as_canvas_leaves_it(name: str) -> bool:
    """In lower case, with no number after an underscore, and all of Ruby's [[:word:]] or an older Canvas's hyphens."""
    kinds = {unicodedata.category(each) for each in name if each not in "-\u200c\u200d"}
    is_word = all(kind[0] in "LM" or kind in ("Nd", "Nl", "Pc") for kind in kinds)
    return is_word and name == name.lower() and not re.search(r"_\d+(_|$)", name)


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
