"""A class of 30 on the slowest assignment, graded by us and by nbgrader."""

import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat

from benchmarks._measure import Row
from companion.course.source.assignment import read_source

SOURCE = Path(__file__).parents[1] / "assignments" / "metrics.md"
STUDENTS = 30
SECONDS_FOR_A_CELL = 60
LOOP = "def trusted_length(f, w, X, d, radius):\n    while True:\n        pass"
BIN = Path(sys.executable).parent


def timed(folder: Path, *command: object) -> tuple[float, float]:
    """Wall and CPU seconds, kernels included."""
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def write_class(folder: Path) -> None:
    """Every third student skips the last question, and one loops in it. No other answer depends on it."""
    master = jupytext.read(SOURCE)
    # We do not run the final experiment, so nbgrader is spared it too.
    master.cells = [cell for cell in master.cells if "experiment" not in cell.metadata.get("tags", [])]
    (folder / "source" / "week").mkdir(parents=True)
    jupytext.write(master, folder / "source" / "week" / "metrics.ipynb")
    (folder / "nbgrader_config.py").write_text(
        f"c.CourseDirectory.course_id = 'course'\nc.Execute.timeout = {SECONDS_FOR_A_CELL}\n"
    )
    timed(folder, BIN / "nbgrader", "generate_assignment", "week")
    for student in range(STUDENTS):
        answers = {question.name: question.answer.source for question in read_source(SOURCE).questions}
        if student % 3 == 0:
            del answers["trusted_length"]
        if student == 1:
            answers["trusted_length"] = LOOP
        notebook = nbformat.read(folder / "release" / "week" / "metrics.ipynb", 4)
        for cell in notebook.cells:
            if (name := cell.metadata.get("nbgrader", {}).get("grade_id")) in answers:
                cell.source = f"# student {student}\n{answers[name]}"
        path = folder / "submitted" / f"student{student:02}" / "week" / "metrics.ipynb"
        path.parent.mkdir(parents=True)
        nbformat.write(notebook, path)


def scores(table: Path, column: str) -> list[float]:
    rows = sorted(csv.DictReader(table.read_text("utf-8-sig").splitlines()), key=lambda row: row[column])
    return [float(row["score"]) for row in rows]


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_class(folder)
        grade = [sys.executable, "-m", "companion.cli", "course", "grade", SOURCE, "submitted", "out"]
        ours = timed(folder, *grade, "--jobs", 2, "--timeout", SECONDS_FOR_A_CELL)
        yield f"`course grade`, {STUDENTS} notebooks", "{:.0f} s, using {:.0f} s of CPU".format(*ours), "600 s"
        theirs = timed(folder, BIN / "nbgrader", "autograde", "week")
        yield "`nbgrader autograde`, the same", "{:.0f} s, using {:.0f} s of CPU".format(*theirs), ""
        yield "against nbgrader", f"{theirs[0] / ours[0]:.1f}× as fast", ""
        timed(folder, BIN / "nbgrader", "export")
        pairs = zip(
            scores(folder / "out/grades.csv", "student"), scores(folder / "grades.csv", "student_id"), strict=True
        )
        yield "equal scores", f"{sum(a == b for a, b in pairs)} of {STUDENTS}", "all"
