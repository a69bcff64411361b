"""Finding the book's sources, in a checkout or inside an installed package."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# Where a wheel keeps them. setup.py puts them there.
INSTALLED = "_book"
_PACKAGE_DATA = ("**/*.py", "py.typed", "*/static/*", "course/*/templates/*")
# A Markdown link, an HTML one, or the file of a directive or of a download.
_LINK = re.compile(r"""(?:\]\(|(?:href|src)="|\{(?:figure|image|include|literalinclude)\} +|<)([\w./-]+\.\w+)""")


def book_root() -> Path:
    """The folder that holds `_config.yml`, `_toc.yml` and `book`."""
    return PACKAGE / INSTALLED if (PACKAGE / INSTALLED).is_dir() else PACKAGE.parent


def pages(root: Path) -> list[Path]:
    """In the order of `_toc.yml`, which is read without a YAML library, since only the `book` extra has one."""
    text = re.sub(r"#.*", "", (root / "_toc.yml").read_text("utf-8"))
    names = re.findall(r"""\b(?:root|file): *["']?([^,}"'\n]+)""", text)
    return [root / f"{name.strip().removesuffix('.md')}.md" for name in names]


def book_files(root: Path) -> list[Path]:
    """The book's own sources, relative to `root`: its pages, their notebooks, and the files that they link to.

    Anything else that lies among them, such as an instructor's solutions, is left out.
    """
    root, found = root.resolve(), set()
    for page in pages(root):
        links = _LINK.findall(page.read_text("utf-8")) if page.is_file() else []
        found |= {page, page.with_suffix(".ipynb"), *((page.parent / link).resolve() for link in links)}
    own = {path for path in {*found, root / "book" / "references.bib"} if path.is_relative_to(root / "book")}
    return [Path("_config.yml"), Path("_toc.yml"), *sorted(path.relative_to(root) for path in own if path.is_file())]


def package_files() -> list[Path]:
    """The package's code and its own data, relative to it."""
    found = (path for pattern in _PACKAGE_DATA for path in PACKAGE.glob(pattern) if path.is_file())
    relative = (path.relative_to(PACKAGE) for path in found)
    return sorted(path for path in relative if INSTALLED not in path.parts and not path.name.startswith("."))
