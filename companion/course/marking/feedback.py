"""A student's feedback page: one file, with no script and nothing fetched."""

import re
from collections.abc import Iterable

from companion.course.marking.rendering import render
from companion.course.record.standing import Standing
from companion.course.source.assignment import Assignment
from companion.course.submissions.answers import Work

_LONGEST_NAME_IN_BYTES = 150
_RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)")


def feedback_page(assignment: Assignment, standing: Standing, work: Work) -> str:
    return render("feedback.html", assignment=assignment, standing=standing, work=work, prompts=prompts(assignment))


def with_marks(old_page: str, standing: Standing) -> str:
    """A page of format 1, whose notebook we do not have, with the marks in place of its score."""
    marks = render("marks.html", standing=standing, itemised=True)
    return re.sub(r'<p class="score">.*?</p>', lambda _: marks, old_page, count=1, flags=re.DOTALL)


def prompts(assignment: Assignment) -> dict[str, str]:
    """For each answer, the text before it, from that text's last heading on."""
    found = {}
    for before, cell in zip([assignment.cells[0], *assignment.cells], assignment.cells, strict=False):
        if cell.role in ("answer", "written"):
            found[cell.id] = re.split(r"(?m)^(?=#+ )", before.shown)[-1].strip() if before.role == "text" else ""
    return found


def page_names(students: Iterable[str]) -> list[str]:
    """File names that are safe and distinct on every system, those that ignore case included."""
    names, taken = [], set()
    for student in students:
        stem = re.sub(r"[^\w-]+", "_", student).strip("_-").encode()[:_LONGEST_NAME_IN_BYTES].decode(errors="ignore")
        name = stem = f"student_{stem}" if not stem or _RESERVED_ON_WINDOWS.fullmatch(stem) else stem
        copy = 1
        while name.casefold() in taken:
            copy += 1
            name = f"{stem}_{copy}"
        taken.add(name.casefold())
        names.append(f"{name}.html")
    return names
