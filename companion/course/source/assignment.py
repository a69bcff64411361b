"""Reading an assignment's source into its questions."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jupytext
import nbformat
from nbformat import NotebookNode

from companion.course._formats import KEY, require_known
from companion.course.checks.blocks import SEEDS
from companion.course.source import pictures, seeding, syntax
from companion.course.source.markers import student_source

Role = Literal["text", "given", "answer", "test", "written", "experiment"]

FIXED_COLUMNS = ("student", "score", "max_score", "status")
_ID = re.compile(r"\w[\w-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Cell:
    id: str
    role: Role
    source: str
    # What the student's notebook has in its place.
    shown: str
    points: float
    original: NotebookNode


@dataclass
class Question:
    answer: Cell
    tests: list[Cell] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.answer.id

    @property
    def points(self) -> float:
        return sum(test.points for test in self.tests) + 0.0

    @property
    def defines(self) -> set[str]:
        """The names that a student must define. The solution's own helpers are not among them."""
        tested = set().union(*(syntax.used_names(test.source) for test in self.tests))
        return syntax.bound_names(self.answer.source) & tested


@dataclass(frozen=True)
class Assignment:
    name: str
    title: str
    path: Path
    # The file's text, with the pictures of its model answers in it, so that a copy needs no other file.
    text: str
    seed: int
    numbers: dict[str, str]
    cells: list[Cell]
    questions: list[Question]

    @property
    def max_score(self) -> float:
        """What the tests can award. Written answers come on top."""
        return sum(question.points for question in self.questions) + 0.0

    @property
    def answer_names(self) -> set[str]:
        return set().union(*(question.defines for question in self.questions))

    @property
    def given_names(self) -> set[str]:
        return set().union(*(syntax.bound_names(cell.source) for cell in self.with_role("given"))) - self.answer_names

    def with_role(self, *roles: Role) -> list[Cell]:
        return [cell for cell in self.cells if cell.role in roles]


def read_source(path: Path, seed: int = 0) -> Assignment:
    if not 0 <= seed < SEEDS:
        raise ValueError(f"--seed must be a whole number from 0 to {SEEDS - 1}, got {seed}.")
    if not path.is_file() or path.suffix.lower() not in (".md", ".ipynb"):
        raise ValueError(f"SOURCE must be an assignment's .md or .ipynb file, and {path} is not one.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            f"SOURCE {path} is not text in UTF-8. Save it again, and choose the encoding UTF-8 in your editor."
        ) from None
    is_myst = path.suffix.lower() == ".md"
    try:
        notebook = jupytext.reads(text.lstrip(), fmt="md:myst" if is_myst else "ipynb")
    except Exception as error:  # Each parser below jupytext has errors of its own.
        raise ValueError(f"SOURCE {path} cannot be read as a notebook: {error}") from error
    plain = [cell.source for cell in notebook.cells]
    for cell in notebook.cells:
        cell.source = _with_pictures(cell, path.parent)
    illustrated = [cell.source for cell in notebook.cells]
    if illustrated != plain:
        text = _replaced_in_turn(text, plain, illustrated) if is_myst else nbformat.writes(notebook)
    try:
        return _assignment(notebook, path, text, seed)
    except ValueError as error:
        raise ValueError(f"SOURCE {path}: {error}") from error


def _replaced_in_turn(text: str, old: list[str], new: list[str]) -> str:
    """Each passage is looked for below the one before it, since two cells may hold the same words."""
    done = ""
    for before, after in zip(old, new, strict=True):
        if before and before in text:
            above, _, text = text.partition(before)
            done += above + after
    return done + text


def _with_pictures(cell: NotebookNode, folder: Path) -> str:
    """A model answer with its files and attachments as data URLs. Any other cell is as it was."""
    flags = cell.metadata.get("nbgrader")
    if cell.cell_type == "code" or not (isinstance(flags, dict) and flags.get("solution")):
        return cell.source

    def embedded(alt: str, target: str) -> str:
        file = pictures.file_of(target, folder)
        attached = pictures.in_bundle(cell.get("attachments", {}).get(pictures.attachment_of(target), {}))
        url = pictures.from_file(file) if file else next(iter(attached), pictures.from_url(target))
        return url and f"![{alt}]({url})"

    return pictures.rewritten(cell.source, embedded)


def _assignment(notebook: NotebookNode, path: Path, text: str, seed: int) -> Assignment:
    settings = notebook.metadata.get(KEY, {})
    if not isinstance(settings, dict) or not isinstance(settings.get("numbers", {}), dict):
        raise ValueError(f"`{KEY}` and its `numbers` must be mappings, as in `{KEY}: {{format: 1}}`.")
    require_known(settings, "it")
    if unknown := set(settings) - {"format", "assignment", "numbers"}:
        raise ValueError(f"`{KEY}` takes `format`, `assignment` and `numbers`, but not {sorted(map(str, unknown))}.")
    name = settings.get("assignment", re.sub(r"\W+", "-", path.stem).strip("-"))
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,99}", name)):
        raise ValueError(f"`assignment` must be a name of letters, digits, - and _, got {name!r}.")
    numbers = {
        key: _set_number(notebook, name, key, limits, seed) for key, limits in settings.get("numbers", {}).items()
    }
    if seed and not numbers and "unseen" not in text:
        raise ValueError("--seed would change nothing, since it lists no `numbers` and never calls `course.unseen`.")

    cells = []
    for position, original in enumerate(notebook.cells, 1):
        try:
            cells.append(_cell(original, position))
        except ValueError as error:
            raise ValueError(f"cell {position}, which starts {original.source[:40]!r}: {error}") from error
    ids = [*FIXED_COLUMNS, *(cell.id for cell in cells)]
    if repeated := [id for id in ids if ids.count(id) > 1]:
        raise ValueError(f"the grade_id {repeated[0]!r} is used twice, or is one of {FIXED_COLUMNS}. Rename it.")
    headings = (re.search(r"^# (.+)", cell.source, re.MULTILINE) for cell in cells if cell.role == "text")
    title = next((found[1].strip() for found in headings if found), name)
    return Assignment(name, title, path, text, seed, numbers, cells, _questions(cells))


def _set_number(notebook: NotebookNode, assignment: str, name: Any, limits: Any, seed: int) -> str:
    value, line = seeding.draw(assignment, str(name), limits, seed), seeding.assignment_line(str(name))
    for cell in notebook.cells:
        if cell.cell_type == "code" and (found := line.search(cell.source)):
            written = str(value) if seed else found[2]
            cell.source = line.sub(rf"\g<1>{written}", cell.source, count=1)
            return written
    raise ValueError(f"`numbers` lists {name}, so a code cell needs a line such as `{name} = {value}`.")


def _cell(original: NotebookNode, position: int) -> Cell:
    flags = original.metadata.get("nbgrader", {})
    if not isinstance(flags, dict):
        raise ValueError("its nbgrader metadata must be a mapping.")
    is_code, graded, solved = original.cell_type == "code", bool(flags.get("grade")), bool(flags.get("solution"))
    if flags.get("task") or (graded and solved if is_code else graded != solved):
        raise ValueError("a code cell may have `solution` or `grade`, a written answer has both, and none has `task`.")
    role: Role = "written" if graded else "text"
    if is_code:
        plain: Role = "experiment" if "experiment" in original.metadata.get("tags", []) else "given"
        role = "test" if graded else "answer" if solved else plain
        if not syntax.parse(original.source):
            raise ValueError("it has a syntax error.")
    id = flags.get("grade_id", "" if graded or solved else f"cell--{position}")
    if not (isinstance(id, str) and _ID.fullmatch(id)):
        raise ValueError(f"it needs a grade_id of up to 64 letters, digits, - and _, got {id!r}.")
    points = flags.get("points") if graded else 0
    if not (isinstance(points, int | float) and math.isfinite(points) and points >= 0):
        raise ValueError(f"it needs `points`, a number that is not negative, got {points!r}.")
    return Cell(id, role, original.source, student_source(original), float(points), original)


def _questions(cells: list[Cell]) -> list[Question]:
    questions: list[Question] = []
    for cell in cells:
        if cell.role == "answer":
            questions.append(Question(cell))
        elif cell.role == "test":
            if not questions:
                raise ValueError(f"the test {cell.id} comes before any answer. Move it below the one that it tests.")
            questions[-1].tests.append(cell)
    if not questions:
        raise ValueError("it has no question. Give a code cell the nbgrader metadata `solution: true`.")
    for question in questions:
        if not question.defines:
            raise ValueError(f"the answer {question.name} must be followed by a test that uses a name that it defines.")
        if question.answer.source.strip() == question.answer.shown.strip() or (
            "BEGIN SOLUTION" not in question.answer.source and "YOUR CODE HERE" in question.answer.source
        ):
            raise ValueError(f"the answer {question.name} has no solution. Is this a student's notebook?")
    return questions
