"""The marking page's server. It answers this machine only, and only at an address that cannot be guessed."""

import json
import secrets
from functools import cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from companion.course.marking.feedback import prompts
from companion.course.marking.rendering import render
from companion.course.marking.update import OVERVIEW, dismiss, edited_tables, editing, pages_of, update, work_of
from companion.course.record.columns import Columns
from companion.course.record.entries import enter
from companion.course.record.folder import GradingFolder
from companion.course.record.standing import standings
from companion.course.releasing.key import marking_key

_MOST_BYTES = 100_000
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'"


class MarkingServer(ThreadingHTTPServer):
    def __init__(self, out: Path, port: int = 0) -> None:
        folder = update(out)
        self.notices = folder.record.notices
        self.out, self.secret = out, secrets.token_urlsafe(24)
        # Finding a key may run the solution, so it is done once for each source and seed.
        self.key = cache(lambda source, seed: marking_key(GradingFolder(out).source(source)))
        self.key(folder.record.sources[-1], folder.record.seed)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OSError(
                f"--port {port} cannot be used ({error.strerror}). Choose another, or leave it out."
            ) from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/"


class _Handler(BaseHTTPRequestHandler):
    server: MarkingServer

    def do_GET(self) -> None:
        self._answer(self._page)

    def do_POST(self) -> None:
        self._answer(self._save)

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, respond: Any) -> None:
        _, secret, name = (*urlsplit(self.path).path.split("/", 2), "", "")[:3]
        # Another site can make a browser send us requests, but neither with our host's name nor from our origin.
        host = self.headers.get("Host", "")
        is_ours = host.rpartition(":")[0] in ("127.0.0.1", "localhost")
        is_ours &= self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if not (is_ours and secrets.compare_digest(secret.encode(), self.server.secret.encode())):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", "Open the address that `companion course mark` printed.")
            return
        try:
            respond(name)
        except (ValueError, OSError) as error:
            self._send(HTTPStatus.BAD_REQUEST, "text/plain", str(error))

    def _page(self, name: str) -> None:
        if name == "state":
            self._send_state()
            return
        folder = update(self.server.out)
        if unquote(name) in (OVERVIEW, *pages_of(folder)):
            self._send(HTTPStatus.OK, "text/html", (folder.out / unquote(name)).read_text("utf-8"))
        elif name:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", "There is no such page.")
        else:
            question, nonce = parse_qs(urlsplit(self.path).query).get("question"), secrets.token_urlsafe()
            key = self.server.key(folder.record.sources[-1], folder.record.seed)
            page = _marking_page(folder, question[0] if question else None, key, nonce)
            self._send(HTTPStatus.OK, "text/html", page, f"; script-src 'nonce-{nonce}'")

    def _save(self, name: str) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if self.headers.get_content_type() != "application/json" or not 0 < size <= _MOST_BYTES:
            raise ValueError(f"an entry is JSON of at most {_MOST_BYTES:,} bytes.")
        match name, json.loads(self.rfile.read(size)):
            case "dismiss", {"notices": list(notices)}:
                dismiss(self.server.out, notices)
            case "entry", {
                "row": int(row),
                "column": str(column),
                "value": str(value),
                "answer": str(answer),
                "seen": list(seen),
            }:
                _enter(self.server.out, row, column, value.strip(), [*map(str, seen)], answer)
            case _:
                raise ValueError("that is no entry. Load the page again.")
        self._send_state()

    def _send_state(self) -> None:
        """Every open tab asks for it every few seconds, so it writes nothing unless a spreadsheet has been saved."""
        with GradingFolder.lock(self.server.out):
            folder = GradingFolder(self.server.out)
        if edited_tables(folder):
            folder = update(self.server.out)
        self._send(HTTPStatus.OK, "application/json", json.dumps(_state(folder)))

    def _send(self, status: HTTPStatus, kind: str, text: str, scripts: str = "") -> None:
        body = text.encode("utf-8", "replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _POLICY + scripts)
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


def _enter(out: Path, row: int, column: str, value: str, seen: list[str], answer: str) -> None:
    with editing(out) as folder:
        record, columns = folder.record, Columns(folder.assignment)
        if not (0 <= row < len(record.rows) and column in columns.entered):
            raise ValueError("there is no such student or column. Load the page again.")
        if fault := columns.fault(column, value):
            raise ValueError(f"{fault}.")
        enter(record, columns, row, column, value, seen, answer)


def _marking_page(folder: GradingFolder, question: str | None, key: dict[str, str], nonce: str) -> str:
    assignment, columns = folder.assignment, Columns(folder.assignment)
    question = question or next(iter(columns.written), columns.total)
    if question not in (*columns.most, columns.total):
        raise ValueError(f"There is no question {question!r}.")
    everyone = standings(folder.record, assignment)
    # A question that follows the experiment is about its results, so there they are unfolded.
    early = list(takewhile(lambda cell: cell.role != "experiment", assignment.cells))
    return render(
        "marking.html",
        assignment=assignment,
        columns=columns,
        question=question,
        prompt=prompts(assignment).get(question, ""),
        key=key,
        after_experiment=[cell.id for cell in assignment.cells[len(early) :] or early],
        everyone=everyone,
        work_of=lambda standing: work_of(folder, standing.row),
        state=_state(folder),
        pages=pages_of(folder),
        nonce=nonce,
    )


def _state(folder: GradingFolder) -> dict[str, Any]:
    """What the page shows that may change while it is open."""
    rows = {
        each.number: {
            "total": round(each.total, 6),
            "counts": each.counts,
            "toMark": each.to_mark,
            "changed": each.changed,
            "answers": each.row.answers,
            "entries": {column: entries for column in each.columns.entered if (entries := each.row.entries(column))},
        }
        for each in standings(folder.record, folder.assignment)
    }
    return {"rows": rows, "notices": folder.record.notices}
