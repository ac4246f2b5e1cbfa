"""An operation bound to the layouts of arrays on one NVIDIA GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Operation, Unpool
from poolsmith.kernels import store
from poolsmith.kernels.gpu import driver, machines
from poolsmith.kernels.gpu.arrays import DeviceArray, require_together
from poolsmith.kernels.gpu.plan import plan
from poolsmith.kernels.gpu.program import blocks
from poolsmith.kernels.layout import Layout, fresh_outputs, require_shapes

_STEM = "poolsmith"
_captured: list[DeviceArray] = []
"""Scratch memory that graphs write at each replay. Nothing tells when a graph is destroyed."""


def prepare(
    operation: Operation, inputs: Sequence[Any], out: Sequence[Any] | None
) -> Callable[..., tuple[Any, ...]]:
    """See `kernels.prepare`."""
    return _Runner(operation, inputs, out)


class _Runner:
    """`(*inputs, *out) -> outputs`, queued on the current stream of the arrays' library."""

    def __init__(
        self, operation: Operation, inputs: Sequence[Any], out: Sequence[Any] | None
    ) -> None:
        require_together([*inputs, *(out or ())])
        sources = [Layout.of(array) for array in inputs]
        targets = [Layout.of(a) for a in out] if out else fresh_outputs(operation, sources[0])
        require_shapes(operation, [*sources, *targets])
        self._operation, self._layouts = operation, (*sources, *targets)
        self._fresh = [] if out else targets
        self._device = driver.device(inputs[0].ordinal)
        self._programs = {True: plan(operation, self._layouts)}
        self._functions: dict[bool, list[tuple[Any, int]]] = {}

    def __call__(self, *arrays: DeviceArray) -> tuple[DeviceArray, ...]:
        require_together(arrays)
        first = arrays[0]
        arrays += tuple(map(first.empty, self._fresh))
        aligned = _is_aligned(arrays)
        if aligned not in self._programs:
            self._programs[aligned] = plan(self._operation, self._layouts, aligned)
        program, stream = self._programs[aligned], first.stream()
        # Freed memory is reused only in stream order, so only a graph's scratch outlives a call.
        room = Layout((program.scratch_bytes,), (1,), np.dtype("uint8"))
        scratch = first.empty(room) if program.scratch_bytes else None
        addresses = (*[array.address for array in arrays], scratch.address if scratch else 0)
        with self._device:
            if scratch and not first.graphs_keep_memory and self._device.is_capturing(stream):
                _captured.append(scratch)
            for done, (function, count) in enumerate(self._loaded(aligned)):
                if done == program.checked_after:
                    self._refuse_bad_index(addresses[-1], stream)
                self._device.launch(function, count, addresses, stream)
        return arrays[len(self._operation.inputs) :]

    def _loaded(self, aligned: bool) -> list[tuple[Any, int]]:
        """Each kernel's function, with the blocks to launch it on."""
        if aligned not in self._functions:
            program, machine = self._programs[aligned], self._device.machine

            def build() -> bytes:
                return machines.assembly(machine, program.module(machine, _STEM)).encode()

            functions = []
            if program.kernels:
                ptx = store.compiled((program, machine), build)
                functions = self._device.load(ptx, program.names(_STEM))
            self._functions[aligned] = [*zip(functions, map(blocks, program.kernels), strict=True)]
        return self._functions[aligned]

    def _refuse_bad_index(self, address: int, stream: int) -> None:
        assert isinstance(self._operation, Unpool)
        if self._device.is_capturing(stream):
            return
        if index := self._device.read_word(address, stream):
            negative = self._layouts[1].dtype.kind == "i" and index >= 2**63
            index -= 2**64 * negative
            if refusal := self._operation.out_of_range(index, index):
                raise refusal


def _is_aligned(arrays: Sequence[DeviceArray]) -> bool:
    """Whether all start on a whole vector. A slice may not, though its layout is the same."""
    if not any(array.address % machines.VECTOR_BYTES for array in arrays):
        return True
    if any(array.address % array.dtype.itemsize for array in arrays):
        raise PoolingError("an array is not aligned to its elements, as a GPU needs: copy it")
    return False
