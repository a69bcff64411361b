"""Rewriting every generated notebook of a checkout. `make notebooks` runs this module."""

import sys
from pathlib import Path

from companion.course.releasing.book import student_notebooks, write_student_notebooks
from companion.publish.export import edited_notebooks, write_notebooks


def regenerate(root: Path) -> None:
    write_notebooks(root)
    write_student_notebooks(root)


def require_no_work_in_notebooks(root: Path) -> None:
    # A student's notebook does not show whether it was edited or is out of date.
    students = [
        path for path, text in student_notebooks(root).items() if path.exists() and path.read_text("utf-8") != text
    ]
    if changed := edited_notebooks(root) + students:
        raise ValueError(
            f"{changed[0]} differs from what its source gives and may hold your work, so nothing was written. "
            f"Move it elsewhere, or add --force to overwrite the {len(changed)} that differ."
        )


if __name__ == "__main__":
    if edited := edited_notebooks(Path.cwd()):
        sys.exit(f"{edited[0]} has been edited, so nothing was written. Put the change in its .md, and delete it.")
    regenerate(Path.cwd())
