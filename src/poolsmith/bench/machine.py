"""The hardware and the versions that a measurement was made with."""

import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import poolsmith
from poolsmith.kernels.cpu.runtime.caches import sysctl
from poolsmith.kernels.cpu.runtime.cores import usable_cores
from poolsmith.kernels.cpu.runtime.host import host

_PACKAGES = (
    "numpy",
    "llvmlite",
    "torch",
    "onnxruntime",
    "openvino",
    "ai-edge-litert",
    "opencv-python-headless",
    "bottleneck",
    "dask",
    "scikit-image",
)


def hardware() -> dict[str, Any]:
    machine = host()
    return {
        "cpu": _cpu_name(),
        "microarchitecture": machine.cpu,
        "vector_bits": machine.vector_bits,
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"poolsmith": poolsmith.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _cpu_name() -> str:
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
