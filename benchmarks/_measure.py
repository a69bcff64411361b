"""Timing a call, and timing and weighing a fresh process."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

Row = tuple[str, str, str]

ROOT = Path(__file__).parents[1]

# The kernel's own record of this process. getrusage would include the parent's size at the fork.
_REPORT = """
import time
print(time.process_time())
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: list[str]


def median_seconds(*calls: Callable[[], Any], repeats: int = 5) -> list[float]:
    """Warm times. The calls take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times]


def cold(script: str, python: str = sys.executable) -> Cost:
    """Times and peak memory of a script in a new interpreter, imports included. Linux only."""
    start = time.perf_counter()
    result = subprocess.run(
        [python, "-"], input=script + _REPORT, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    )
    *output, cpu, kilobytes = result.stdout.splitlines()
    return Cost(time.perf_counter() - start, float(cpu), int(kilobytes) * 1024 / 1e9, output)
