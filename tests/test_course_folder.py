"""A grading folder through a term: late work, typed marks, mended sources, and folders of format 1."""

import csv
import io
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pytest
from bs4 import BeautifulSoup
from course_support import TINY, Draft, hand_in, read_grades

from companion.cli import main
from companion.course.source.assignment import read_source

# Made by commit 1bbfc87: graded, marked, graded again, which set the marks aside, and marked further.
# The wheel has been taken out of its gradescope.zip.
FORMAT_1 = Path(__file__).parent / "released" / "course"
ESSAY = "A root undoes a square, since multiplying it by itself gives back the number that we began with."
WRONG = "def root(x):\n    return {4: 2, 1: 1}.get(x)"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("course")
    (root / "tiny.md").write_text(TINY)
    good = Draft.solved(read_source(root / "tiny.md"))
    files = {
        "ada.ipynb": good.edit(why=ESSAY),
        "007.ipynb": good.edit(why=ESSAY.replace("began", "started").upper()),
        "Zoë 学.ipynb": good.edit(why="Because.", root=WRONG, chain="def chain(y):\n    return (2 * y) ** 0.5"),
        "blank.ipynb": Draft.blank(read_source(root / "tiny.md")),
        "pat.pdf": b"%PDF-1.7",
    }
    hand_in(root / "in", files)
    assert main(["course", "grade", *(str(root / name) for name in ("tiny.md", "in", "out"))]) == 0
    return root


@pytest.fixture
def out(first_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(first_run, tmp_path / "course"))
    return Path("out")


@pytest.fixture
def good(out):
    return Draft.solved(read_source(Path("tiny.md")))


def run(command):
    assert main(["course", *command.split()]) == 0


def typed(out, edits):
    """The table's rows, after these cells have been typed into it."""
    rows = list(read_grades(out).values())
    rows = [row | edits.get(row["student"], {}) for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [names, *([row.get(name, "") for name in names] for row in rows)]


def save(rows, path="out/grades.csv", encoding="utf-8", delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    Path(path).write_bytes(text.getvalue().encode(encoding, "replace"))


def column(out, name):
    return {student: row[name] for student, row in read_grades(out).items()}


def text_of(page):
    return " ".join(BeautifulSoup(Path(page).read_bytes(), "html.parser").main.text.split())


def test_the_table_starts_with_the_columns_of_format_1_and_has_a_row_for_a_pdf(out):
    rows = read_grades(out)
    assert list(rows["ada"])[:8] == ["student", "score", "max_score", "status", "double", "root", "chain", "why"]
    assert column(out, "score") == {"007": "7", "ada": "7", "blank": "0", "pat": "0", "Zoë 学": "5"}
    assert "pat.pdf" in rows["pat"]["status"]
    assert column(out, "to_mark") == {"007": "why", "ada": "why", "blank": "", "pat": "why", "Zoë 学": "why"}


def test_late_work_adds_a_row_and_takes_nothing_away(out, good, capsys):
    before, pages = read_grades(out), {page: page.read_bytes() for page in out.glob("feedback/*")}
    shutil.rmtree("in")
    hand_in(Path(), {"late.ipynb": good})
    run("grade tiny.md late.ipynb out")
    after = read_grades(out)
    assert after.pop("late")["score"] == "7"
    assert after == before
    assert {page: page.read_bytes() for page in pages} == pages
    assert "changed" not in capsys.readouterr().out
    assert "late: was not among the files first graded" in text_of("out/overview.html")


def test_lone_files_with_the_name_handed_out_never_replace_each_other(out, good):
    for answer in ("One student's.", "Another's.", "One student's."):
        hand_in(Path(), {"tiny.ipynb": good.edit(why=answer)})
        run("grade tiny.md tiny.ipynb out")
    assert [name for name in read_grades(out) if name.startswith("tiny")] == ["tiny", "tiny (2)"]


def test_entries_last_through_a_mended_source_which_lists_what_changed(out, capsys):
    edits = {
        "ada": {"why": "4", "why_comment": "Clear, naïve.", "adjustment": "-1", "section": "B"},
        "007": {"root": "0.5", "comment": "=see me"},
    }
    save(typed(out, edits))
    mended = TINY.replace("assert root(1) == 1", "assert root(9) == 3").replace("points: 4", "points: 6")
    Path("tiny.md").write_text(mended.replace("Explain the square root.", "Explain what a square root is."))
    run("grade tiny.md in/blank.ipynb out")
    rows, said = read_grades(out), capsys.readouterr().out
    assert column(out, "total") == {"007": "7.5", "ada": "12", "blank": "0", "pat": "0", "Zoë 学": "7"}
    assert (rows["ada"]["score"], rows["ada"]["section"], rows["007"]["comment"]) == ("9", "B", "'=see me")
    assert rows["ada"]["status"] == rows["007"]["status"] == "ok"
    assert "'ada': 7 → 9 (chain 4 → 6)" in said
    assert "'blank'" not in said
    assert not list(out.rglob("*edited*"))
    page = text_of("out/feedback/ada.html")
    assert all(words in page for words in ("12 of 14 points.", "adjustment of −1", "why 4 of 5", "Clear, naïve."))
    assert "The marker set this. The tests gave 2." in text_of("out/feedback/007.html")


def test_an_answer_that_changes_after_its_mark_is_pointed_out(out, good, capsys):
    save(typed(out, {"ada": {"why": "4"}, "007": {"why": "3"}}))
    respaced = good.edit(why=ESSAY.replace("began", "started").upper().replace(", ", ",\n"))
    hand_in(Path("in"), {"ada.ipynb": good.edit(why="I have changed my mind."), "007.ipynb": respaced})
    run("grade tiny.md in out")
    rows = read_grades(out)
    assert (rows["ada"]["why"], rows["ada"]["status"]) == ("4", "why changed after it was marked")
    assert rows["007"]["status"] == "ok"
    assert "'ada: why'" in capsys.readouterr().out
    assert "changed after it was marked" in text_of("out/feedback/ada.html")


def as_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([float(cell) if cell.replace(".", "").isdecimal() else cell or None for cell in row])
    book.save("out/grades.xlsx")


def mangled(rows):
    """Excel reads a file that has no BOM in the Windows code page, and takes 007 for a number."""
    return [[cell.encode().decode("cp1252").replace("007", "7") for cell in row] for row in rows]


SAVES = {
    "CSV UTF-8": lambda rows: save(rows, encoding="utf-8-sig"),
    "CSV": lambda rows: save(rows, encoding="cp1252"),
    "German CSV": lambda rows: save([[c.replace("2.5", "2,5") for c in row] for row in rows], delimiter=";"),
    "Unicode text": lambda rows: save(rows, "out/grades.txt", "utf-16", "\t"),
    "workbook": as_workbook,
    "sorted, with blank rows": lambda rows: save([rows[0], [], *rows[:0:-1], [""] * 9]),
    "columns moved and cut": lambda rows: save([[row[14], row[7], row[0]] for row in rows]),
    "tags left behind in a sort": lambda rows: save(
        [rows[0], *([*row[:-1], other[-1]] for row, other in zip(rows[:0:-1], rows[1:], strict=True))]
    ),
}


@pytest.mark.parametrize("way", SAVES)
def test_marks_are_taken_however_excel_saves_them(out, way):
    SAVES[way](typed(out, {"Zoë 学": {"why": "2.5", "why_comment": 'Très "court";\nsee me'}, "007": {"why": "5"}}))
    run("update out")
    assert column(out, "total") == {"007": "12", "ada": "7", "blank": "0", "pat": "0", "Zoë 学": "7.5"}
    assert read_grades(out)["Zoë 学"]["why_comment"] == 'Très "court";\nsee me'
    assert not list(out.glob("*edited*"))


def test_accents_that_excel_misread_are_no_edit(out):
    save(typed(out, {"ada": {"comment": "Très bien"}}))
    run("update out")
    save(mangled(typed(out, {"Zoë 学": {"why": "2"}, "007": {"why": "5"}})), encoding="utf-8-sig")
    run("update out")
    assert column(out, "why") == {"007": "5", "ada": "", "blank": "", "pat": "", "Zoë 学": "2"}
    assert read_grades(out)["ada"]["comment"] == "Très bien"


def test_a_spreadsheet_left_open_undoes_nothing_done_meanwhile(out, capsys):
    first, second = typed(out, {"ada": {"why": "1"}}), typed(out, {"ada": {"why": "1"}, "007": {"why": "2"}})
    save(first)
    run("update out")
    save(typed(out, {"ada": {"why": "5"}, "Zoë 学": {"why": "3"}}))
    run("update out")
    save(second)
    run("update out")
    assert column(out, "why") == {"007": "2", "ada": "5", "blank": "", "pat": "", "Zoë 学": "3"}
    assert "why of 'Zoë 学' is as it was before its last edit" in capsys.readouterr().out


def test_an_entry_can_be_cleared_and_made_again(out):
    for why, root, total in (("4", "1", "10"), ("", "", "7"), ("4", "1", "10"), ("4", "2", "11")):
        save(typed(out, {"ada": {"why": why, "root": root}}))
        run("update out")
        assert column(out, "total")["ada"] == total


def test_what_cannot_be_used_is_kept_and_said(out, capsys):
    rows = typed(out, {"ada": {"why": "4/5"}, "007": {"why": "50"}, "blank": {"total": "9"}})
    save([*rows, ["paper student", "3"]])
    as_typed = (out / "grades.csv").read_bytes()
    run("update out")
    said, after = capsys.readouterr().out, read_grades(out)
    assert [(after[name]["why"], after[name]["total"], after[name]["to_mark"]) for name in ("ada", "007")] == [
        ("4/5", "7", "why"),
        ("50", "7", "why"),
    ]
    assert all(words in said for words in ("from 0 to 5", "'paper student' is no student", "total is computed"))
    assert (out / "grades.edited-1.csv").read_bytes() == as_typed


def test_a_table_without_its_heading_is_left_alone(out, capsys):
    save(typed(out, {"ada": {"why": "4"}})[1:])
    as_typed = (out / "grades.csv").read_bytes()
    assert main(["course", "update", "out"]) == 2
    assert "must name its columns" in capsys.readouterr().err
    assert (out / "grades.csv").read_bytes() == as_typed


def test_a_question_may_have_the_name_of_one_of_our_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(hand_in(tmp_path, {"tiny.md": TINY.replace('"why"', '"total"').encode(), "a.ipynb": b""}))
    run("grade tiny.md a.ipynb out")
    save(typed(Path("out"), {"a": {"total": "3", "adjustment": "1"}}))
    run("update out")
    assert [read_grades(Path("out"))["a"][name] for name in ("total", "total_")] == ["3", "4"]


def test_the_last_attempt_counts_until_another_is_chosen(out, good):
    first, last = (f"HW 1_kim_attempt_2027-02-0{day}-12-00-00_tiny" for day in (1, 3))
    hand_in(Path("more"), {f"{first}.ipynb": good, f"{last}.ipynb": Path("in/blank.ipynb").read_bytes()})
    run("grade tiny.md more out --due 2027-02-02")
    rows = read_grades(out)
    assert [(rows[name]["counts"], rows[name]["late"]) for name in (first, last)] == [("no", ""), ("yes", "yes")]
    assert rows[first]["status"] == "one of 2 attempts"
    save(typed(out, {first: {"counts": "Yes"}, "pat": {"counts": "no"}}))
    run("grade tiny.md more out")
    assert [column(out, "counts")[name] for name in (first, last, "pat")] == ["yes", "no", "no"]
    assert "does not count" in text_of(next(out.glob("feedback/*02-03*")))
    assert "due at 2027-02-02 23:59:59" in text_of("out/overview.html")


def test_the_seed_and_the_limits_are_remembered(tmp_path, monkeypatch):
    monkeypatch.chdir(hand_in(tmp_path, {"tiny.md": TINY.encode(), "a.ipynb": b"", "b.ipynb": b""}))
    run("grade tiny.md a.ipynb out --seed 987654321 --timeout 7")
    run("grade tiny.md b.ipynb out")
    settings = zipfile.ZipFile("out/gradescope.zip").read("settings.json")
    assert b'"seed": 987654321' in settings
    assert b'"seconds": 7.0' in settings


def test_the_overview_sums_up_the_class(out):
    page = text_of("out/overview.html")
    assert "4 students have a mean of 4.8 and a median of 6, out of 7" in page
    assert "root 50% full marks 2 of 4 have all 2 points, and the mean is 1.0" in page
    assert "double 75% full marks" in page
    assert "The commonest failure, in 1: Not answered." in page
    alike = page.partition("rarest answers first.")[2]
    assert (
        alike.strip()
        == "007 and adadouble: the same, as in 1 more · root: the same · chain: the same · why: nearly the same"
    )


def test_the_gradebook_gets_the_totals_of_those_who_are_marked(out, good, capsys):
    hand_in(Path("canvas"), {"leeann_1001_55_tiny.ipynb": good, "royben_LATE_1002_56_tiny.ipynb": good})
    run("grade tiny.md canvas out")
    table = [["Student", "ID", "Section", "A tiny assignment (77)"], ["    Points Possible", "", "", "12.00"]]
    table += [["Lee, Ann", "1001", "A", ""], ["Roy, Ben", "1002", "A", ""], ["Wu, Cy", "1003", "A", ""]]
    save(table, "export.csv")
    save(typed(out, {"leeann_1001_55_tiny": {"why": "4.5"}}))
    capsys.readouterr()
    run("gradebook out export.csv")
    filled = {row[1]: row[-1] for row in csv.reader((out / "canvas-grades.csv").read_text("utf-8-sig").splitlines())}
    assert (float(filled["1001"]), filled.get("1002", ""), filled.get("1003", "")) == (11.5, "", "")
    said = capsys.readouterr().out
    assert all(name in said for name in ("Wu, Cy", "royben_LATE_1002_56_tiny", "'ada'"))
    with zipfile.ZipFile(out / "canvas-feedback.zip") as feedback:
        (page,) = map(feedback.read, feedback.namelist())
    assert b"11.5 of 12" in page


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "old"))
    return Path("graded")


OLD_TOTALS = {"007": "10", "ada": "11", "cy": "0", "Zoë": "8.5"}


@pytest.mark.parametrize("command", ["update graded", "grade tiny.md submissions graded"])
def test_a_folder_of_format_1_opens_with_its_marks(old, command):
    for _ in range(2):
        run(command)
        assert column(old, "total") == OLD_TOTALS
        assert column(old, "status") == dict.fromkeys(OLD_TOTALS, "ok") | {"cy": "unreadable: the file is empty"}
        assert all(words in text_of("graded/feedback/Zoë.html") for words in ("8.5 of 12", "Zoë's reason."))
    assert [path.name for path in old.rglob("*edited*")] == ["grades.edited-1.csv"]


def test_late_work_joins_a_folder_of_format_1_and_a_changed_answer_is_noticed_there(old):
    changed = Path("submissions/ada.ipynb").read_bytes().replace(b"Ada's reason.", b"A new reason.")
    hand_in(Path("late"), {"di.ipynb": changed, "ada.ipynb": changed})
    run("grade tiny.md late graded")
    assert column(old, "total") == OLD_TOTALS | {"di": "7"}
    assert column(old, "status")["ada"] == "why changed after it was marked"


def test_students_that_the_release_dropped_come_back_from_its_edited_copies(old):
    lines = (old / "grades.csv").read_text("utf-8").splitlines(keepends=True)
    (old / "grades.csv").write_text("".join(line for line in lines if not line.startswith("ada")), "utf-8")
    (old / "feedback" / "ada.html").unlink()
    run("update graded")
    assert column(old, "total") == OLD_TOTALS
    assert "11 of 12" in text_of("graded/feedback/ada.html")
