"""The sizes of this processor's caches."""

from pathlib import Path

from poolsmith.kernels.codegen.machine import Caches

_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")


def detected_caches() -> Caches:
    """What Linux lists: first-level data, instructions, then the outer levels. Else the default."""
    try:
        lines = [path.read_text() for path in sorted(_FOLDER.glob("index*/size"))]
        first, _, *outer = (int(line.strip().removesuffix("K")) << 10 for line in lines)
        return Caches(first, outer[0], outer[-1])
    except (OSError, ValueError, IndexError):
        return Caches()
