"""Finding a kernel's code: in memory, then on disk, and last by compiling it."""

import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from llvmlite import binding

from poolsmith.core.cache import BoundedCache
from poolsmith.kernels import store
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.runtime.background import background
from poolsmith.kernels.cpu.runtime.loader import Emission, Loaded
from poolsmith.kernels.cpu.runtime.source import Source, Variant, Work, build_module
from poolsmith.kernels.keys import key_of

_NO_COLLECTION = 1_000_003  # as the collector's threshold: more objects than any kernel's IR has


class Kernel(Loaded):
    def __init__(self, code: bytes, machine: Machine) -> None:
        super().__init__(code, machine)
        self.start = self.address("work")


kernels: BoundedCache[Hashable, Kernel] = BoundedCache(512)
# Not llvmlite's lock: its holder waits for a thread, where the collector may free an LLVM object.
_foreground = threading.RLock()


class Request:
    """One variant of a source's kernel. Only a specialised one depends on the work's numbers."""

    def __init__(self, source: Source, machine: Machine, work: Work, variant: Variant) -> None:
        self._arguments = source, machine, work, variant
        self._machine = machine
        sizes = work if variant == "specialised" else None
        self._identity = type(source), source, machine, variant, sizes

    def in_memory(self) -> Kernel | None:
        return kernels.get(self._identity)

    def on_disk(self) -> Kernel | None:
        code = store.load(key_of(self._identity))
        return None if code is None else self._loaded(code)

    def now(self, along_with: "Request | None" = None) -> Kernel:
        """If this has to be compiled, then so is `along_with`, on another core meanwhile."""
        with _foreground:  # of several threads that want one kernel, only the first compiles it
            if kernel := self.in_memory() or self.on_disk():
                return kernel
            if along_with is None:
                return self._compiled(_no_pause)
            emission = Emission(self._parsed(_no_pause), self._machine)
            with _meanwhile(emission.run):
                along_with._compiled(_no_pause)
            return self._stored(emission.code())

    def in_background(self) -> Kernel:
        """For a job of the background thread: this holds no lock for long, nor the GIL."""
        return self.in_memory() or self.on_disk() or self._compiled(background.pause)

    def _compiled(self, pause: Callable[[], None]) -> Kernel:
        emission = Emission(self._parsed(pause), self._machine)
        emission.run()
        return self._stored(emission.code())

    def _stored(self, code: bytes) -> Kernel:
        kernel = self._loaded(code)
        store.save(key_of(self._identity), code)
        return kernel

    def _loaded(self, code: bytes) -> Kernel:
        return kernels.add(self._identity, Kernel(code, self._machine))

    def _parsed(self, pause: Callable[[], None]) -> binding.ModuleRef:
        with _collector_deferred():
            module = build_module(*self._arguments, pause)
            blocks = [block for function in module.functions for block in function.blocks]
            instructions = [step for block in blocks for step in block.instructions]
            for instruction in instructions:
                str(instruction)  # it keeps its text, so the whole module then prints quickly
                pause()
            parsed = self._machine.parse(module)
            for part in (*blocks, *instructions):
                vars(part).clear()  # with its cycles broken, the IR leaves the collector no work
                pause()
            del instructions
        return parsed


def _no_pause() -> None:
    pass


@contextmanager
def _meanwhile(job: Callable[[], None]) -> Iterator[None]:
    thread = threading.Thread(target=job, name="poolsmith", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # the system has no thread to spare
        job()
    try:
        yield
    finally:
        if thread.is_alive():
            thread.join()


_usual_threshold = gc.get_threshold()[0]


@contextmanager
def _collector_deferred() -> Iterator[None]:
    """Building IR would bring on full collections, which stop all threads for tens of ms."""
    global _usual_threshold
    if (threshold := gc.get_threshold()[0]) not in (0, _NO_COLLECTION):
        _usual_threshold = threshold
        gc.set_threshold(_NO_COLLECTION)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _NO_COLLECTION:  # unless the program has since set its own
            gc.set_threshold(_usual_threshold)


if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM's inner locks, held, from a thread that it does not have.
    # Registered after the loader's, these run first: a compile under way needs llvmlite's lock.
    os.register_at_fork(
        before=_foreground.acquire,
        after_in_parent=_foreground.release,
        after_in_child=_foreground.release,
    )
    os.register_at_fork(
        before=background.hold,
        after_in_parent=background.release,
        after_in_child=background.release_in_child,
    )
