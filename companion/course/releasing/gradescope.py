"""The Gradescope autograder: writing its zip, and what its `run_autograder` runs."""

import asyncio
import contextlib
import dataclasses
import io
import json
import sys
import tempfile
import time
import zipfile
from functools import partial
from importlib import resources
from importlib.metadata import version
from pathlib import Path

from companion.course._files import write_whole
from companion.course.running.kernel import Limits, run_to_end
from companion.course.running.scoring import Result, mark_work, require_full_marks
from companion.course.source.assignment import Assignment, read_source
from companion.course.submissions.answers import Work, find_work
from companion.course.submissions.collecting import collect
from companion.course.submissions.reading import read_notebook
from companion.publish.wheel import write_wheel

# The autograder gets the instructor's versions of these, so that both give the same grades.
_PINNED = ("jax", "jaxlib", "numpy", "scipy")
# Gradescope's default. It gives 0 to a run that takes longer.
_MINUTES = 10
# The rest is for starting Python and stopping the kernel, on half a CPU.
_SHARE_OF_THE_TIME = 0.9


def write_autograder(assignment: Assignment, limits: Limits, path: Path) -> None:
    source = f"{assignment.name}{assignment.path.suffix.lower()}"
    settings = {"source": source, "seed": assignment.seed, "limits": dataclasses.asdict(limits), "minutes": _MINUTES}
    scripts = resources.files("companion.course.releasing") / "templates"
    contents = {name: (scripts / name).read_text("utf-8").encode() for name in ("setup.sh", "run_autograder")}
    with tempfile.TemporaryDirectory() as folder:
        wheel = write_wheel(Path(folder))
        contents[wheel.name] = wheel.read_bytes()
    contents |= {
        f"assignment/{source}": assignment.text.encode(),
        "settings.json": json.dumps(settings, indent=1).encode(),
        "python-version.txt": f"{sys.version_info.major}.{sys.version_info.minor}\n".encode(),
        "constraints.txt": "".join(f"{name}=={version(name).split('+')[0]}\n" for name in _PINNED).encode(),
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"#!") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    write_whole(path, packed.getvalue())


def run_autograder(root: Path) -> None:
    """The results are rewritten after every test, so they are on disk whenever the run ends."""
    settings = json.loads((root / "source" / "settings.json").read_bytes())
    deadline = time.monotonic() + 60 * settings["minutes"] * _SHARE_OF_THE_TIME
    assignment = read_source(root / "source" / "assignment" / settings["source"], settings["seed"])
    results = _Results(assignment, root / "results" / "results.json")
    works = _read(assignment, root / "submission", results)
    run_to_end(_mark(assignment, works, Limits(**settings["limits"]), deadline, results))


class _Results:
    """The file that Gradescope reads. Of several notebooks, it holds the one that scores highest."""

    def __init__(self, assignment: Assignment, path: Path) -> None:
        self._assignment, self._path = assignment, path
        self._results: dict[str, Result] = {}
        self._remarks: list[str] = []

    @property
    def score(self) -> float:
        return max((result.score for result in self._results.values()), default=0.0)

    def remark(self, text: str) -> None:
        self._remarks.append(text)
        self._write()

    def record(self, name: str, work: Work, result: Result) -> None:
        self._results[name] = Result(result.marks, [*result.notes, *work.notes])
        self._write()

    def _write(self) -> None:
        lines, tests = list(self._remarks), []
        if self._results:
            name, result = max(self._results.items(), key=lambda entry: entry[1].score)
            if len(self._results) > 1:
                lines.append(f"Of {len(self._results)} notebooks, {name} scored highest and counts.")
            lines.append(f"Status: {'; '.join(result.notes) or 'ok'}")
            tests = [
                {
                    "name": question.name,
                    "score": mark.points,
                    "max_score": question.points,
                    "output": mark.message,
                    # The messages give away the hidden inputs.
                    "visibility": "after_published",
                }
                for question, mark in zip(self._assignment.questions, result.marks, strict=True)
            ]
        # Gradescope may show the overall output as HTML.
        output = "\n".join(lines).replace("<", "‹").replace(">", "›")
        write_whole(self._path, json.dumps({"score": self.score, "output": output, "tests": tests}, indent=1))


def _read(assignment: Assignment, folder: Path, results: _Results) -> dict[str, Work]:
    """The work in each notebook, that with the most answers first."""
    works = {}
    with collect(folder, assignment.name) as (submissions, _):
        for submission in submissions:
            try:
                works[submission.path] = find_work(assignment, read_notebook(submission.read()))
            except ValueError as error:
                results.remark(f"{submission.path}: {error}")
    if not works:
        results.remark("No notebook could be graded. Upload this assignment's .ipynb file.")
    answers = {name: len({answer for step in work.steps for answer in step.answers}) for name, work in works.items()}
    return {name: works[name] for name in sorted(works, key=lambda name: -answers[name])}


async def _mark(
    assignment: Assignment, works: dict[str, Work], limits: Limits, deadline: float, results: _Results
) -> None:
    try:
        for position, (name, work) in enumerate(works.items(), 1):
            seconds = (deadline - time.monotonic()) / (1 if position == len(works) else 2)
            record = partial(results.record, name, work)
            record(await mark_work(assignment, work, limits, seconds, record))
            if results.score == assignment.max_score:
                return
        # Only a lost point raises the question of whether the fault is ours.
        if works:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(require_full_marks(assignment, limits), deadline - time.monotonic())
    except (ValueError, OSError) as error:
        # Only instructors see what is printed, and it may give away hidden inputs.
        print(error)
        results.remark("The autograder is at fault, so this score may be too low. Please tell your instructor.")


if __name__ == "__main__":
    run_autograder(Path(sys.argv[1]))
