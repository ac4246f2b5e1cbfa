"""Local threads or a Dask cluster, with a progress bar."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console

from poolsmith import kernels
from poolsmith.core.errors import PoolingError, import_extra

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Workers:
    """When a method returns or raises, no local thread is writing."""

    client: Any
    """None for local threads."""
    expect: Callable[[int], None]
    """Adds so many tasks to the bar."""
    advance: Callable[[], None]

    def compute(self, lazy: Any) -> None:
        """Run a Dask collection for its effects."""
        if self.client:
            with self._on_cluster() as distributed:
                futures = distributed.futures_of(self.client.persist(lazy))
                self.expect(len(futures))
                self._wait(distributed, futures)
            return
        counter = import_extra("dask.callbacks", "dask").Callback(
            start_state=lambda _, s: self.expect(len(s["ready"]) + len(s["waiting"])),
            posttask=lambda *_: self.advance(),
        )
        # Dask's own pool would go on writing after an error or Ctrl-C; this one is waited for.
        with ThreadPoolExecutor(kernels.get_num_threads()) as threads, counter:
            import_extra("dask", "dask").compute(lazy, scheduler="threads", pool=threads)

    def each(self, task: Callable[[Any], None], items: Sequence[Any], most_threads: int) -> None:
        """Run independent tasks. Each advances the bar by one."""
        self.expect(len(items))
        if self.client:
            with self._on_cluster() as distributed:
                self._wait(distributed, self.client.map(task, items, pure=False))
            return
        threads = ThreadPoolExecutor(min(kernels.get_num_threads(), most_threads))
        try:
            for _ in threads.map(task, items):
                self.advance()
        finally:
            threads.shutdown(cancel_futures=True)

    def _wait(self, distributed: Any, futures: Sequence[Any]) -> None:
        for future in distributed.as_completed(futures, loop=self.client.loop):
            if future.status != "finished":
                future.result()
            self.advance()

    @contextmanager
    def _on_cluster(self) -> Iterator[Any]:
        address = self.client.scheduler.address
        try:
            yield import_extra("distributed", "dask")
        except PoolingError:
            raise
        except Exception as error:  # a lost scheduler, or workers that keep dying
            if self.client.status != "running":
                lost = f"lost the connection to the Dask scheduler at {address}"
                raise PoolingError(lost) from error
            raise PoolingError(
                f"the run failed on the cluster at {address}: {type(error).__name__}: {error}"
            ) from error


def compute_here(lazy: Any) -> None:
    """On local threads, and without a bar."""
    Workers(None, lambda _: None, lambda: None).compute(lazy)


@contextmanager
def started(scheduler: str | None, console: Console) -> Iterator[Workers]:
    with (
        _progress(console) as (expect, advance),
        nullcontext() if scheduler is None else _client(scheduler) as client,
    ):
        if client and not client.nthreads():
            console.print("The cluster has no workers yet: waiting for one.")
        yield Workers(client, expect, advance)


@contextmanager
def _progress(console: Console) -> Iterator[tuple[Callable[[int], None], Callable[[], None]]]:
    """A live bar on a terminal. In a log it is one line, and only after success."""
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("Pooling", total=None)

    def expect(count: int) -> None:
        bar.update(task, total=(bar.tasks[0].total or 0) + count)

    with bar if console.is_interactive else nullcontext():
        yield expect, partial(bar.advance, task)
    console.print(bar.get_renderable())


@contextmanager
def _client(address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", "dask")
    # Its many logs repeat, with tracebacks, what the refusals below say in a line.
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise PoolingError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
        with client:
            yield client
    finally:
        logging.disable(disabled)
