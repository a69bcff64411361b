"""`python -m companion.course [SOURCE ...]` redraws expected figures, then rewrites the book's student notebooks."""

import sys
from pathlib import Path

from companion.course.releasing.book import redraw_figures, sources, write_student_notebooks

if __name__ == "__main__":
    if not sources(Path()):
        sys.exit("There are no assignments here. Run this from the root of the repository.")
    for source in map(Path, sys.argv[1:] or sources(Path())):
        redraw_figures(source)
        print(f"redrew the figure of {source}")
    write_student_notebooks(Path())
