"""Settings for processes that run side by side and spend their time compiling: the chapters, and the tests."""

import os
import subprocess
import sys
from functools import cache

# Compiling is half of the time, and XLA's older code generator does it a third sooner.
_QUICK_FLAGS = (
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_optimization_level=1",
)


@cache
def quick_environment() -> dict[str, str]:
    """The user's own `XLA_FLAGS` come after ours, and so win."""
    flags = [*filter(_is_known, _QUICK_FLAGS), os.environ.get("XLA_FLAGS", "")]
    return {
        "XLA_FLAGS": " ".join(flags).strip(),
        # Its idle threads spin, and would take a core from another process.
        "OPENBLAS_NUM_THREADS": "1",
        # Otherwise the first process would take most of a GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def take_cores(worker: int, workers: int) -> None:
    """Keep this thread, and whatever it starts, to its own share of the cores. That saves a fifth."""
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= workers:
        os.sched_setaffinity(0, cores[worker::workers])


def _is_known(flag: str) -> bool:
    """XLA's flags come and go, and it stops the process at one that it does not know."""
    trial = [sys.executable, "-c", "import jax; jax.devices()"]
    settings = os.environ | {"XLA_FLAGS": flag, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(trial, env=settings, capture_output=True).returncode == 0
