"""The time and the peak memory of a job from file to file."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from poolsmith.core.errors import PoolingError

# Each job runs in a fresh process. On Linux getrusage would report its parent's peak too.
SCRIPT = """
import json, os, re, sys, time
threads = int(os.environ["POOLSMITH_NUM_THREADS"])
if hasattr(os, "sched_setaffinity"):  # codecs have threads of their own
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
{imports}
start = time.perf_counter()
{job}
seconds = time.perf_counter() - start
if sys.platform == "linux":
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
elif sys.platform == "win32":
    import psutil  # it comes with Dask
    peak = psutil.Process().memory_info().peak_wset
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps(dict(seconds=seconds, peak=peak)))
"""
_IMPORTS = """
import {}, poolsmith.files.run.job, poolsmith.files.pyramid.job
from poolsmith.cli.main import main"""


def command(imports: str) -> str:
    """A script that runs poolsmith's command line, once these modules are imported too."""
    job = "try: main(sys.argv[1:])\nexcept SystemExit as stop: stop.code and sys.exit(stop.code)"
    return SCRIPT.format(imports=_IMPORTS.format(imports), job=job)


def settle(path: Path) -> None:
    """Or the first job to run would share the disk with the writing of its input."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def measured(script: str, words: list[Any], threads: int, job: str) -> dict[str, float]:
    child = subprocess.run(
        [sys.executable, "-c", script, *map(str, words)],
        env={**os.environ, "POOLSMITH_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise PoolingError(f"{job} failed: {reason}")
    return dict(json.loads(child.stdout.splitlines()[-1]))
