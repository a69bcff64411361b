"""Running the chapters that are not in the cache, several at once. MyST-NB would run them one by one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from time import perf_counter

from jupyter_cache import get_cache
from jupyter_cache.base import CacheBundleIn
from myst_nb.core.read import read_myst_markdown_notebook
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from sphinx.errors import SphinxError
from sphinx.util import logging

from companion.notebook import STATIC_VARIABLE

# A chapter may take 2 GB.
_MOST_AT_ONCE = 4
# Compiling is half of the chapters' time, and XLA's older code generator does it a third sooner.
_QUICK_COMPILER = (
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=1"
)
_LOG = logging.getLogger(__name__)


class ChapterFailed(SphinxError):
    category = "A chapter failed"


def executed(chapters: list[Path], cache_folder: Path, compiled: Path, timeout: int) -> dict[Path, NotebookNode]:
    """Each chapter with its outputs, which are also left in the cache for MyST-NB to find."""
    cache = get_cache(cache_folder)
    sources = {chapter: read_myst_markdown_notebook(chapter.read_text("utf-8")) for chapter in chapters}

    def is_cached(chapter: Path) -> bool:
        try:
            cache.match_cache_notebook(sources[chapter])
        except KeyError:
            return False
        return True

    # The last chapters are the slowest, so they start first.
    missing = [chapter for chapter in reversed(chapters) if not is_cached(chapter)]
    failures, at_once = [], max(1, min(os.cpu_count() or 1, _MOST_AT_ONCE, len(missing)))
    _LOG.info(f"running {len(missing)} of {len(chapters)} notebooks, {at_once} at a time; the rest are cached")
    flags = _compiler_flags() if missing else ""
    with ThreadPoolExecutor(at_once, initializer=_take_cores, initargs=(iter(range(at_once)), at_once)) as pool:
        runs = {pool.submit(_run, sources[chapter], chapter, compiled, flags, timeout): chapter for chapter in missing}
        try:
            for count, run in enumerate(as_completed(runs), 1):
                chapter = runs[run]
                name = f"[{count}/{len(runs)}] {chapter.parent.name}/{chapter.name}"
                try:
                    seconds = run.result()
                except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
                    _LOG.info(f"{name} failed")
                    failures.append(f"{chapter}: {error}")
                    continue
                _LOG.info(f"{name} ran in {seconds:.0f} s")
                bundle = CacheBundleIn(sources[chapter], str(chapter), data={"execution_seconds": seconds})
                cache.cache_notebook_bundle(bundle, check_validity=False, overwrite=True)
        finally:
            pool.shutdown(cancel_futures=True)
    if failures:
        raise ChapterFailed("\n".join(failures))
    return {chapter: cache.merge_match_into_notebook(source)[1] for chapter, source in sources.items()}


def _take_cores(turns: Iterator[int], workers: int) -> None:
    """Keep this thread, and the chapters that it starts, to its own share of the cores. That saves a fifth."""
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= workers:
        os.sched_setaffinity(0, cores[next(turns) :: workers])


def _compiler_flags() -> str:
    """The user's flags, after ours if this XLA still has them. It stops the process at a flag that it does not know."""
    own, trial = os.environ.get("XLA_FLAGS", ""), [sys.executable, "-c", "import jax; jax.devices()"]
    settings = os.environ | {"XLA_FLAGS": _QUICK_COMPILER, "JAX_PLATFORMS": "cpu"}
    return own if subprocess.run(trial, env=settings, capture_output=True).returncode else f"{_QUICK_COMPILER} {own}"


def _run(notebook: NotebookNode, chapter: Path, compiled: Path, flags: str, timeout: int) -> float:
    settings = {
        "XLA_FLAGS": flags.strip(),
        # Each chapter keeps its compiled code in a folder of its own, since JAX does not lock its files.
        "JAX_COMPILATION_CACHE_DIR": str(compiled / chapter.parent.name / chapter.stem),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # On some Intel processors XLA logs two false errors for each program that it loads. Real ones are raised.
        "TF_CPP_MIN_LOG_LEVEL": "3",
        STATIC_VARIABLE: "1",
        "TQDM_DISABLE": "1",
        # Its idle threads spin, and would take a core from another chapter.
        "OPENBLAS_NUM_THREADS": "1",
        # Otherwise the first of several chapters would take most of a GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    start = perf_counter()
    NotebookClient(
        notebook,
        timeout=timeout,
        record_timing=False,
        # Python's warnings reach the page and fail the build. What the compiler logs stays in the terminal.
        extra_arguments=["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=ERROR"],
    ).execute(cwd=str(chapter.parent), env=os.environ | settings)
    return perf_counter() - start
