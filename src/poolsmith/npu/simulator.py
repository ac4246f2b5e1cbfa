"""Runs commands on byte arrays, and stops at the first that a chip would get wrong.

It knows nothing of the pool being computed, and uses neither the kernels nor the reference.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType
from poolsmith.npu import arithmetic, bounds, idealised, legality
from poolsmith.npu.bounds import SimulationError
from poolsmith.npu.chip import Chip
from poolsmith.npu.commands import (
    ELEMENTS,
    Command,
    Compute,
    Local,
    PoolCommand,
    Transfer,
    Wait,
    sources,
)


class Rules(NamedTuple):
    """Which commands there are, and what they compute."""

    check_transfer: Callable[[Transfer, Chip, int], None]
    check_compute: Callable[[Compute, Chip], None]
    result: Callable[..., Array | int]
    streaming: bool
    """Whether commands come in buffers of limited length, and write while they still read."""


RULES = {
    "chip": Rules(legality.check_transfer, legality.check_compute, arithmetic.result, True),
    "version 1": Rules(bounds.check_transfer, bounds.check_compute, idealised.result, False),
}

# A command's number with its engine's sign marks each local byte that it touches.
_DMA, _COMPUTE = 1, -1


class Simulator:
    """One chip's global and local memory, and who has touched each byte."""

    def __init__(self, chip: Chip, global_bytes: int, rules: Rules) -> None:
        self._chip, self._rules = chip, rules
        self._global = np.zeros(global_bytes, np.uint8)
        self._global_written = np.zeros(global_bytes, bool)
        self._local = np.zeros(chip.lanes * chip.lane_bytes, np.uint8)
        self._marks = np.zeros(self._local.size, np.int32)  # 0 until the byte is written
        self._number = self._last_wait = self._in_buffer = 0
        self._legal: set[Compute] = set()
        self._views: dict[Local, tuple[list[Array], list[Array]]] = {}

    def write(self, address: int, array: Array) -> None:
        """Put an array into global memory, as the host would."""
        span = self._host_span(address, array.nbytes)
        self._global[span] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._global_written[span] = True

    def read(self, address: int, shape: tuple[int, ...], dtype: DType) -> Array:
        result = np.empty(shape, dtype)
        span = self._host_span(address, result.nbytes)
        if not self._global_written[span].all():
            first = address + self._global_written[span].argmin()
            raise SimulationError(f"the result has bytes never written, from G{first:#010x}")
        result.reshape(-1).view(np.uint8)[:] = self._global[span]
        return result

    def execute(self, commands: Iterable[Command]) -> None:
        with np.errstate(all="ignore"):
            for command in commands:
                self._number += 1
                try:
                    if isinstance(command, Wait):
                        self._wait(command)
                        continue
                    self._count()
                    if isinstance(command, Transfer):
                        self._transfer(command)
                    else:
                        self._compute(command)
                except SimulationError as error:
                    where = f"command {self._number} ({command.op})"
                    raise SimulationError(f"{where}: {error}") from None

    def _host_span(self, address: int, size: int) -> slice:
        if not 0 <= address <= self._global.size - size:
            raise SimulationError(
                f"access out of bounds: {size} bytes at {address} of global memory, "
                f"which has {self._global.size}"
            )
        return slice(address, address + size)

    def _transfer(self, command: Transfer) -> None:
        self._rules.check_transfer(command, self._chip, self._global.size)
        local, loading = command.local, command.op == "load"
        start, (n, c, h) = command.memory.address, command.memory.strides
        shape = (*local.shape[:3], local.shape[3] * local.itemsize)
        for near, channels in zip(
            self._touch(local, _DMA, reading=not loading), self._parts(local), strict=True
        ):
            first, groups, lanes = channels
            place = (shape[0], groups, lanes, *shape[2:]), start + first * c
            strides = (n, c * self._chip.lanes, c, h, 1)
            far = _strided(self._global, *place, strides).view(near.dtype)
            written = _strided(self._global_written, *place, strides)
            if not loading:
                far[...], written[...] = near, True
            elif written.all():
                near[...] = far
            else:
                raise SimulationError(f"read of bytes never written, in {command.memory}")

    def _wait(self, command: Wait) -> None:
        self._last_wait = self._number
        if command.op == "yield":
            self._marks[:], self._in_buffer = 0, 0

    def _count(self) -> None:
        self._in_buffer += 1
        if self._rules.streaming and self._in_buffer > self._chip.limits.commands:
            raise SimulationError(
                f"a command buffer holds {self._chip.limits.commands} commands: "
                "a yield must come sooner"
            )

    def _compute(self, command: Compute) -> None:
        if command not in self._legal:
            self._rules.check_compute(command, self._chip)
            if self._rules.streaming:
                self._check_overlap(command)
            self._legal.add(command)
        parts = len(self._parts(command.target))
        operands: list[list[Any]] = [
            self._touch(source, _COMPUTE, reading=not _clears(command))
            if isinstance(source, Local)
            else [np.array(source).astype(_constant_type(command.target))] * parts
            for source in sources(command)
        ]
        targets = self._touch(command.target, _COMPUTE, reading=False)
        for target, *values in zip(targets, *operands, strict=True):
            target[...] = self._rules.result(command, *values)

    def _check_overlap(self, command: Compute) -> None:
        """Only an element-wise result may replace a source, and only element for element."""
        target = command.target
        for source in sources(command):
            if not isinstance(source, Local):
                continue
            places = {(x.address, x.itemsize, x.strides) for x in (source, target)}
            if len(places) == 1 and not isinstance(command, PoolCommand):
                continue
            pairs = itertools.product(self._view(source)[0], self._view(target)[0])
            if any(np.shares_memory(*pair) for pair in pairs):
                raise SimulationError(f"{target} would overwrite {source} while it is read")

    def _touch(self, operand: Local, engine: int, reading: bool) -> list[Array]:
        """The operand's elements, part by part, once this engine may use them."""
        if operand not in self._views:
            self._views[operand] = self._view(operand)
        elements, marks = self._views[operand]
        for mark in marks:
            other = -mark.min() if engine == _DMA else mark.max()
            if other > self._last_wait:
                raise SimulationError(
                    f"a DMA and a compute touch the same bytes with no wait between them: "
                    f"this and command {other}, in {operand}"
                )
            if reading and not mark.all():
                raise SimulationError(f"read of bytes never written, in {operand}")
            mark[...] = engine * self._number
        return elements

    def _parts(self, operand: Local) -> list[tuple[int, int, int]]:
        """First channel, groups and lanes: of the channels that fill every lane, then the rest."""
        lanes = self._chip.lanes
        groups, rest = divmod(operand.shape[1], lanes)
        return [part for part in ((0, groups, lanes), (groups * lanes, 1, rest)) if all(part[1:])]

    def _view(self, operand: Local) -> tuple[list[Array], list[Array]]:
        """Each part's (n, group, lane, h, w) elements, and views that cover their bytes' marks."""
        (n, _, h, w), size = operand.shape, operand.itemsize
        strides = (*operand.strides[:2], self._chip.lane_bytes, *operand.strides[2:])
        elements, marks = [], []
        for first, groups, lanes in self._parts(operand):
            shape = (n, groups, lanes, h, w)
            start = operand.address + first // self._chip.lanes * strides[1]
            elements.append(np.ndarray(shape, ELEMENTS[operand.dtype], self._local, start, strides))
            once = tuple(length if step else 1 for length, step in zip(shape, strides, strict=True))
            cells = _strided(self._marks, (*once, size), start, (*strides, 1))
            # NumPy is slow along a short last axis that it cannot merge with the one before.
            marks += [cells] if strides[-1] == size else list(np.moveaxis(cells, -1, 0))
        return elements, marks


def _strided(base: Array, shape: tuple[int, ...], start: int, steps: tuple[int, ...]) -> Array:
    size = base.itemsize
    return np.ndarray(shape, base.dtype, base, start * size, [step * size for step in steps])


def _constant_type(target: Local) -> DType:
    return ELEMENTS["bfloat16" if target.dtype == "bfloat16" else "int16"]


def _clears(command: Compute) -> bool:
    """The least of any byte and 0 is 0, so this may read bytes that were never written."""
    return command.op == "min" and command.target.dtype == "uint8" and command.b == 0
