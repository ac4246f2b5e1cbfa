"""PyTorch's and CuPy's arrays on a CUDA device, recognised without importing either library."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np

from poolsmith.core.dtypes import Array, DType, Shape, element_type
from poolsmith.core.errors import PoolingError
from poolsmith.kernels.layout import Layout

_NO_ROCM = "is on an AMD GPU, where kernels cannot be launched: `poolsmith compile` builds them"


class _Unreadable(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        """Debuggers and error reporters print local variables."""
        return "an array on a GPU"

    __str__ = __repr__


class DeviceArray(ABC):
    """Where an array's elements lie on a GPU. Its library allocates results and owns streams."""

    graphs_keep_memory: ClassVar[bool] = False
    """Whether memory that is freed during a capture stays reserved for the graph."""

    def __init__(self, owner: Any, layout: Layout, address: int, ordinal: int) -> None:
        self.owner = owner
        """The library's own array."""
        self.shape, self.strides, self.dtype = layout
        """As NumPy has them."""
        self.address, self.ordinal = address, ordinal

    @property
    def device(self) -> str:
        return f"cuda:{self.ordinal}"

    @abstractmethod
    def stream(self) -> int:
        """The handle of the library's current stream on this device."""

    @abstractmethod
    def empty(self, layout: Layout) -> Self:
        """A new array of this kind, on this device and that stream. The layout is packed."""

    def unreadable_view(self) -> Array:
        """A NumPy array at these addresses, to ask about overlap. Reading it would crash."""
        interface = {
            "version": 3,
            "data": (self.address or 1, False),  # NumPy refuses the null of an empty array
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Unreadable)

    def __repr__(self) -> str:
        return f"a {type(self.owner).__module__.partition('.')[0]} array on {self.device}"


class TorchArray(DeviceArray):
    graphs_keep_memory = True

    @classmethod
    def of(cls, tensor: Any, name: str) -> Self:
        if sys.modules["torch"].version.hip:
            raise PoolingError(f"{name} {_NO_ROCM}")
        dtype = _numpy_type(tensor.dtype)
        try:
            tensor = tensor.resolve_neg()
            strides: Shape = tuple([step * dtype.itemsize for step in tensor.stride()])
            address = tensor.data_ptr()
        except RuntimeError as error:  # sparse, nested and fake tensors have no such memory
            raise PoolingError(f"{name} ({tensor.dtype}) cannot be pooled: {error}") from error
        if address == tensor.storage_offset() * dtype.itemsize and tensor.numel():
            raise PoolingError(f"{name} has elements, but no memory that holds them")
        return cls(
            tensor, Layout(tuple(tensor.shape), strides, dtype), address, tensor.get_device()
        )

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.ordinal).cuda_stream)

    def empty(self, layout: Layout) -> Self:
        steps = [stride // layout.dtype.itemsize for stride in layout.strides]
        tensor = self.owner.new_empty_strided(layout.shape, steps, dtype=_torch_type(layout.dtype))
        return type(self)(tensor, layout, tensor.data_ptr(), self.ordinal)


@cache
def _numpy_type(dtype: Any) -> DType:
    return element_type(str(dtype).removeprefix("torch."))


@cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class CupyArray(DeviceArray):
    @classmethod
    def of(cls, array: Any, name: str) -> Self:
        if sys.modules["cupy"].cuda.runtime.is_hip:
            raise PoolingError(f"{name} {_NO_ROCM}")
        layout = Layout(array.shape, array.strides, array.dtype)
        return cls(array, layout, array.data.ptr, array.device.id)

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.ordinal).ptr)

    def empty(self, layout: Layout) -> Self:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.ordinal):
            memory = cupy.cuda.alloc(layout.nbytes)
        array = cupy.ndarray(layout.shape, layout.dtype, memory, layout.strides)
        return type(self)(array, layout, memory.ptr, self.ordinal)


def device_array(value: Any, name: str) -> DeviceArray:
    """`value` is a CUDA tensor or a CuPy array."""
    return (TorchArray if hasattr(value, "data_ptr") else CupyArray).of(value, name)


def require_together(arrays: Sequence[Any]) -> None:
    """One kernel runs on one device, and in the order of one library's stream."""
    first = arrays[0]
    for other in arrays[1:]:
        if type(other) is not type(first) or other.device != first.device:
            places = (repr(a) if isinstance(a, DeviceArray) else "one on the CPU" for a in arrays)
            raise PoolingError(
                f"the arrays are {', '.join(dict.fromkeys(places))}: "
                "all must be on one device, and of one library"
            )
