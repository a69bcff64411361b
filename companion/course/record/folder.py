"""The grading folder on disk: its record, its copies of the source and the notebooks, and its outputs."""

import dataclasses
import json
import tempfile
from functools import lru_cache
from itertools import count
from pathlib import Path

from filelock import FileLock

from companion.course._files import require_folder, write_whole
from companion.course._formats import FOLDER_FORMAT, require_known
from companion.course.record import format_1, format_2
from companion.course.record.columns import Columns
from companion.course.record.rows import Record, digest, record_from, result_from
from companion.course.running.scoring import Result
from companion.course.source.assignment import Assignment, read_source


class GradingFolder:
    """Opening one writes nothing, so a run that is refused leaves no trace."""

    def __init__(self, out: Path, assignment: Assignment | None = None) -> None:
        require_folder(out)
        self.out, self._inner = out, out / ".grading"
        self._unsaved: dict[str, bytes] = {}
        self._assignment = assignment
        path = self._inner / "record.json"
        if path.exists():
            self.record = self._read(path)
        elif assignment:
            self.record = Record(assignment.name)
        else:
            raise ValueError(f"OUT {out} holds no grades. Give the folder that `companion course grade` wrote into.")

    @staticmethod
    def lock(out: Path) -> FileLock:
        """Hold it from opening the folder to saving it, so that marking can go on during a regrade."""
        return FileLock(out / ".grading" / "lock")

    @property
    def assignment(self) -> Assignment:
        """The source that the rows were graded with."""
        return self.source(self.record.sources[-1])

    def source(self, name: str) -> Assignment:
        return _parsed(Path(name).name, self.kept(f"sources/{name}"), self.record.seed)

    def adopt(self, file_name: str, text: bytes) -> None:
        name = f"{digest(text)[:16]}/{file_name}"
        self._unsaved[f"sources/{name}"] = text
        self.record.sources = [*(other for other in self.record.sources if other != name), name]

    def keep(self, name: str, data: bytes) -> None:
        write_whole(self._inner / name, data)

    def has(self, name: str) -> bool:
        return (self._inner / name).is_file()

    def kept(self, name: str) -> bytes:
        if name not in self._unsaved and not self.has(name):
            raise OSError(
                f"{self._inner / name} is missing. Restore it, or grade the whole class into {self.out} again."
            )
        return self._unsaved[name] if name in self._unsaved else (self._inner / name).read_bytes()

    def recall(self, key: str) -> Result | None:
        try:
            return result_from(json.loads(self.kept(f"results/{key}.json")))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def remember(self, key: str, result: Result) -> None:
        self.keep(f"results/{key}.json", json.dumps(dataclasses.asdict(result)).encode())

    def save(self) -> None:
        for name, data in self._unsaved.items():
            self.keep(name, data)
        self._unsaved = {}
        self.keep("record.json", json.dumps(dataclasses.asdict(self.record)).encode())

    def is_edited(self, name: str) -> bool:
        path = self.out / name
        return path.is_file() and self.record.files.get(name) != digest(path.read_bytes())

    def write(self, name: str, content: str | bytes) -> None:
        """Write one of the outputs. A version that someone has edited is kept beside it."""
        path, data = self.out / name, content.encode("utf-8", "replace") if isinstance(content, str) else content
        if self.is_edited(name) and path.read_bytes() != data:
            self.record.tell(f"Your edited copy is kept as {self.set_aside(name)}.")
        write_whole(path, data)
        self.record.files[name] = digest(data)

    def set_aside(self, name: str) -> Path:
        path = self.out / name
        names = (path.with_name(f"{path.stem}.edited-{number}{path.suffix}") for number in count(1))
        copy = next(other for other in names if not other.exists() or other.read_bytes() == path.read_bytes())
        write_whole(copy, path.read_bytes())
        return copy

    def _read(self, path: Path) -> Record:
        damaged = ValueError(f"{path} is damaged. Restore it from a backup, or choose another OUT.")
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise damaged from None
        require_known(stored, f"OUT {self.out}", FOLDER_FORMAT)
        if self._assignment and stored.get("assignment") != self._assignment.name:
            raise ValueError(f"OUT {self.out} holds the grades of {stored.get('assignment')!r}. Choose another OUT.")
        try:
            version = stored.get("format", 1)
            if version == 1:
                self.record = Record(stored["assignment"], files=dict(stored["files"]))
            else:
                self.record = record_from(stored | {"format": FOLDER_FORMAT})
        except (KeyError, TypeError):
            raise damaged from None
        if version == 1:
            self._add_format_1()
        elif version == 2:
            format_2.upgrade(self.record, Columns(self.assignment))
        return self.record

    def _add_format_1(self) -> None:
        if source := format_1.old_settings(self.out, self.record):
            self.adopt(*source)
        elif self._assignment:
            self.adopt(self._assignment.path.name, self._assignment.text.encode())
        else:
            raise ValueError(f"OUT {self.out} has lost its gradescope.zip. Run `companion course grade` into it once.")
        pages = format_1.add_old_rows(self.out, self.record, self.assignment)
        self._unsaved |= {f"pages/{name}.html": page for name, page in pages.items()}


@lru_cache(maxsize=8)
def _parsed(file_name: str, text: bytes, seed: int) -> Assignment:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        path.write_bytes(text)
        return read_source(path, seed)
