"""nbgrader's markers, and what a student sees in place of what they enclose."""

import re

from nbformat import NotebookNode

CODE_STUB = "# YOUR CODE HERE\nraise NotImplementedError()"
TEXT_STUB = "YOUR ANSWER HERE"
_MARKER = re.compile(r"(BEGIN|END)[^\S\n]+(SOLUTION|HIDDEN[^\S\n]+TESTS)")


def student_source(cell: NotebookNode) -> str:
    """The cell's text without its solution or its hidden tests."""
    flags = cell.metadata.get("nbgrader", {})
    # A marker that went unnoticed for its spacing would hand out what it encloses.
    source = _MARKER.sub(lambda found: " ".join(found[0].split()), cell.source)
    for region, flag in (("SOLUTION", "solution"), ("HIDDEN TESTS", "grade")):
        if f"BEGIN {region}" in source and not flags.get(flag):
            raise ValueError(f"it has BEGIN {region}, so its nbgrader metadata needs `{flag}: true`.")
    if "BEGIN MARK SCHEME" in source:
        raise ValueError("it has a mark scheme. Put that inside the written answer, with the solution.")
    if flags.get("solution"):
        stub = CODE_STUB if cell.cell_type == "code" else TEXT_STUB
        if "BEGIN SOLUTION" not in source:
            return stub
        source = _replace(source, "SOLUTION", stub)
    return _replace(source, "HIDDEN TESTS", "").rstrip()


def _replace(source: str, region: str, stub: str) -> str:
    lines, inside = [], False
    for line in source.split("\n"):
        if f"BEGIN {region}" in line:
            if inside:
                raise ValueError(f"it has a second BEGIN {region} before END {region}.")
            inside = True
            lines += [line[: len(line) - len(line.lstrip())] + part for part in stub.splitlines()]
        elif f"END {region}" in line:
            if not inside:
                raise ValueError(f"it has END {region} with no BEGIN {region} before it.")
            inside = False
        elif not inside:
            lines.append(line)
    if inside:
        raise ValueError(f"it has BEGIN {region} with no END {region} after it.")
    return "\n".join(lines)
