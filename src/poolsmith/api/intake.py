"""Users' arrays as NumPy views, and results as the user's kind of array."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from poolsmith.core.dtypes import Array, element_type, is_bfloat16
from poolsmith.core.errors import PoolingError

_DLPACK_HOST = (1, 3, 11)  # the CPU's memory, and the same pinned for CUDA or for ROCm
_MOST_AXES = 64
_OVERLAP_EFFORT = 100_000


def is_instance(value: object, module: str, name: str) -> bool:
    """Recognise a framework's type without importing the framework."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_dask_array(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def type_name(dtype: Any) -> Any:
    """The name of another library's element type; anything else as it is."""
    if is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    return dtype.name if is_instance(dtype, "tensorflow", "DType") else dtype


def not_lazy(name: str) -> PoolingError:
    return PoolingError(
        f"{name} holds a Dask collection, which this call would have to compute. What runs lazily "
        "is the forward pass of a pool on one Dask array; "
        "a DataArray needs its dimensions' names in axis. For anything else, call compute() first"
    )


def as_array(value: Any, name: str, gpu: bool = False) -> Array:
    """A view of `value` wherever it has memory to view. `gpu` lets that be a `DeviceArray`."""
    if is_instance(value, "numpy.ma", "MaskedArray"):
        raise PoolingError(
            f"{name} is a masked array, whose mask would be ignored: "
            f"pass {name}.filled(value), with nodata=value to leave those cells out"
        )
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_instance(value, "torch", "Tensor"):
        return _from_torch(value, name, gpu)
    if is_instance(value, "xarray", "Dataset"):
        raise PoolingError(f"{name} is a Dataset: pool its variables, as with {name}.map(...)")
    if is_instance(value, "jax.core", "Tracer"):
        raise PoolingError(
            f"JAX is tracing {name}, as in jax.jit, jax.grad or jax.vmap, so it has no values yet: "
            "pool outside the transformation, or through jax.pure_callback"
        )
    if gpu and is_instance(value, "cupy", "ndarray"):
        return _on_gpu(value, name)
    if "dask" in sys.modules and _holds_graph(value):
        raise not_lazy(name)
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


def like(template: object, result: Array) -> Any:
    """`result` as the same kind of array as `template`, without a copy."""
    if not isinstance(result, np.ndarray):
        return result.owner  # a GPU's result is made by the template's own library
    if not is_instance(template, "torch", "Tensor"):
        return result
    torch = sys.modules["torch"]
    if is_bfloat16(result.dtype):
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


def _holds_graph(value: Any, depth: int = 0) -> bool:
    """Whether `np.asarray` would compute Dask graphs: a collection, a wrapper or a list of them."""
    if isinstance(value, list | tuple):
        if depth == _MOST_AXES or set(map(type, value)) <= {int, float, bool}:
            return False
        return any(_holds_graph(entry, depth + 1) for entry in value)
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def _from_torch(tensor: Any, name: str, gpu: bool) -> Array:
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
    if torch.jit.is_tracing():
        raise PoolingError(
            f"torch.jit is tracing {name}, and would record this call's result as a constant: "
            "use poolsmith.torch"
        )
    if not tensor.is_cpu:
        if gpu and tensor.is_cuda:
            return _on_gpu(tensor, name)
        places = "the CPU or a CUDA device" if gpu else "the CPU"
        raise PoolingError(f"{name} is on device {tensor.device}: it must be on {places}")
    try:
        return _view_of(tensor.resolve_neg())
    except (TypeError, RuntimeError) as error:
        raise PoolingError(f"{name} ({tensor.dtype}) cannot be pooled: {error}") from error


def _view_of(tensor: Any) -> Array:
    """`Tensor.numpy` would mark the tensor as never to be resized, and has no bfloat16."""
    dtype = element_type(type_name(tensor.dtype))
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise RuntimeError("it has elements, but no memory that holds them")
    interface = {
        "version": 3,
        "data": (address or dtype.itemsize, False),  # NumPy refuses the null of an empty tensor
        "shape": tuple(tensor.shape),
        "strides": tuple([step * dtype.itemsize for step in tensor.stride()]),
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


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
