"""Who handed in what, among the files that a course site or an instructor has gathered."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from companion.course.sites.names import Sender, doubted, is_our_name, is_receipt, person, sender_of
from companion.course.submissions.downloads import File, files_in, legible, one_file

_NOTEBOOK_NAME = re.compile(r"\.(ipynb(\.txt|\.json)?|zip)$", re.IGNORECASE)
_NOTEBOOK_START = re.compile(rb'\W*\{\s*"(cells|nbformat|nbformat_minor|metadata|worksheets)"')
_ENDING = re.compile(r"(\.ipynb)?(\.(txt|json|zip))?$", re.IGNORECASE)
# What a student might send in a notebook's place. A loose table or picture is more likely the instructor's.
_WORK = re.compile(r"\.(py|pdf|html?|docx?|odt|pages|rtf|tex|txt|url|webloc)$", re.IGNORECASE)
# Our wheel, the index that Brightspace adds, and a note to whoever opens the folder.
_NOBODYS = re.compile(r"(^|[/_ ])dlt_companion-[^/]*\.whl$|(^|/)(index\.html|readme\.txt)$", re.IGNORECASE)


@dataclass(frozen=True)
class Submission:
    path: str
    student: str
    sender: Sender
    # None if the student sent no notebook. `instead` then names the files that came.
    file: File | None
    instead: tuple[str, ...] = ()

    @property
    def is_notebook(self) -> bool:
        return self.file is not None

    def read(self) -> bytes:
        """Raises a ValueError whose message is fit for the student's row."""
        if self.file is None:
            more = f" and {len(self.instead) - 3} more" * (len(self.instead) > 3)
            raise ValueError(f"no notebook: sent {', '.join(self.instead[:3]) or 'no file'}{more}")
        data = self.file.read()
        if data.startswith(b"PK\x03\x04"):
            raise ValueError("unreadable: a zip that is corrupt or nested too deeply")
        return data


@contextmanager
def collect(place: Path, assignment: str, out: Path | None = None) -> Iterator[tuple[list[Submission], list[str]]]:
    """The submissions in order of student, and the paths of the other files. Those under `out` are left alone."""
    with ExitStack() as archives:
        home = Path(os.path.abspath(place))
        if _is_one_submission(place):
            files, around = [one_file(place)], legible(home.parent.name)
            around *= sender_of(around).platform != "canvas"  # Canvas makes no folders.
        else:
            files, around = files_in(place, archives, out), legible(home.name)
            if not files and sender_of(around).platform:
                files = [File(f"{around}/")]
        is_notebook = {file: _is_notebook(file) for file in files}
        notebooks = [file for file in files if is_notebook[file]]
        origins = _origins(files, notebooks, around)

        taken: set[str] = set()
        found = [
            Submission(file.path, unused_name(name, taken), origins[file][0], file)
            for file, name in zip(notebooks, _students(notebooks, assignment), strict=True)
        ]
        others = [file for file in files if not is_notebook[file]]
        accounted = set()
        for name, own in _without_notebooks(others, notebooks, origins, assignment):
            sent = [file for file in own if _was_sent(file)]
            first, names = (sent or own)[0], tuple(PurePosixPath(file.path).name for file in sent)
            found.append(Submission(first.path, unused_name(name, taken), origins[first][0], None, names))
            accounted.update(sent)
        ignored = [file.path for file in others if file not in accounted and not file.path.endswith("/")]
        yield sorted(found, key=lambda submission: submission.student.casefold()), ignored


def _is_one_submission(place: Path) -> bool:
    if not place.is_file() or place.suffix.lower() == ".zip":
        return False
    return bool(_WORK.search(place.name) or sender_of(place.name).platform) or _is_notebook(one_file(place))


def _is_notebook(file: File) -> bool:
    """A zip that is still here could not be opened, and deserves a row that says so."""
    if _NOTEBOOK_NAME.search(file.path):
        return True
    try:
        start = file.start(400)
    except ValueError:
        return False
    found = _NOTEBOOK_START.match(start)
    # Other JSON files start with "metadata" too.
    return found is not None and (found[1] != b"metadata" or b"kernelspec" in start)


def _was_sent(file: File) -> bool:
    return not (file.path.endswith("/") or _NOBODYS.search(file.path) or is_receipt(PurePosixPath(file.path).name))


def _folders(path: str) -> list[str]:
    """Those that hold it, from SUBMISSIONS itself inwards, each as the start of a path."""
    return ["", *(path[: slash.end()] for slash in re.finditer("/", path))]


def _common_folder(paths: list[str]) -> str:
    counts = Counter(folder for path in paths for folder in _folders(path))
    return max((folder for folder, count in counts.items() if count == len(paths)), key=len, default="")


def _origins(files: list[File], notebooks: list[File], around: str) -> dict[File, tuple[Sender, str]]:
    """Each file's sender, and the name that says so. `around` is the name of what holds them all."""
    held = Counter(folder for file in notebooks for folder in _folders(file.path))

    def origin(file: File) -> tuple[Sender, str]:
        doubtful = Sender(), ""
        for folder in _folders(file.path):
            name = PurePosixPath(folder).name or around
            sender = sender_of(name)
            # Canvas names only files, and a class's folder such as phys_101_2026_spring has the same shape.
            if sender.platform == "canvas" and folder[:-1] not in file.zips:
                doubtful = (sender, name) if held[folder] <= 1 else doubtful
            elif sender.platform:
                return sender, name
        name = file.path.rpartition("/")[2]
        return (sender, PurePosixPath(name).stem) if (sender := sender_of(name)).platform else doubtful

    found = {file: origin(file) for file in files}
    doubts = doubted(sender for sender, _ in found.values())
    return {
        file: (replace(sender, is_doubtful=True) if sender in doubts else sender, name)
        for file, (sender, name) in found.items()
    }


def _students(notebooks: list[File], assignment: str) -> list[str]:
    """A student is the file's path, less the parts that say nothing: folders common to all, and our file name.

    Grading folders are matched by these names, so the rule must not change.
    """
    whole = [_ENDING.sub("", file.path, count=1).split("/") for file in notebooks]
    paths = [path[:-1] if len(path) > 1 and path[-1] == assignment else path for path in whole]
    while len(paths) > 1 and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        shared = sender_of(paths[0][0])
        if shared.platform == "moodle" and shared.id:
            break
        paths = [path[1:] for path in paths]
    return ["/".join(path) for path in paths]


def unused_name(name: str, taken: set[str]) -> str:
    unused = name = name or "unnamed"
    copy = 1
    while unused in taken:
        copy += 1
        unused = f"{name} ({copy})"
    taken.add(unused)
    return unused


def _without_notebooks(
    others: list[File], notebooks: list[File], origins: dict[File, tuple[Sender, str]], assignment: str
) -> list[tuple[str, list[File]]]:
    """The name and the files of each student who sent no notebook."""
    senders = {person(name, sender) for sender, name in map(origins.__getitem__, notebooks)}
    layout = _Layout([notebook.path for notebook in notebooks], [file.path for file in others], assignment)
    students: dict[str, tuple[str, list[File]]] = {}
    for file in others:
        sender, name = origins[file]
        name = name if sender.platform else layout.stranger(file.path)
        if name and (key := person(name, sender)) not in senders:
            students.setdefault(key, (name, []))[1].append(file)
    return list(students.values())


class _Layout:
    """Where no platform named the files, each thing in a class's folder is one student's."""

    def __init__(self, notebooks: list[str], others: list[str], assignment: str) -> None:
        self._assignment = assignment
        # What leads to a notebook, in each folder that holds one.
        self._entries: dict[str, set[str]] = defaultdict(set)
        for path in notebooks:
            for folder in _folders(path):
                self._entries[folder].add(_ENDING.sub("", path[len(folder) :], count=1).split("/")[0])
        paths = notebooks + [path for path in others if "/" in path or not _NOBODYS.search(path)]
        self._root = _common_folder([path.rstrip("/") for path in paths])
        if not notebooks:
            # A lone folder that holds only files is taken for a student's.
            inner = any("/" in path[len(self._root) :] for path in paths)
            self._root = self._root if inner or not self._root else _folders(self._root)[-2]

    def stranger(self, path: str) -> str:
        """The student whose file this is, or nothing if that student sent a notebook or it is nobody's."""
        folder = max(self._root, *filter(self._entries.__contains__, _folders(path)), "", key=len)
        entries = self._entries.get(folder, set())
        # With two students' notebooks in it, it is a section's.
        students = {person(folder + entry, Sender()) for entry in entries}
        is_ours = any(is_our_name(entry, self._assignment) for entry in entries)
        is_a_students = len(students) == 1 and (folder != self._root or is_ours)
        name, is_folder, _ = path[len(folder) :].partition("/")
        if is_a_students or not (is_folder or (_WORK.search(name) and not _NOBODYS.search(name))):
            return ""
        name = name if is_folder else _ENDING.sub("", _WORK.sub("", name), count=1)
        # "ann.pdf" is Ann's, but "ann_roy.pdf" may be another Ann's.
        if name.casefold() in map(str.casefold, entries):
            return ""
        return folder[len(self._root) :] + name
