"""The student notebooks that the book links to, and the expected figures in them."""

from pathlib import Path

from companion.course._files import write_whole
from companion.course.releasing.notebooks import as_text, expected_figures, student_notebook
from companion.course.source.assignment import read_source
from companion.publish.setup_cell import setup_source


def sources(root: Path) -> list[Path]:
    return sorted((root / "assignments").glob("*.md"))


def student_notebooks(root: Path) -> dict[Path, str]:
    setup = setup_source(root)
    return {
        root / "book" / "assignments" / f"{assignment.name}.ipynb": as_text(student_notebook(assignment, setup))
        for assignment in map(read_source, sources(root))
    }


def write_student_notebooks(root: Path) -> None:
    """Bring book/assignments up to date. It runs no code, and takes the figures from assignments/figures."""
    for path, text in student_notebooks(root).items():
        if not path.exists() or path.read_text("utf-8") != text:
            write_whole(path, text)


def redraw_figures(source: Path) -> None:
    from companion.course.releasing.release import drawn_figures
    from companion.course.running.solution import run_solution

    assignment = read_source(source)
    figures = drawn_figures(assignment, run_solution(assignment).outputs)
    for path, figure in zip(expected_figures(assignment), figures, strict=True):
        write_whole(path, figure)
