"""A Jupyter kernel with limits on time and memory, which leaves no process behind."""

import asyncio
import contextlib
import inspect
import json
import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from companion.course.running import runtime, stand_ins

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_START = 300
_SECONDS_TO_DIE = 0.02
# A Unix socket's path holds about 100 bytes.
_LONGEST_SOCKET_FOLDER = 80
# Several kernels share the machine, and a grade should not depend on its accelerator.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
_INSTALL = """
def _install(sources, position):
    import sys, types
    for name, source in sources.items():
        module = sys.modules[name] = types.ModuleType(name)
        exec(source, module.__dict__)
    module.call = module.Runtime(get_ipython(), position).call
_install({!r}, {!r})
del _install
"""

# We report a dead kernel ourselves, in the student's row.
_QUIET = logging.getLogger(__name__)
_QUIET.disabled = True


@dataclass(frozen=True)
class Limits:
    """What one cell or one test may use."""

    seconds: float = 60.0
    gigabytes: float = 2.0


class Report(NamedTuple):
    problem: str = ""
    message: str = ""
    output: str = ""
    # The statements of a student's cell that failed, each as its number, a problem and a message.
    failures: Sequence[Sequence[Any]] = ()
    # What the method returned.
    value: Any = None


class Stopped(Exception):
    """The kernel is gone. The first argument says why: "time", "memory" or "died"."""


class _ReportsOnly(NotebookClient):
    """Drops all other output as it arrives, so that a flood cannot fill the grader's memory."""

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: Any) -> None:
        if runtime.REPORT in msg["content"].get("data", {}):
            outs[:] = [nbformat.v4.output_from_msg(msg)]

    def handle_comm_msg(self, outs: Any, msg: Any, cell_index: Any) -> None:
        pass


class Kernel:
    """Call `start`, and whatever happens `stop`."""

    def __init__(self, seed: int, *, grading: bool = True) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="grade-", ignore_cleanup_errors=True)
        self._grading = grading
        self._processes: set[psutil.Process] = set()
        folder = Path(self._folder.name)
        self._position = folder / "position"
        self._environment = {
            **os.environ,
            **_ENVIRONMENT,
            "COMPANION_SEED": str(seed),
            "IPYTHONDIR": str(folder / "ipython"),
            "MPLBACKEND": "agg" if grading else "module://matplotlib_inline.backend_inline",
        }
        # Sockets in a private folder cannot collide, as the ports of kernels that start together do.
        private = os.name == "posix" and len(bytes(folder)) < _LONGEST_SOCKET_FOLDER
        self._manager = AsyncKernelManager(
            # With no folders to search, the only kernel is that of this interpreter.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=str(folder / "kernel.json"),
            log=_QUIET,
            **({"transport": "ipc", "ip": str(folder / "socket")} if private else {}),
        )
        self._client = (_ReportsOnly if grading else NotebookClient)(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()]),
            km=self._manager,
            allow_errors=True,
            record_timing=False,
            startup_timeout=_SECONDS_TO_START,
            # On a busy machine the default would drop a report that is merely late.
            iopub_timeout=_SECONDS_TO_START,
            extra_arguments=["--IPKernelApp.capture_fd_output=False"],
            log=_QUIET,
        )

    async def start(self) -> None:
        work = Path(self._folder.name, "work")
        work.mkdir()
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            await self._client.async_start_new_kernel(cwd=str(work), env=self._environment, **silent)
            await self._client.async_start_new_kernel_client()
        except RuntimeError as error:
            raise OSError(
                f"a Jupyter kernel would not start ({error}). Try `python -m ipykernel` to see why."
            ) from error
        self._process = psutil.Process(self._pid())
        if self._grading:
            modules = {stand_ins.__name__: stand_ins, "_grading": runtime}
            sources = {name: inspect.getsource(module) for name, module in modules.items()}
            await self.execute(_INSTALL.format(sources, str(self._position)), Limits(_SECONDS_TO_START, float("inf")))

    async def call(self, method: str, limits: Limits, **arguments: Any) -> Report:
        """Call a method of the runtime in the kernel."""
        request = json.dumps([method, arguments])
        outputs = await self.execute(f"await __import__('_grading').call({request!r})", limits)
        if not outputs:
            raise Stopped("died")
        return Report(**json.loads(outputs[0].data[runtime.REPORT]["json"]))

    def position(self) -> tuple[int, float]:
        """The number of the student's statement that was begun last, or -1, and for how many seconds it has run."""
        try:
            return int(self._position.read_text()), time.time() - self._position.stat().st_mtime
        except (OSError, ValueError):
            return -1, 0.0

    async def execute(self, source: str, limits: Limits) -> list[NotebookNode]:
        cell = nbformat.v4.new_code_cell(source)
        running = asyncio.ensure_future(self._client.async_execute_cell(cell, 0, store_history=False))
        deadline = time.monotonic() + limits.seconds
        try:
            while not (await asyncio.wait([running], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                if self._bytes_in_use() > limits.gigabytes * 1e9:
                    raise Stopped("memory")
                if time.monotonic() > deadline:
                    raise Stopped("time")
            running.result()
        except DeadKernelError:
            raise Stopped("died") from None
        finally:
            if not running.done():
                # nbclient tidies up its own tasks when it finds the kernel dead, and not when it is cancelled.
                self._kill()
                await asyncio.wait([running], timeout=10)
                if not running.cancel():
                    running.exception()
        return cell.outputs

    async def stop(self) -> None:
        self._kill()
        try:
            if self._client.kc is not None:
                self._client.kc.stop_channels()
            if self._manager.has_kernel:
                # The manager would wait a tenth of a second for a process that is gone far sooner.
                await asyncio.sleep(_SECONDS_TO_DIE)
                await self._manager.shutdown_kernel(now=True)
        finally:
            self._folder.cleanup()

    def _pid(self) -> int | None:
        return getattr(self._manager.provisioner, "pid", None)

    def _bytes_in_use(self) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            self._processes.update(family)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    total += process.memory_info().rss
        return total

    def _kill(self) -> None:
        if hasattr(self, "_process"):
            self._bytes_in_use()
        # The kernel leads a process group. Children that left the group were noted as we watched the memory.
        if (pid := self._pid()) and hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine. A termination or a closed terminal unwinds it as Ctrl-C does, so that its kernels stop."""

    async def main() -> T:
        task = asyncio.ensure_future(work)
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                with contextlib.suppress(NotImplementedError, RuntimeError):
                    asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
