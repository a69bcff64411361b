"""Releasing an assignment: running its solution, then writing what students and the instructor need."""

import base64
import io
from pathlib import Path

from PIL import Image

from companion.course._files import require_folder, write_whole
from companion.course.releasing.gradescope import write_autograder
from companion.course.releasing.key import with_numbers
from companion.course.releasing.notebooks import as_text, solution_notebook, student_notebook
from companion.course.running.kernel import Limits
from companion.course.running.solution import Outputs, run_solution
from companion.course.source.assignment import Assignment
from companion.publish.setup_cell import setup_source
from companion.publish.wheel import write_wheel

_WIDEST_FIGURE = 900


def release(assignment: Assignment, out: Path) -> list[Path]:
    require_folder(out)
    student = out / "student" / f"{assignment.name}.ipynb"
    solution = out / "instructor" / f"{assignment.name}-solution.ipynb"
    autograder = out / "instructor" / f"{assignment.name}-gradescope.zip"
    if assignment.path.resolve() in (student.resolve(), solution.resolve()):
        raise ValueError(f"releasing into {out} would overwrite SOURCE. Choose another OUT.")
    setup = setup_source()
    outputs, values = run_solution(assignment)
    figures = drawn_figures(assignment, outputs)
    solved = solution_notebook(assignment, setup, figures)
    written = {cell.id for cell in assignment.with_role("written")}
    for cell in solved.cells:
        if cell.id in written:
            cell.source = with_numbers(cell.source, values)
        if cell.id in outputs:
            cell.outputs = outputs[cell.id]
    write_whole(student, as_text(student_notebook(assignment, setup, figures)))
    write_whole(solution, as_text(solved))
    write_autograder(assignment, Limits(), autograder)
    return [student, write_wheel(student.parent), solution, autograder]


def drawn_figures(assignment: Assignment, outputs: Outputs) -> list[bytes]:
    bundles = (output.get("data", {}) for cell in assignment.with_role("experiment") for output in outputs[cell.id])
    return [_compact(base64.b64decode(bundle["image/png"])) for bundle in bundles if "image/png" in bundle]


def _compact(png: bytes) -> bytes:
    """The figure goes into a Markdown cell as text, so it should be short."""
    picture = Image.open(io.BytesIO(png)).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    flat.thumbnail((_WIDEST_FIGURE, flat.height), Image.Resampling.LANCZOS)
    packed = io.BytesIO()
    flat.quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(packed, "png", optimize=True)
    return packed.getvalue()
