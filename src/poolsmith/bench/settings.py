"""What a suite is told, and how it reports its progress."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rich.progress import Progress

from poolsmith.bench.timing import Effort
from poolsmith.core import checks
from poolsmith.core.errors import NoExactAnswerError, PoolingError, unknown
from poolsmith.kernels.cpu.runtime.cores import usable_cores

_Item = TypeVar("_Item")


class WrongValuesError(NoExactAnswerError):
    """poolsmith's own result is wrong, so its speed means nothing."""


@dataclass(frozen=True)
class Settings:
    """poolsmith already runs on `threads` when a suite starts; the suite tells its peers."""

    threads: int = 1
    only: Sequence[str] = ()
    """Names or shell patterns of the workloads to run. Empty means all."""
    effort: Effort = field(default_factory=Effort)
    progress: Progress | None = None
    """Never refreshed from a thread, which would compete with the contestants."""
    seed: int = 0
    """Of a suite that draws its jobs."""

    def __post_init__(self) -> None:
        cores = usable_cores()
        if checks.integer("threads", self.threads) > cores:
            raise PoolingError(
                f"threads={self.threads}: must be at most the {cores} usable cores, "
                "or the contestants' threads would only be timed waiting for each other"
            )
        checks.integer("seed", self.seed, 0)
        checks.integer("rounds", self.effort.rounds)

    def pick(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that were asked for, in their own order."""
        names = list(names)
        for pattern in self.only:
            if not fnmatch.filter(names, pattern):
                raise unknown("workload", pattern, names)
        return [n for n in names if any(fnmatch.fnmatch(n, p) for p in self.only or ["*"])]

    def track(self, items: Sequence[_Item]) -> Iterator[_Item]:
        """The items, with a progress bar that shows each one's `str` while it is worked on."""
        if self.progress is None:
            yield from items
            return
        task = self.progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            self.progress.update(task, description=str(item), completed=done, refresh=True)
            yield item
        self.progress.remove_task(task)
