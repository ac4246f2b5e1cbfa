"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # cgroups 2, and 1


def usable_cores() -> int:
    """Those that it may run on, or as many as a container's CPU quota pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    for folder in _control_groups():
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no limit is spelt "max", or -1
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups() -> Iterator[Path]:
    """This process's, and all above them. A container may see its own as the root."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                yield from (_GROUPS / controllers / part for part in (group, *group.parents))
