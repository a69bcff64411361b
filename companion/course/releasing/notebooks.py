"""The two notebooks made from a source: the student's and the solution."""

import copy
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from companion.course._formats import FORMAT, KEY
from companion.course.source import pictures
from companion.course.source.assignment import Assignment, Cell
from companion.course.source.digests import stamp

SETUP_ID = "set-up--cell"
_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def student_notebook(assignment: Assignment, setup: str, figures: Sequence[bytes] = ()) -> NotebookNode:
    return _notebook(assignment, setup, figures, [cell.shown for cell in assignment.cells])


def solution_notebook(assignment: Assignment, setup: str, figures: Sequence[bytes] = ()) -> NotebookNode:
    """It keeps the markers, so it is also a source for nbgrader, with the course's numbers."""
    return _notebook(assignment, setup, figures, [cell.source for cell in assignment.cells])


def as_text(notebook: NotebookNode) -> str:
    nbformat.validate(notebook)
    return nbformat.writes(notebook) + "\n"


def expected_figures(assignment: Assignment) -> list[Path]:
    """The pictures that show what the experiment draws: those in the text after it."""
    targets = (target for cell in _after_experiment(assignment) for target in pictures.targets(cell.source))
    files = (pictures.file_of(target, assignment.path.parent) for target in targets)
    return [file for file in files if file and file.suffix == ".png"]


def _after_experiment(assignment: Assignment) -> list[Cell]:
    roles = [cell.role for cell in assignment.cells]
    later = assignment.cells[roles.index("experiment") :] if "experiment" in roles else []
    return [cell for cell in later if cell.role == "text"]


def _notebook(assignment: Assignment, setup: str, figures: Sequence[bytes], sources: list[str]) -> NotebookNode:
    fresh = dict(zip(expected_figures(assignment), figures, strict=False))

    # Colab shows neither attachments nor files beside the notebook.
    def embed(alt: str, target: str) -> str:
        path = pictures.file_of(target, assignment.path.parent)
        if path is None:
            return ""
        url = pictures.data_url("image/png", fresh[path]) if path in fresh else pictures.from_file(path)
        if not url:
            raise ValueError(
                f"SOURCE {assignment.path} shows the picture {path}, which is missing or of an unknown type. "
                "Put a PNG, JPEG, GIF, WebP, AVIF, BMP or SVG file there."
            )
        return f"![{alt}]({url})"

    folded = {"cellView": "form", "jupyter": {"source_hidden": True}}
    cells = [nbformat.v4.new_code_cell(setup, id=SETUP_ID, metadata=folded)]
    for cell, source in zip(assignment.cells, sources, strict=True):
        fields = {"id": cell.id, "metadata": {**copy.deepcopy(cell.original.metadata), **stamp(cell.shown)}}
        if cell.original.cell_type == "code":
            cells.append(nbformat.v4.new_code_cell(source, **fields))
            continue
        if cell.role == "text" and "attachments" in cell.original:
            fields["attachments"] = cell.original.attachments
        # A cell's digest ignores the target of an inline link only.
        illustrated = pictures.rewritten(source, embed, inline_only=True)
        cells.append(nbformat.v4.new_markdown_cell(illustrated, **fields))
    metadata = {"kernelspec": _KERNEL, KEY: {"format": FORMAT, "assignment": assignment.name}}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata, nbformat_minor=5)
