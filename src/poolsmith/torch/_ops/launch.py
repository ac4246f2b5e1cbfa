"""Running a kernel on tensors: on their own memory, and on PyTorch's own threads or stream."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolsmith import kernels
from poolsmith.core.dtypes import DTYPE_NAMES, Array, element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, Operation
from poolsmith.core.pool import Spec
from poolsmith.core.regions import RegionsGradient
from poolsmith.kernels.cpu.runner import launch_of
from poolsmith.kernels.cpu.runtime.memory import memory_at
from poolsmith.kernels.gpu.arrays import TorchArray
from poolsmith.kernels.layout import Layout
from poolsmith.torch._private import NATIVE_LIBRARY, suggest_memory_format

_DTYPES: dict[torch.dtype, str] = {getattr(torch, name): name for name in DTYPE_NAMES}

_MAPPED_BYTES = 32 << 20  # glibc maps such a block afresh each time
_MADV_HUGEPAGE = 14


def spec_of(shape: Sequence[int], dtype: torch.dtype) -> Spec:
    if dtype not in _DTYPES:
        raise PoolingError(f"dtype {dtype} cannot be pooled")
    return Spec(tuple(shape), element_type(_DTYPES[dtype]))


def is_channels_last(x: Tensor, rank: int) -> bool:
    """Whether PyTorch takes `x`, with `rank` pooled axes, for a channels-last batch."""
    if x.dim() != rank + 2 or x.stride(1) > x.stride(-1):  # spares most calls the slow, full rule
        return False
    if rank == 1:  # it pools a signal as an image of one row
        batch, channel, step = x.stride()
        return (
            channel > 0 and channel * x.shape[1] <= step != channel and step * x.shape[2] <= batch
        )
    return suggest_memory_format(x) != torch.contiguous_format


def empty(x: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    """A new tensor on the device of `x`."""
    if channels_last and len(shape) == 3:
        return torch.empty_permuted(shape, (0, 2, 1), dtype=dtype, device=x.device)
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    order = last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=order)


class TensorLaunch:
    """An operation, prepared for tensors with the device, shapes, strides and types of `inputs`."""

    def __init__(self, operation: Operation, inputs: Sequence[Tensor], channels_last: bool) -> None:
        # A gradient here never reads x, so x is not kept for it: the first input stands in.
        unread = operation.inputs[:1] if isinstance(operation, Gradient | RegionsGradient) else ()
        found = (*unread, *(spec_of(t.shape, t.dtype) for t in inputs))
        if found != operation.inputs:
            raise PoolingError(f"the inputs are {found}: they must be {operation.inputs}")
        outputs = [
            empty(inputs[0], shape, getattr(torch, dtype.name), channels_last)
            for shape, dtype in operation.outputs
        ]
        self._outputs = [(tuple(y.shape), y.stride(), y.dtype) for y in outputs]
        self._view = _cpu_view if inputs[0].is_cpu else _gpu_view
        self._unread = len(unread)
        self._layouts = [Layout(shape, (0,) * len(shape), dtype) for shape, dtype in unread]
        self._layouts += map(_layout_of, (*inputs, *outputs))
        arrays: list[Any] = [*self._arrays(inputs, outputs)]
        sources, targets = arrays[: -len(outputs)], arrays[-len(outputs) :]
        self._run = kernels.prepare(operation, sources, targets, fresh=True)
        self._launch = None if unread else launch_of(self._run)
        self._may_share = self._launch is None or self._launch.may_share
        self._is_large = (
            sys.platform == "linux" and outputs[0].is_cpu and outputs[0].nbytes >= _MAPPED_BYTES
        )
        # Naming a dtype is a fifth of the time that allocating takes.
        self._alike = (
            self._outputs[0][:2] if [y.dtype for y in outputs] == [inputs[0].dtype] else ()
        )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        new = inputs[0].new_empty_strided
        if self._alike:
            outputs = [new(*self._alike)]
        else:
            outputs = [new(shape, strides, dtype=dtype) for shape, strides, dtype in self._outputs]
        if self._is_large:
            for output in outputs:
                _ask_for_huge_pages(output)
        run: Callable[..., object]
        arrays: Iterator[Any]
        if self._launch:
            run, arrays = self._launch, map(_address, (*inputs, *outputs))
        else:
            run, arrays = self._run, self._arrays(inputs, outputs)
        if self._may_share:
            with kernels.threading_as(torch.get_num_threads(), _launcher):
                run(*arrays)
        else:
            run(*arrays)
        return outputs

    def _arrays(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[object]:
        return map(self._view, (*inputs[: self._unread], *inputs, *outputs), self._layouts)


def signature(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """All that a launch depends on, of its inputs."""
    return [(t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]


def _layout_of(tensor: Tensor) -> Layout:
    shape, dtype = spec_of(tensor.shape, tensor.dtype)
    return Layout(shape, tuple(step * dtype.itemsize for step in tensor.stride()), dtype)


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise RuntimeError("the tensor has elements, but its storage has been freed")
    return address


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """As NumPy does: faults on small pages take longer than a pool. A refusal is harmless."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = ctypes.c_size_t(tensor.nbytes - 2 * mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, _MADV_HUGEPAGE)


def _cpu_view(tensor: Tensor, layout: Layout) -> Array:
    """An array that is valid only while the caller holds `tensor`."""
    shape, strides, dtype = layout
    return np.ndarray(shape, dtype, memory_at(_address(tensor)), 0, strides)


def _gpu_view(tensor: Tensor, layout: Layout) -> TorchArray:
    return TorchArray(tensor, layout, _address(tensor), tensor.get_device())


def _find_launcher() -> int | None:
    """The address of the function that starts PyTorch's OpenMP team, if it has one."""
    if "parallel backend: OpenMP" in torch.__config__.parallel_info():
        # In the linker's order: a preloaded runtime replaces the one that PyTorch ships.
        for library in (None, NATIVE_LIBRARY):
            with suppress(AttributeError, OSError, TypeError):
                return ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value
    return None


def _leave_team() -> None:
    """A forked child has none of the team's threads, and GNU OpenMP would wait for them."""
    global _launcher
    _launcher = None


_launcher = _find_launcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)
