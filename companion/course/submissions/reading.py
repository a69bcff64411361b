"""Reading a submitted notebook. It need not be valid, only legible."""

import json
import re
from dataclasses import dataclass
from typing import Any

from companion.course._formats import KEY, require_known

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_INLINE_PICTURE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/]+=*")
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MOST_PRINTED = 3_000


@dataclass(frozen=True)
class SubmittedCell:
    number: int
    is_code: bool
    source: str
    grade_id: str
    # The notebook format's id, and Colab's.
    other_ids: tuple[str, ...]
    # Data URLs of its saved figures, or of the pictures pasted into it.
    pictures: tuple[str, ...]
    # Its saved text output.
    printed: str = ""
    # The digest of its text when it was handed out.
    stamp: str = ""


@dataclass(frozen=True)
class SubmittedNotebook:
    assignment: str
    cells: list[SubmittedCell]


def read_notebook(data: bytes) -> SubmittedNotebook:
    """Raises a ValueError whose message is fit for the student's row."""
    if not data.strip():
        raise ValueError("unreadable: the file is empty")
    try:
        notebook = json.loads(data, strict=False)
    except UnicodeDecodeError as error:
        raise ValueError("unreadable: it is not text in UTF-8, so save the notebook again from Jupyter") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"unreadable: corrupt JSON ({error}), so save the notebook again from Jupyter") from error
    cells = _get(notebook, "cells", list) or [
        cell for sheet in _get(notebook, "worksheets", list) for cell in _get(sheet, "cells", list)
    ]
    if not cells:
        raise ValueError("unreadable: the file has no notebook cells")
    ours = _get(_get(notebook, "metadata", dict), KEY, dict)
    require_known(ours, "unreadable: the notebook")
    return SubmittedNotebook(_text(ours, "assignment"), [_cell(*entry) for entry in enumerate(cells, 1)])


def _get(mapping: Any, key: str, kind: type) -> Any:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, kind) else kind()


def _text(mapping: Any, key: str) -> str:
    text = _get(mapping, key, str) or "".join(line for line in _get(mapping, key, list) if isinstance(line, str))
    # JSON can spell half a character, which no page or table could then hold.
    return text.encode(errors="replace").decode()


def _cell(number: int, cell: Any) -> SubmittedCell:
    metadata, is_code = _get(cell, "metadata", dict), _get(cell, "cell_type", str) == "code"
    # Version 3 of the format calls a code cell's source its input.
    source = re.sub(r"\r\n?", "\n", _text(cell, "source") or _text(cell, "input")).removeprefix("\ufeff")
    outputs = _get(cell, "outputs", list)
    bundles = [*(_get(output, "data", dict) for output in outputs), *_get(cell, "attachments", dict).values()]
    encoded = ((kind, "".join(_text(bundle, kind).split())) for bundle in bundles for kind in _PICTURE_TYPES)
    pictures = [f"data:{kind};base64,{data}" for kind, data in encoded if _BASE64.fullmatch(data)]
    if not is_code:
        pictures += _INLINE_PICTURE.findall(source)
        source = _INLINE_PICTURE.sub("picture", source)
    ids = _text(cell, "id"), _text(metadata, "id")
    grade_id, stamp = _text(_get(metadata, "nbgrader", dict), "grade_id"), _text(_get(metadata, KEY, dict), "digest")
    return SubmittedCell(number, is_code, source, grade_id, ids, tuple(pictures), _printed(outputs), stamp)


def _printed(outputs: list[Any]) -> str:
    text = _COLOUR_CODE.sub("", "".join(map(_output_text, outputs)))
    # A progress bar writes over its own line.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")).strip("\n").rstrip()
    if len(text) <= _MOST_PRINTED:
        return text
    half = _MOST_PRINTED // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"


def _output_text(output: Any) -> str:
    bundle = _get(output, "data", dict)
    if name := _text(output, "ename"):
        return f"{name}: {_text(output, 'evalue')}\n"
    if "text/plain" in bundle and not any(kind in bundle for kind in _PICTURE_TYPES):
        return _text(bundle, "text/plain") + "\n"
    return _text(output, "text")
