"""Pictures as data URLs, which a page can show in an <img> with nothing fetched and no script run."""

import base64
import html
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

_SVG = "image/svg+xml"
_TYPE_OF_SUFFIX = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".avif": "image/avif",
    ".bmp": "image/bmp",
    ".svg": _SVG,
}
_TYPES = tuple(dict.fromkeys([*_TYPE_OF_SUFFIX.values(), "image/jpg", "image/x-ms-bmp"]))
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
ENCODED = re.compile(rf"data:(?:{'|'.join(map(re.escape, _TYPES))});base64,{_BASE64.pattern}")
_DATA_URL = re.compile(r"data:(?P<type>[^;,]*)(?P<options>[^,]*),(?P<data>.*)", re.DOTALL)
# Code comes first, since a link in it shows no picture.
_LINK = re.compile(
    r"```(?s:.*?)```|`[^`\n]+`"
    r"|!\[(?P<alt>[^\]]{0,2000})\](?:\((?P<inline>(?:[^()\n]++|\([^()\n]*\))*+)\)|\[(?P<label>[^\]\n]{1,200})\])"
    r"""|(?i:<img\s[^<>]*?\bsrc\s*=\s*)(?P<src>"[^"]*"|'[^']*'|[^\s>]+)[^<>]*>"""
)
_LABEL = re.compile(r"^ *\[([^\]\n]+)\]: *(.+)", re.MULTILINE)
_TITLE = re.compile(r"""\s("[^"]*"|'[^']*')$""")
_LONGEST_NAME = 100


def in_bundle(bundle: Mapping[str, Any]) -> list[str]:
    """The pictures of an output or an attachment, which maps each type to its text."""
    found = {kind: url for kind in _TYPES if (url := _from_text(kind, "".join(bundle.get(kind, ""))))}
    # A figure may be saved both ways.
    return [url for kind, url in found.items() if kind != _SVG or len(found) == 1]


def from_url(target: str) -> str:
    """The picture that a link holds in itself, if any."""
    url = _DATA_URL.fullmatch(target)
    if not url or url["type"].lower() not in _TYPES:
        return ""
    if url["options"].endswith(";base64"):
        return _from_text(url["type"].lower(), unquote(url["data"]))
    return data_url(url["type"].lower(), unquote_to_bytes(url["data"]))


def from_file(path: Path) -> str:
    kind = _TYPE_OF_SUFFIX.get(path.suffix.lower())
    return data_url(kind, path.read_bytes()) if kind and path.is_file() else ""


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def file_of(target: str, folder: Path) -> Path | None:
    """Where a link leads, unless it is to the web, an attachment or data."""
    return None if re.match(r"[A-Za-z][\w+.-]+:|//", target) else folder / unquote(target)


def attachment_of(target: str) -> str:
    return unquote(target.removeprefix("attachment:")) if target.startswith("attachment:") else ""


def targets(text: str) -> Iterator[str]:
    """Where each picture of a text in Markdown or HTML is said to be."""
    labels = _labels(text)
    return filter(None, (_target(link, labels) for link in _LINK.finditer(text)))


def rewritten(text: str, rewrite: Callable[[str, str], str], *, inline_only: bool = False) -> str:
    """Each link gives way to `rewrite(alt, target)`, unless that is empty."""
    labels = _labels(text)

    def replace(link: re.Match[str]) -> str:
        target = "" if inline_only and not link["inline"] else _target(link, labels)
        return (target and rewrite(link["alt"] or "", target)) or link[0]

    return _LINK.sub(replace, text)


def missing(target: str) -> str:
    """What a reader is told in place of a picture, which is known by its link or its type."""
    name = target.partition(",")[0] if target.startswith("data:") else target
    return f"A picture is missing or cannot be shown: {name[:_LONGEST_NAME]}"


def _from_text(kind: str, text: str) -> str:
    # A notebook holds an SVG as it is in an output, and either way in an attachment.
    if kind == _SVG and "<svg" in text:
        return data_url(kind, text.strip().encode())
    encoded = "".join(text.split())
    return f"data:{kind};base64,{encoded}" if _BASE64.fullmatch(encoded) else ""


def _labels(text: str) -> dict[str, str]:
    return {label.casefold(): target for label, target in _LABEL.findall(text)}


def _target(link: re.Match[str], labels: dict[str, str]) -> str:
    if link["src"]:
        return html.unescape(link["src"].strip("\"'"))
    written = link["inline"] or labels.get((link["label"] or "").casefold(), "")
    written = _TITLE.sub("", written.strip()).strip()
    return written[1:-1] if written.startswith("<") and written.endswith(">") else written
