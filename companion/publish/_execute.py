"""Running the chapters that are not in the cache, several at once. MyST-NB would run them one by one."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count
from pathlib import Path
from time import perf_counter

from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from sphinx.errors import SphinxError
from sphinx.util import logging

from companion.notebook import STATIC_VARIABLE
from companion.publish._outputs import Outputs, read_chapter
from companion.publish.workers import quick_environment, take_cores

# A chapter may take 2 GB.
_MOST_AT_ONCE = 4
_LOG = logging.getLogger(__name__)


class ChapterFailed(SphinxError):
    category = "A chapter failed"


def executed(chapters: list[Path], build: Path, timeout: int) -> dict[Path, NotebookNode]:
    """Each chapter with its outputs, which are also left in the cache for MyST-NB to find."""
    outputs = Outputs(build)
    notebooks = {chapter: notebook for chapter in chapters if (notebook := outputs.find(chapter))}
    # The last chapters are the slowest, so they start first.
    missing = [chapter for chapter in reversed(chapters) if chapter not in notebooks]
    at_once = max(1, min(os.cpu_count() or 1, _MOST_AT_ONCE, len(missing)))
    _LOG.info(f"running {len(missing)} of {len(chapters)} notebooks, {at_once} at a time; the rest are cached")
    environment = os.environ | (quick_environment() if missing else {})
    workers, failures = count(), []
    with ThreadPoolExecutor(at_once, initializer=lambda: take_cores(next(workers), at_once)) as pool:
        runs = {
            pool.submit(_run, chapter, environment | chapter_environment(chapter, build), timeout): chapter
            for chapter in missing
        }
        try:
            for done, run in enumerate(as_completed(runs), 1):
                chapter = runs[run]
                name = f"[{done}/{len(runs)}] {chapter.parent.name}/{chapter.name}"
                try:
                    notebooks[chapter], seconds = run.result()
                except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
                    _LOG.info(f"{name} failed")
                    failures.append(f"{chapter}: {error}")
                    continue
                _LOG.info(f"{name} ran in {seconds:.0f} s")
                outputs.keep(chapter, notebooks[chapter])
        finally:
            pool.shutdown(cancel_futures=True)
    if failures:
        raise ChapterFailed("\n".join(failures))
    return {chapter: notebooks[chapter] for chapter in chapters}


def chapter_environment(chapter: Path, build: Path) -> dict[str, str]:
    """What a kernel needs for its outputs to go on a page."""
    return {
        STATIC_VARIABLE: "1",
        "TQDM_DISABLE": "1",
        # Each chapter keeps its compiled code in a folder of its own, since JAX does not lock its files.
        "JAX_COMPILATION_CACHE_DIR": str(build / "compiled" / chapter.parent.name / chapter.stem),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # On some Intel processors XLA logs two false errors for each program that it loads. Real ones are raised.
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }


def _run(chapter: Path, environment: dict[str, str], timeout: int) -> tuple[NotebookNode, float]:
    start = perf_counter()
    notebook = NotebookClient(
        read_chapter(chapter),
        timeout=timeout,
        record_timing=False,
        # On Python 3.14 a gentle stop fills the terminal with warnings of leaked semaphores.
        shutdown_kernel="immediate",
        # Python's warnings reach the page and fail the build. What the compiler logs stays in the terminal.
        extra_arguments=["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=ERROR"],
    ).execute(cwd=str(chapter.parent), env=environment)
    return notebook, perf_counter() - start
