"""Users' arrays as NumPy views, and results as the user's kind of array."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy import ndarray

from poolsmith.core.dtypes import Array, DType, Shape, element_type, is_bfloat16
from poolsmith.core.errors import PoolingError
from poolsmith.kernels.cpu.runtime.memory import memory_at

_DLPACK_HOST = (1, 3, 11)  # the CPU's memory, and the same pinned for CUDA or for ROCm
_MOST_AXES = 64
_OVERLAP_EFFORT = 100_000
# For each package's classes, the module of `api` that pools them and keeps what they carry.
_CARRIERS = {
    ("numpy", "MaskedArray"): "masked",
    ("netCDF4", "Variable"): "masked",
    ("xarray", "DataArray"): "labelled",
    ("xarray", "Dataset"): "labelled",
    ("pandas", "Series"): "tables",
    ("pandas", "DataFrame"): "tables",
    ("astropy", "Quantity"): "quantities",
    ("pint", "PlainQuantity"): "quantities",
}
# Attributes by which any other kind shows that its numbers alone do not say what it means.
_MORE_THAN_NUMBERS = {
    **dict.fromkeys(("mask", "get_mask"), "a mask"),
    **dict.fromkeys(("unit", "units"), "units"),
    **dict.fromkeys(("null_count", "isna"), "missing values"),
    "dims": "named dimensions",
}


def is_instance(value: object, module: str, name: str) -> bool:
    """Recognise a framework's type without importing the framework."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_dask_array(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def carrier_kind(value: object) -> str | None:
    """The module of `api` that pools this array, if it carries more than numbers."""
    return _carrier_kind(cast(Any, type(value)))


@lru_cache(maxsize=256)
def _carrier_kind(kind: Any) -> str | None:
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    found = next((_CARRIERS[base] for base in bases if base in _CARRIERS), None)
    # A subclass may carry still more: astropy's columns and quantities can have both.
    has_both = hasattr(kind, "mask") and hasattr(kind, "unit")
    return None if has_both else found


def _refuse_carrier(value: Any, name: str) -> None:
    """Wherever only its numbers would be read."""
    said = [what for key, what in _MORE_THAN_NUMBERS.items() if _states(value, key)]
    if carrier_kind(value) or said:
        kind = "masked array" if is_instance(value, "numpy.ma", "MaskedArray") else None
        raise PoolingError(
            f"{name} is a {kind or type(value).__name__}, and this call would lose "
            f"{' and '.join(dict.fromkeys(said)) or 'what it carries'}: pass its plain numbers, "
            "with nodata for any that are missing"
        )


def _states(value: Any, key: str) -> bool:
    if key == "dims" and is_instance(value, "h5py", "Dataset"):  # each has these, unnamed
        return False
    return getattr(value, key, None) is not None


def type_name(dtype: Any) -> Any:
    """The name of another library's element type; anything else as it is."""
    if is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    return dtype.name if is_instance(dtype, "tensorflow", "DType") else dtype


def not_lazy(name: str) -> PoolingError:
    return PoolingError(
        f"{name} holds a Dask collection, which this call would have to compute. What runs lazily "
        "is the forward pass of a pool on one Dask array, DataArray or Dataset. "
        "For anything else, call compute() first"
    )


def as_array(value: Any, name: str, gpu: bool = False) -> Array:
    """A view of `value` wherever it has memory to view. `gpu` lets that be a `DeviceArray`."""
    if type(value) is np.ndarray:
        return value
    if is_instance(value, "torch", "Tensor") and not hasattr(value, "get_mask"):
        return from_torch(value, name, gpu)
    if is_instance(value, "jax.core", "Tracer"):
        raise PoolingError(
            f"JAX is tracing {name}, as in jax.jit, jax.grad or jax.vmap, so it has no values yet: "
            "pool outside the transformation, or through jax.pure_callback"
        )
    if gpu and is_instance(value, "cupy", "ndarray"):
        return _on_gpu(value, name)
    _refuse_within(value, name)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        if not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        if (device := value.__dlpack_device__()[0]) in _DLPACK_HOST:
            # NumPy's DLPack has no bfloat16, but JAX and TensorFlow convert it themselves.
            is_foreign = getattr(getattr(value, "dtype", None), "name", None) == "bfloat16"
            return np.asarray(value) if is_foreign else np.from_dlpack(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise PoolingError(f"{name} cannot be read as an array: {error}") from error
    raise PoolingError(f"{name} is on DLPack device type {int(device)}: it must be on the CPU")


def is_host_tensor(value: Any) -> bool:
    """Whether it is an ordinary tensor of PyTorch's, on the CPU."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value.is_cpu


def like(template: object, result: Array) -> Any:
    """`result` as the same kind of array as `template`, without a copy."""
    if not isinstance(result, np.ndarray):
        return result.owner  # a GPU's result is made by the template's own library
    return to_torch(result) if is_instance(template, "torch", "Tensor") else result


def to_torch(result: Array) -> Any:
    torch = sys.modules["torch"]
    if result.itemsize == 2 and is_bfloat16(result.dtype):
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def as_outputs(out: Any, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """Views of `out`, one array or a pair, once it is known that they can be written."""
    arrays: list[Array] = []
    for value in out if isinstance(out, tuple | list) and out else (out,):
        if not hasattr(value, "__dlpack__") and not is_dask_array(value):
            raise PoolingError(f"out has type {type(value).__name__}: it must be an array")
        if is_instance(value, "torch", "Tensor") and value.is_neg():
            raise PoolingError("out is a lazily negated view: it must hold its own values")
        array = as_array(value, "out", gpu=not isinstance(inputs[0], np.ndarray))
        place, *others = map(_place, (array, *inputs, *arrays))
        if not place.flags.writeable:
            raise PoolingError("out is read-only: it must be writable")
        if _overlaps_itself(place):
            raise PoolingError(f"out has strides {array.strides}: its cells must not overlap")
        if any(_overlap(place, other) for other in others):
            raise PoolingError("out overlaps an input or another output: it needs its own memory")
        arrays.append(array)
    return tuple(arrays)


def announce_write(out: Any) -> None:
    """Tell autograd, which may have saved a tensor's old values for some gradient."""
    for value in out if isinstance(out, tuple | list) else (out,):
        if is_instance(value, "torch", "Tensor"):
            sys.modules["torch"].autograd.graph.increment_version(value)


def _on_gpu(value: Any, name: str) -> Array:
    """It has only what describing a call and `kernels.prepare` read of an array."""
    from poolsmith.kernels.gpu.arrays import device_array

    return cast(Array, device_array(value, name))


def _place(array: Any) -> Array:
    """An array at the same addresses, to be compared and never read."""
    return array if isinstance(array, np.ndarray) else array.unreadable_view()


def _refuse_within(value: Any, name: str, depth: int = 0) -> None:
    """What `np.asarray` would strip or compute: a carrier, a Dask graph, or a list of either."""
    if isinstance(value, list | tuple):
        if depth < _MOST_AXES and not set(map(type, value)) <= {int, float, bool}:
            for entry in value:
                _refuse_within(entry, name if depth else f"an entry of {name}", depth + 1)
    elif hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        raise not_lazy(name)
    elif type(value) is not np.ndarray and not isinstance(value, np.generic):
        _refuse_carrier(value, name)


def from_torch(tensor: Any, name: str, gpu: bool = False) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        raise PoolingError(
            f"{name} requires a gradient, which this call would lose: "
            f"use poolsmith.torch, or pass {name}.detach()"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise PoolingError(
            f"{name} has a forward-mode tangent, which this call would lose: use poolsmith.torch"
        )
    if tracer := _tracer(torch, tensor):
        raise PoolingError(
            f"{tracer} is tracing {name}, and would record this call's result as a constant: "
            "use poolsmith.torch"
        )
    if not tensor.is_cpu:
        if gpu and tensor.is_cuda:
            return _on_gpu(tensor, name)
        places = "the CPU or a CUDA device" if gpu else "the CPU"
        raise PoolingError(f"{name} is on device {tensor.device}: it must be on {places}")
    try:
        return _view_of(tensor.resolve_neg() if tensor.is_neg() else tensor)
    except (TypeError, RuntimeError) as error:
        raise PoolingError(f"{name} ({tensor.dtype}) cannot be pooled: {error}") from error


def _tracer(torch: Any, tensor: Any) -> str | None:
    if torch.overrides.has_torch_function_unary(tensor):  # a quick test for any mode
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if proxies and proxies.get_proxy_mode():
            return "torch.export or make_fx"
    return "torch.jit" if torch.jit.is_tracing() else None


@lru_cache(maxsize=256)
def _in_bytes(torch_dtype: Any, steps: Shape) -> tuple[DType, int, Shape]:
    """A tensor's element, its size, and the strides."""
    dtype = element_type(type_name(torch_dtype))
    return dtype, dtype.itemsize, tuple([step * dtype.itemsize for step in steps])


def _view_of(tensor: Any) -> Array:
    """`Tensor.numpy` would mark the tensor as never to be resized, and has no bfloat16."""
    (dtype, size, strides), address = _in_bytes(tensor.dtype, tensor.stride()), tensor.data_ptr()
    if address == tensor.storage_offset() * size and tensor.numel():  # an offset from null
        raise RuntimeError("it has elements, but no memory that holds them")
    memory = memory_at(address or size)  # NumPy refuses the null of an empty tensor
    memory.owner = tensor
    return ndarray(tensor.shape, dtype, memory, 0, strides)


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False
