"""Filling in Canvas's and Moodle's tables. Each is laid out as the site's exporter does it."""

import csv
import io
import zipfile

import pytest

from companion.course._sheets import read_table
from companion.course.sites.filling import Entry, fill
from companion.course.sites.names import sender_of

TITLE = "Assignment 1: How Gaussian is a logit?"
COLUMN = f"{TITLE} (72)"
CANVAS = f"""\
Student,ID,SIS User ID,SIS Login ID,Section,Notes,Assignment 1 (71),{COLUMN},Current Score (2026)
,,,,,,,Manual Posting,
    Points Possible,,,,,,10.00,30.00,(read only)
"Lee, Ann",101,0042,ann,A,,9.00,,90.00
"Müller, Jörg",102,0043,jm,A,,8.00,12.50,80.00
"Roy, Cy",103,0044,cy,B,,7.00,5.00,70.00
"Wu, Di",104,0045,di,B,,6.00,,60.00
"Student, Test",105,,5f3a,A and B,,,,
"""
TIME = "Monday, 5 January 2026, 1:05 PM"
MOODLE = f"""\
Identifier,Full name,Email address,Status,Grade,Maximum Grade,Grade can be changed,Last modified (submission),\
Online text,Last modified (grade),Feedback comments
Participant 101,Ann Lee,,Submitted for grading,,30.00,Yes,"{TIME}",=1+1,-,
Participant 102,Jörg Müller,,Submitted for grading - Graded,12.50,30.00,Yes,"{TIME}",,"{TIME}",See me.
Participant 103,Cy Roy,,Submitted for grading - Graded,5.00,30.00,Yes,"{TIME}",,"{TIME}",
Participant 104,Di Wu,,No submission,,30.00,Yes,-,,-,
"""
GERMAN = """\
ID,Vollständiger Name,Institution,Abteilung,Status,Bewertung,Bestwertung,Bewertung kann geändert werden,\
Zuletzt geändert (Abgabe),Zuletzt geändert (Bewertung),Feedback als Kommentar
Teilnehmer/in101,Ann Lee,,13,Zur Bewertung abgegeben,,"30,00",Ja,"Montag, 5. Januar 2026, 13:05",-,
Teilnehmer/in102,Jörg Müller,,13,Bewertet,"12,50","30,00",Ja,-,"Montag, 5. Januar 2026, 13:05",
"""


def entry(path, total, comment=""):
    return Entry(path.partition(".")[0], path, sender_of(path), total, comment, f"page of {path}".encode())


FROM_CANVAS = [
    entry("leeann_101_9001_hw.ipynb", 27.5),
    entry("müllerjörg_LATE_102_9002_hw.zip/a_77_88_b.ipynb", 0.0),
    entry("roycy_103_9003_hw.ipynb", None),
    entry("gone_199_9004_hw.ipynb", 3.0),
    entry("by e-mail.ipynb", 4.0),
]
FROM_MOODLE = [
    entry("Ann Lee_101_assignsubmission_file/hw.ipynb", 27.5, "=x<y & z\n<script>"),
    entry("Jörg Müller_102_assignsubmission_file_hw.ipynb", 0.0),
    entry("Cy Roy_103_assignsubmission_file_/hw.ipynb", None, "Not yet."),
    entry("wudi_104_9004_hw.ipynb", 3.0),
]


def table(text):
    return list(csv.reader(io.StringIO(text)))


def filled(text, entries, column=None):
    return fill(table(text), entries, 30.0, TITLE, column)


def rows(result):
    return table(result.csv.decode("utf-8-sig"))


def pages(result):
    with zipfile.ZipFile(io.BytesIO(result.feedback)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def noted(result, *words):
    return any(all(word in note for word in words) for note in result.notes)


def test_canvas_gets_only_our_column_and_the_finished_students():
    result = filled(CANVAS, FROM_CANVAS)
    assert rows(result) == [
        ["Student", "ID", "Section", COLUMN],
        ["    Points Possible", "", "", "30"],
        ["Lee, Ann", "101", "A", "27.5"],
        ["Müller, Jörg", "102", "A", "0"],
    ]
    assert (result.platform, result.filled, result.absent) == ("canvas", 2, ["Wu, Di"])
    assert result.unmatched == ["gone_199_9004_hw", "by e-mail"]
    assert noted(result, "Müller, Jörg from 12.50 to 0")
    assert pages(result) == {
        "leeann_101_9001_feedback.html": FROM_CANVAS[0].page,
        "müllerjörg_102_9002_feedback.html": FROM_CANVAS[1].page,
    }


def test_moodle_gets_grades_and_comments_and_keeps_its_times():
    result = filled(MOODLE, FROM_MOODLE)
    assert rows(result) == [
        ["Identifier", "Full name", "Grade", "Maximum Grade", "Last modified (grade)", "Feedback comments"],
        ["Participant 101", "Ann Lee", "27.5", "30.00", "-", "<p>=x&lt;y &amp; z<br>&lt;script&gt;</p>"],
        ["Participant 102", "Jörg Müller", "0", "30.00", TIME, "See me."],
    ]
    # Canvas's 104 is not Moodle's.
    assert (result.platform, result.unmatched, result.absent) == ("moodle", ["wudi_104_9004_hw"], ["Di Wu"])
    assert pages(result) == {
        "Ann Lee_101_assignsubmission_file_feedback.html": FROM_MOODLE[0].page,
        "Jörg Müller_102_assignsubmission_file_feedback.html": FROM_MOODLE[1].page,
    }


def test_moodle_in_another_language_keeps_its_headings():
    result = filled(GERMAN, FROM_MOODLE)
    headings = "ID,Vollständiger Name,Bewertung,Bestwertung,Zuletzt geändert (Bewertung),Feedback als Kommentar"
    assert rows(result)[0] == headings.split(",")
    assert rows(result)[1][:5] == ["Teilnehmer/in101", "Ann Lee", "27.5", "30,00", "-"]
    assert noted(result, "same language")


@pytest.mark.parametrize(("text", "entries"), [(CANVAS, FROM_CANVAS), (MOODLE, FROM_MOODLE)], ids=["canvas", "moodle"])
@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "cp1252"), ("\t", "utf-16"), (",", "utf-8-sig")])
def test_a_table_that_a_spreadsheet_saved_gives_the_same(tmp_path, text, entries, delimiter, encoding):
    with (tmp_path / "t.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [cell.replace(".00", "").replace(".50", ",5") for cell in row] for row in table(text)
        )
    result = fill(read_table(tmp_path / "t.csv"), entries, 30.0, TITLE)
    assert rows(result) == rows(filled(text.replace(".00", ""), entries))


def test_an_id_may_have_gained_a_decimal():
    assert rows(filled(CANVAS.replace(",101,", ",101.0,"), FROM_CANVAS)) == rows(filled(CANVAS, FROM_CANVAS))


def test_canvas_may_part_the_names():
    text = CANVAS.replace("Student,ID", "LastName,FirstName,ID").replace('"', "").replace(",,,,,,", ",,,,,,,")
    assert rows(filled(text, FROM_CANVAS)) == rows(filled(CANVAS, FROM_CANVAS))


@pytest.mark.parametrize(
    ("text", "entries", "maximum", "points"),
    [(CANVAS, FROM_CANVAS, "100", "91.67"), (MOODLE, FROM_MOODLE, "12", "11"), (CANVAS, FROM_CANVAS, "0", "27.5")],
    ids=["more", "less", "none"],
)
def test_another_maximum_is_never_passed_over(text, entries, maximum, points):
    result = filled(text.replace("30.00", maximum), entries[:1])
    assert points in rows(result)[-1]
    assert noted(result, f"out of {maximum} in", "30 here")


@pytest.mark.parametrize("column", ["assignment 1", "Assignment 1 (71)", "71"])
def test_the_instructor_may_name_the_column(column):
    found = rows(filled(CANVAS, FROM_CANVAS, column))
    assert [row[3] for row in found] == ["Assignment 1 (71)", "10", "9.17", "0"]


def test_a_column_is_found_by_the_assignments_subject():
    assert rows(filled(CANVAS.replace("Assignment 1: ", "HW 3 - "), FROM_CANVAS))[0][3].endswith("(72)")


@pytest.mark.parametrize(
    ("text", "entries", "words"),
    [
        (CANVAS.replace("9.00,,", "9.00,EX,"), FROM_CANVAS, "excused"),
        (CANVAS.replace("9.00,,", "9.00,N/A,"), FROM_CANVAS, "not assigned"),
        (CANVAS.replace(",101,", ",1.01E+17,"), FROM_CANVAS, "shortened"),
        (CANVAS, [*FROM_CANVAS, entry("royann_101_9009_hw.ipynb", 1.0)], "several submissions"),
        (MOODLE.replace("Yes", "No", 1), FROM_MOODLE, "locked"),
    ],
    ids=["excused", "unassigned", "spoilt", "twice", "locked"],
)
def test_a_doubtful_student_gets_a_note_and_no_grade(text, entries, words):
    result = filled(text, entries)
    assert (result.filled, len(pages(result)), b"Lee" in result.csv) == (1, 1, False)
    assert noted(result, words, "Lee")


def test_canvas_takes_a_grade_but_no_page_for_a_link():
    result = filled(CANVAS, [entry("wudi_104_link.html", 0.0)])
    assert (result.filled, pages(result)) == (1, {})
    assert noted(result, "no page", "Wu, Di")


def test_a_moodle_groups_grade_goes_to_its_members_and_not_to_whoever_has_its_number():
    grouped = [
        [*row[:4], group, *row[4:]]
        for row, group in zip(table(MOODLE), ["Group", "Red_1", "Blue", "Red_1", "Blue"], strict=True)
    ]
    result = fill(grouped, [entry("Red 1_102_assignsubmission_file/hw.ipynb", 20.0)], 30.0, TITLE)
    assert [row[0] for row in rows(result)[1:]] == ["Participant 101", "Participant 103"]
    assert [name.split("_")[1] for name in pages(result)] == ["101", "103"]


def test_blind_marking_needs_no_names():
    blind = [[row[0], *row[3:]] for row in table(MOODLE)]
    result = fill(blind, [entry("Participant_101_assignsubmission_file/hw.ipynb", 20.0)], 30.0, TITLE)
    assert (rows(result)[1], result.absent[0]) == (["Participant 101", "20", "30.00", "-"], "Participant 102")


def test_moodle_is_told_of_what_it_would_lose():
    result = filled(MOODLE, [entry(FROM_MOODLE[1].path, 31.0, "Good.")])
    assert noted(result, "above its maximum", "Jörg")
    assert noted(result, "replaces the comments", "Jörg")
    assert not noted(filled(MOODLE, [entry(FROM_MOODLE[1].path, 30.0, "See me.")]), "Jörg", "comments")


def test_a_students_name_stays_text():
    assert rows(filled(CANVAS.replace("Lee, Ann", "=1+1"), FROM_CANVAS))[2][0] == "'=1+1"
    result = filled(MOODLE.replace("Ann Lee", "@../a_104_b"), FROM_MOODLE[:1])
    assert rows(result)[1][1] == "'@../a_104_b"
    assert list(pages(result)) == ["A 104 B_101_assignsubmission_file_feedback.html"]


REFUSED = {
    "neither Canvas's": ("student,score,max_score,status\nann1,3,20,ok\n", FROM_CANVAS, None),
    "export the gradebook": ("", FROM_CANVAS, None),
    r'No column.*"Assignment 1 \(71\)", "Quiz \(72\)"\.': (CANVAS.replace(TITLE, "Quiz"), FROM_CANVAS, None),
    "Several columns": (CANVAS.replace("Assignment 1 (", f"{TITLE} ("), FROM_CANVAS, None),
    'No column is called "Assignment"': (CANVAS, FROM_CANVAS, "Assignment"),
    'No column is called "Current Score"': (CANVAS, FROM_CANVAS, "Current Score"),
    "Points Possible": (CANVAS.replace("Points Possible", ""), FROM_CANVAS, None),
    "ID 101 in several rows": (CANVAS.replace(",102,", ",101,"), FROM_CANVAS, None),
    "Download the submissions from Canvas": (CANVAS, FROM_MOODLE[:1], None),
    "anonymous": (CANVAS, [entry("anon_a3XbQ_900_hw.ipynb", 1.0)], None),
    "none has an ID": (MOODLE.replace("Participant 1", "Participant 2"), FROM_MOODLE, None),
    "graded on a scale": (MOODLE.replace("Maximum Grade", "Scale"), FROM_MOODLE, None),
    "has a scale": (GERMAN.replace("30,00", "schlecht\ngut"), FROM_MOODLE, None),
    "Moodle's headings": (GERMAN.replace("Kommentar\n", "Kommentar\n,,,,,,Punkte,,,,\n"), FROM_MOODLE, None),
    "one maximum": (MOODLE.replace("30.00", "0.00"), FROM_MOODLE, None),
    "Last modified": (MOODLE.replace("Last modified (grade)", "When"), FROM_MOODLE, None),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_table_that_cannot_be_filled_is_refused_with_its_mend(words):
    with pytest.raises(ValueError, match=words):
        filled(*REFUSED[words])
