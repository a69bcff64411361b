"""Reading a submitted notebook. It need not be valid, only legible."""

import json
import re
from dataclasses import dataclass
from typing import Any

from companion.course._formats import KEY, require_known
from companion.course.source import pictures

_DRAWING = re.compile(r"image/.*|application/(pdf|vnd\.(plotly|vega).*)")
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
    # A notice for each picture that the file does not hold, or that no page can show.
    missing_pictures: tuple[str, ...] = ()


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


def without_pictures(text: str) -> str:
    return pictures.ENCODED.sub("picture", text)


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
    bundles = [_bundle(_get(output, "data", dict)) for output in outputs]
    attachments = {name: _bundle(bundle) for name, bundle in _get(cell, "attachments", dict).items()}
    shown, missing = _pictures("" if is_code else source, bundles, attachments)
    if not is_code:
        source = without_pictures(source)
    ids = _text(cell, "id"), _text(metadata, "id")
    grade_id, stamp = _text(_get(metadata, "nbgrader", dict), "grade_id"), _text(_get(metadata, KEY, dict), "digest")
    return SubmittedCell(number, is_code, source, grade_id, ids, tuple(shown), _printed(outputs), stamp, tuple(missing))


def _bundle(data: Any) -> dict[str, str]:
    return {kind: _text(data, kind) for kind in data} if isinstance(data, dict) else {}


def _pictures(
    text: str, outputs: list[dict[str, str]], attachments: dict[str, dict[str, str]]
) -> tuple[list[str], list[str]]:
    """Those that can be shown, and a notice for each of the others. Stored marks depend on the order of the first."""
    shown, missing = [], []
    for bundle in [*outputs, *attachments.values()]:
        if found := pictures.in_bundle(bundle):
            shown += found
        elif kind := next(filter(_DRAWING.fullmatch, bundle), None):
            missing.append(kind)
        else:
            text += "\n" + bundle.get("text/html", "")
    shown += pictures.ENCODED.findall(text)
    for target in pictures.targets(text):
        if pictures.ENCODED.match(target) or pictures.attachment_of(target) in attachments:
            continue
        if url := pictures.from_url(target):
            shown.append(url)
        else:
            missing.append(target)
    return shown, [pictures.missing(name) for name in dict.fromkeys(missing)]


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
    if "text/plain" in bundle and not any(map(_DRAWING.fullmatch, bundle)):
        return _text(bundle, "text/plain") + "\n"
    return _text(output, "text")
