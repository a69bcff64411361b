"""Reading a grading folder of format 1.

It kept no record of the class. The tests' points are in its feedback pages, the source and the seed in its Gradescope
zip, and typed marks in `grades.csv` and in the edited copies that each regrade set aside.
"""

import json
import re
import zipfile
from pathlib import Path

from bs4 import BeautifulSoup

from companion.course._sheets import as_number, is_same
from companion.course.record.columns import Columns
from companion.course.record.edits import take_edits
from companion.course.record.format_2 import keep_attempts
from companion.course.record.rows import Record, Row, digest
from companion.course.record.standing import standings
from companion.course.record.table import TABLE, Line, read_lines
from companion.course.running.kernel import Limits
from companion.course.running.scoring import Mark, Result
from companion.course.sites.names import sender_of
from companion.course.source.assignment import Assignment


def old_settings(out: Path, record: Record) -> tuple[str, bytes] | None:
    """Put the seed and the limits in the record, and return the source's name and text, if the zip is still there."""
    try:
        with zipfile.ZipFile(out / "gradescope.zip") as archive:
            settings = json.loads(archive.read("settings.json"))
            record.seed, record.limits = settings["seed"], Limits(**settings["limits"])
            return Path(settings["source"]).name, archive.read(f"assignment/{settings['source']}")
    except (OSError, zipfile.BadZipFile, KeyError, ValueError):
        return None


def add_old_rows(out: Path, record: Record, assignment: Assignment) -> dict[str, bytes]:
    """Fill the record with the class and its marks. Returns the old pages by digest, for the folder to keep."""
    columns, pages = Columns(assignment), {}
    for name in record.files:
        if Path(name).parent == Path("feedback") and (out / name).is_file():
            page = (out / name).read_bytes()
            if row := _row_on(page):
                record.rows.append(row)
                pages[row.old_page] = page
    record.rows.sort(key=lambda row: row.student.casefold())

    copies = sorted(out.glob("grades.edited-*.csv"), key=lambda path: (len(path.name), path.name))
    tables = {path.name: read_lines(path, record, columns) for path in (*copies, out / TABLE) if path.is_file()}
    for lines in reversed(tables.values()):
        for line in lines:
            is_known = any(is_same(row.student, line["student"]) for row in record.rows)
            if not is_known and line.get("status") and as_number(line.get("max_score", "")) is not None:
                record.rows.append(_row_in(line, columns))
    keep_attempts(record, columns)
    typed = {path.name: [_typed_part(line, columns) for line in tables[path.name]] for path in copies}
    if TABLE in tables and digest((out / TABLE).read_bytes()) != record.files.get(TABLE):
        typed[TABLE] = tables[TABLE]
    for name, lines in typed.items():
        take_edits(record, standings(record, assignment), columns, name, lines)
        # Each table was written after the one before had been set aside, so its mark is the one that counts.
        for row in record.rows:
            row.typed |= {column: rivals[-1] for column, rivals in row.rivals.items()}
            row.rivals = {}
    return pages


def _row_on(page: bytes) -> Row | None:
    soup = BeautifulSoup(page, "html.parser")
    names = [name.text for name in soup.select("main > p bdi")]
    marks = [
        Mark(found[1], float(found[2]), "".join(message.text for message in section.select(".message")))
        for section in soup.select("section.full, section.lost")
        if (found := re.match(r"\s*\d+\. (\S+) [✓✗] ([\d.]+) of", section.text))
    ]
    if len(names) != 2 or not marks:
        return None
    notes = _lasting([note.text for note in soup.select("main > ul > li")])
    return Row(names[0], names[1], sender_of(names[1]), old_page=digest(page), result=Result(marks, []), notes=notes)


def _row_in(line: Line, columns: Columns) -> Row:
    """For a student whose page is gone."""
    marks = [Mark(name, as_number(line.get(name, "")) or 0.0) for name in columns.coding]
    name = line["student"]
    return Row(
        name, name, sender_of(f"{name}.ipynb"), result=Result(marks, []), notes=_lasting(line["status"].split("; "))
    )


def _lasting(notes: list[str]) -> list[str]:
    return [note for note in notes if note != "ok" and not note.startswith("one of ")]


def _typed_part(line: Line, columns: Columns) -> Line:
    """An old copy's points may be those of an older source. They were typed over only if they no longer add up."""
    tested = sum(as_number(line.get(name, "")) or 0.0 for name in columns.coding)
    stale = columns.coding if abs(tested - (as_number(line.get("score", "")) or 0.0)) < 1e-6 else {}
    return {name: value for name, value in line.items() if name not in ("score", "max_score", "status", *stale)}
