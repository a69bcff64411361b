"""The files in a folder or a zip, and in the zips inside it. Nothing is unpacked or written."""

import io
import lzma
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

MOST_BYTES = 100_000_000
_DEEPEST_ZIP = 3
_READ_ERRORS = (OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, EOFError, UnicodeDecodeError)


@dataclass(frozen=True)
class File:
    """An empty folder is one too, whose path ends in a slash. A zip that was opened is a folder, less its ending."""

    path: str
    opener: Callable[[], IO[bytes]] = io.BytesIO
    # The folders in `path` that are zips.
    zips: tuple[str, ...] = ()

    def read(self) -> bytes:
        """Raises a ValueError whose message is fit for the student's row."""
        data = self.start(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"unreadable: larger than {MOST_BYTES // 10**6} MB, so clear its outputs")
        return data

    def start(self, size: int) -> bytes:
        try:
            with self.opener() as stream:
                return stream.read(size)
        except _READ_ERRORS as error:
            raise ValueError(f"unreadable: {getattr(error, 'strerror', None) or error}") from error


def one_file(path: Path) -> File:
    return File(legible(path.name), partial(_open, path))


def files_in(place: Path, archives: ExitStack, out: Path | None) -> list[File]:
    """In order of path, and readable until `archives` closes. Those under `out` are left alone."""
    if place.is_dir():
        files = list(_in_folder(place, out))
    else:
        try:
            files = _in_zip(archives.enter_context(_open_zip(place)), "", ())
        except _READ_ERRORS as error:
            raise ValueError(f"SUBMISSIONS must be a folder, a whole zip or a notebook: {place}: {error}") from error
    for _ in range(_DEEPEST_ZIP):
        files = [inner for file in files for inner in _unzipped(file, archives)]
    return sorted(files, key=lambda file: file.path)


def legible(name: str) -> str:
    # A Mac stores an accent apart from its letter.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _open(path: Path) -> io.BufferedReader:
    return path.open("rb")


def _open_zip(file: Path | io.BytesIO) -> zipfile.ZipFile:
    try:  # A Mac writes names in UTF-8 without saying so.
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)


def _is_litter(path: str) -> bool:
    parts = path.split("/")
    folders = {"__MACOSX", ".ipynb_checkpoints", ".git", ".venv", "__pycache__", ".virtual_documents"}
    return bool(folders & set(parts)) or parts[-1].startswith(("._", ".~")) or parts[-1] in (".DS_Store", "Thumbs.db")


def _in_folder(folder: Path, out: Path | None) -> Iterator[File]:
    def refuse(error: OSError) -> None:
        raise error

    seen = {out.resolve()} if out else set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        paths = [Path(parent, name) for name in names if not _is_litter(name)]
        if not folders and not paths and Path(parent) != folder:
            yield File(legible(Path(parent).relative_to(folder).as_posix()) + "/")
        for path in paths:
            if path.is_file() or not path.exists():  # A broken link gets a row, and a pipe would hang.
                yield File(legible(path.relative_to(folder).as_posix()), partial(_open, path))


def _in_zip(archive: zipfile.ZipFile, prefix: str, zips: tuple[str, ...]) -> list[File]:
    files, folders = [], set()
    for entry in archive.infolist():
        name = unicodedata.normalize("NFC", entry.filename).replace("\\", "/")
        path = "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
        if path and not _is_litter(path):
            if name.endswith("/"):
                folders.add(f"{prefix}{path}/")
            else:
                files.append(File(prefix + path, partial(archive.open, entry), zips))
    paths = [*folders, *(file.path for file in files)]
    filled = {path[: end + 1] for path in paths for end, mark in enumerate(path[:-1]) if mark == "/"}
    return files + [File(folder, zips=zips) for folder in folders - filled]


def _unzipped(file: File, archives: ExitStack) -> list[File]:
    if not file.path.lower().endswith(".zip"):
        return [file]
    try:
        archive = archives.enter_context(_open_zip(io.BytesIO(file.read())))
    except (ValueError, *_READ_ERRORS):
        return [file]
    folder = file.path[:-4]
    zips = (*file.zips, folder)
    return _in_zip(archive, f"{folder}/", zips) or [File(f"{folder}/", zips=zips)]
