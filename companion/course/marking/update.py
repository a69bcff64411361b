"""Changing a grading folder: take in its spreadsheet, make the change, and rewrite what that outdates."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from companion.course._sheets import OTHER_WORKBOOKS
from companion.course.marking.feedback import feedback_page, page_names, with_marks
from companion.course.marking.overview import overview_page
from companion.course.record.columns import Columns
from companion.course.record.edits import take_edits
from companion.course.record.folder import GradingFolder
from companion.course.record.rows import Row, digest
from companion.course.record.standing import Standing, standings
from companion.course.record.table import COPIES, TABLE, grades_csv, line_of, read_lines
from companion.course.source.assignment import Assignment
from companion.course.submissions.answers import Work, find_work
from companion.course.submissions.reading import read_notebook

OVERVIEW = "overview.html"
_MOST_REMARKS = 10


@contextmanager
def editing(out: Path, assignment: Assignment | None = None) -> Iterator[GradingFolder]:
    if not assignment and not (out / ".grading").is_dir():
        GradingFolder(out)
    with GradingFolder.lock(out):
        folder = GradingFolder(out, assignment)
        if folder.record.rows:
            _take_spreadsheets(folder)
        yield folder
        if not folder.record.rows:
            raise ValueError(f"OUT {out} holds no finished run. Run `companion course grade` into it again.")
        _write_outputs(folder)


def update(out: Path) -> GradingFolder:
    with editing(out) as folder:
        return folder


def dismiss(out: Path, notices: Collection[str]) -> None:
    """Call it once the instructor has seen them."""
    with GradingFolder.lock(out):
        folder = GradingFolder(out)
        folder.record.notices = [notice for notice in folder.record.notices if notice not in notices]
        folder.save()


def edited_tables(folder: GradingFolder) -> list[Path]:
    """The oldest first."""
    edited = [path for name in (TABLE, *COPIES) for path in folder.out.glob(name) if folder.is_edited(path.name)]
    return sorted(edited, key=lambda path: path.stat().st_mtime)


def work_of(folder: GradingFolder, row: Row) -> Work:
    if not row.answers:
        return Work()
    notebook = read_notebook(folder.kept(f"notebooks/{row.notebook}.ipynb"))
    return find_work(folder.assignment, notebook, set(folder.record.handed_out))


def pages_of(folder: GradingFolder) -> list[str]:
    return [f"feedback/{name}" for name in page_names(row.student for row in folder.record.rows)]


def _take_spreadsheets(folder: GradingFolder) -> None:
    record, assignment, columns = folder.record, folder.assignment, Columns(folder.assignment)
    for path in edited_tables(folder):
        data = path.read_bytes()
        lines = read_lines(path, record, columns)
        remarks = take_edits(record, standings(record, assignment), columns, path.name, lines)
        folder.keep(f"tables/{digest(data)[:16]}{path.suffix}", data)
        record.files[path.name] = digest(data)
        if remarks:
            kept = f" Your version is kept as {folder.set_aside(TABLE)}." if path.name == TABLE else ""
            more = f"; and {len(remarks) - _MOST_REMARKS} more" * (len(remarks) > _MOST_REMARKS)
            record.tell(f"Not taken from {path}: {'; '.join(remarks[:_MOST_REMARKS])}{more}.{kept}")
    for path in filter(Path.exists, map((folder.out / TABLE).with_suffix, OTHER_WORKBOOKS)):
        record.tell(f"{path} cannot be read. Save it as grades.xlsx, or over {TABLE}.")


def _write_outputs(folder: GradingFolder) -> None:
    record, assignment, pages = folder.record, folder.assignment, pages_of(folder)
    everyone = standings(record, assignment)
    table = grades_csv(record, everyone)
    # The marks are safe before the table that they came from is overwritten.
    folder.save()
    try:
        try:
            folder.write(TABLE, table)
        except PermissionError:
            record.tell(f"{TABLE} is open elsewhere, so it is out of date. Your edits to it will still count.")
        for standing in everyone:
            row, page = standing.row, pages[standing.number]
            state = digest(repr((record.sources[-1], record.seed, row, line_of(standing))))
            if record.drawn_from.get(page) != state or not (folder.out / page).exists():
                folder.write(page, _page(folder, standing))
                record.drawn_from[page] = state
        folder.write(OVERVIEW, overview_page(assignment, record, everyone, pages))
    finally:
        folder.save()


def _page(folder: GradingFolder, standing: Standing) -> str:
    row = standing.row
    if row.old_page and not row.notebook:
        return with_marks(folder.kept(f"pages/{row.old_page}.html").decode("utf-8", "replace"), standing)
    return feedback_page(folder.assignment, standing, work_of(folder, row))
