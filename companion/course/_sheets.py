"""Tables as spreadsheets save them, and as they will safely open them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

OTHER_WORKBOOKS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# Such as "4/5", "50%" or "March 3", of which a spreadsheet would make a date or a number.
_MAY_BE_A_VALUE = re.compile(r"[(.$]?\d.{0,24}|[A-Za-z]{3,9}[ /-]\d[\d ,/-]*|true|false", re.IGNORECASE)


def read_table(path: Path) -> list[list[str]]:
    """The rows that are not blank, all of one length, from a workbook's first sheet or from delimited text."""
    if path.suffix.lower() in OTHER_WORKBOOKS:
        raise ValueError(f"{path} is a kind of workbook that cannot be read. Save it as .xlsx, or as CSV UTF-8.")
    try:
        rows = _in_workbook(path) if path.suffix.lower() == ".xlsx" else _in_text(path)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is in an encoding that cannot be read. In your spreadsheet, choose Save As and CSV UTF-8."
        ) from error
    except (BadZipFile, KeyError, ParseError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table ({error}). Save it again, as CSV UTF-8.") from error
    rows = [row for row in rows if any(cell.strip() for cell in row)]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _in_workbook(path: Path) -> list[list[str]]:
    import openpyxl

    sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    first, *others = ([[_shown(cell) for cell in row] for row in sheet.rows] for sheet in sheets)
    if first and any(other[:1] == first[:1] for other in others):
        raise ValueError(f"{path} has the table on several sheets, and only the first is read. Keep one, as the first.")
    return first


def _shown(cell: Any) -> str:
    if isinstance(cell.value, int | float) and "%" in cell.number_format:
        return f"{number(100 * cell.value)}%"
    return "" if cell.value is None else str(cell.value)


def _in_text(path: Path) -> list[list[str]]:
    # Excel's Unicode Text is a .txt file.
    text = path.read_bytes().decode("utf-16" if path.suffix.lower() == ".txt" else "utf-8-sig")
    lines = io.StringIO(text, newline="").readlines()
    heading = next((line for line in lines if line.strip()), "")
    # Moodle's worksheet holds whole essays in single cells.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Where decimals take a comma, Excel parts cells with semicolons. A first line such as "sep=;" names the mark.
    return list(csv.reader(lines[heading.startswith("sep=") :], delimiter=max(",;\t", key=heading.count), strict=True))


def as_csv(rows: Iterable[Iterable[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def as_text(value: str, is_prose: bool = False) -> str:
    """A spreadsheet would run a value that starts like a formula, and rewrite prose that looks like a date."""
    value = "".join(" " if character < " " and character != "\n" else character for character in value)
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) and as_number(value) is None
    return f"'{value}" if is_formula or (is_prose and _MAY_BE_A_VALUE.fullmatch(value)) else value


def from_text(value: str) -> str:
    """What was given to `as_text`."""
    value = unicodedata.normalize("NFC", value).replace("\r\n", "\n").strip()
    return value[1:] if value.startswith("'") and as_text(value[1:], is_prose=True) == value else value


def is_same(ours: str, theirs: str) -> bool:
    """Whether a cell is ours after a trip through a spreadsheet, which has its own way to write a number."""
    if as_number(ours) is not None:
        return as_number(ours) == as_number(theirs)
    return theirs in (ours, from_text(as_text(ours)))


def as_number(value: str) -> float | None:
    """A typed number, with a decimal point or a decimal comma."""
    try:
        found = float(value.replace(",", ".").replace("−", "-").replace("_", " "))
    except ValueError:
        return None
    return found + 0.0 if abs(found) < float("inf") else None


def number(points: float) -> str:
    return f"{points:.10g}"
