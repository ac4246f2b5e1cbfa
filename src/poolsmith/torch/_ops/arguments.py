"""From the arguments of PyTorch's functions to a call of an operator.

Each generic function takes the rank, whether CUDA tensors are wanted, and PyTorch's arguments.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from poolsmith.torch._ops import operators
from poolsmith.torch._ops.registration import needs_gradient
from poolsmith.torch._ops.worth import HALVES
from poolsmith.torch._private import (
    compile_backend,
    is_exporting,
    is_redirected,
    is_transforming,
)

Call: TypeAlias = tuple[Any, ...]
"""A function, and then its arguments."""

_FLOATS = (torch.float32, torch.float64, *HALVES)
_NUMBERS = (*_FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Those of `functional` that stand for PyTorch's own, by name."""


class NotServedError(Exception):
    """The call is PyTorch's to answer or to refuse."""


def _require(condition: object) -> None:
    if not condition:
        raise NotServedError


def is_plain(value: Any) -> bool:
    plain_type = type(value) is Tensor or type(value) is torch.nn.Parameter
    return plain_type and value.layout == torch.strided and not value.is_nested


def _tensor(value: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """`value`, if it is a plain tensor with elements of one of these types."""
    _require(is_plain(value))
    tensor: Tensor = value
    _require(tensor.dtype in dtypes and tensor.numel() > 0)
    return tensor


def _input(
    value: Any,
    rank: int,
    gpu: bool,
    *,
    widened: bool = False,
    dtypes: tuple[torch.dtype, ...] = _FLOATS,
    despite_inductor: bool = False,
) -> Tensor:
    """The tensor to pool. `widened` says that autocast runs this operator in float32.

    Inductor fuses its own pools with their neighbours and picks their layout, which gains more
    than a faster kernel does. So it keeps them, unless `despite_inductor`.
    """
    _require(despite_inductor or backend() != "inductor")
    if widened and isinstance(value, Tensor) and torch.is_autocast_enabled("cpu"):
        value = value.float() if value.is_cpu and value.dtype in HALVES else value
    x = _tensor(value, dtypes)
    _require(x.is_cpu or (gpu and _suits_gpu(x)))
    _require(rank < x.dim() <= rank + 2)
    return x


def _suits_gpu(x: Tensor) -> bool:
    """Only eager calls do: whatever records a model on a GPU sees PyTorch's own operators."""
    eager = not torch.compiler.is_compiling() and not is_redirected([x])
    return eager and x.is_cuda and not torch.version.hip and x.dtype in _FLOATS


def _is_differentiated(x: Any) -> bool:
    return isinstance(x, Tensor) and needs_gradient(x)


def _integer(value: Any, lenient: bool = False) -> Any:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    _require(lenient and isinstance(value, np.integer))
    return int(value)


def _each(value: Any, rank: int, *, lenient: bool = False) -> tuple[int, ...]:
    """An integer for each axis. `lenient` also takes NumPy's integers, and a list of one."""
    if type(value) is int:  # the usual case, kept short
        return (value,) * rank
    if not isinstance(value, (tuple, list)):
        return (_integer(value, lenient),) * rank
    _require(len(value) == rank or (lenient and len(value) == 1))
    return tuple([_integer(entry, lenient) for entry in value]) * (rank // len(value))


def _flag(value: Any) -> bool:
    _require(value is True or value is False)
    return bool(value)


def _window(
    rank: int, kernel_size: Any, stride: Any, *others: Any, lenient: bool = False
) -> list[tuple[int, ...]]:
    """The kernel, the stride and the other attributes that have a value for each axis."""
    if stride is None or (lenient and isinstance(stride, (tuple, list)) and not stride):
        stride = kernel_size
    return [_each(value, rank, lenient=lenient) for value in (kernel_size, stride, *others)]


def _sizes(x: Tensor, rank: int, output_size: Any) -> tuple[int, ...]:
    """An adaptive pool's output size, in which None keeps an axis's length."""
    if rank > 1 and isinstance(output_size, (tuple, list)) and len(output_size) == rank:
        output_size = [x.shape[a - rank] if n is None else n for a, n in enumerate(output_size)]
    return _each(output_size, rank)


def max_pool(
    rank: int,
    gpu: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    dtypes = _NUMBERS if rank > 1 or return_indices else _FLOATS
    window = _window(rank, kernel_size, stride, padding, dilation, lenient=True)
    # Inductor lets padding win a window of -inf, and then sends the gradient out of bounds.
    needed = torch.compiler.is_dynamo_compiling() and any(window[2]) and _is_differentiated(input)
    widened = rank == 3 and not return_indices
    x = _input(input, rank, gpu, widened=widened, dtypes=dtypes, despite_inductor=needed)
    _require(x.is_cpu or operators.sliding_cells(x, *window, ceil_mode) is not None)
    operator = operators.max_pool_with_indices if return_indices else operators.max_pool
    return operator, x, *window, _flag(ceil_mode)


def _inductor_fails_average(x: Any, rank: int, by_padded_size: bool) -> bool:
    """Its gradient divides by the whole kernel where ceil mode's last window is cut short, and it
    needs 3-D half kernels that PyTorch lacks."""
    half_volume = rank == 3 and isinstance(x, Tensor) and x.dtype in HALVES
    return half_volume or (by_padded_size and _is_differentiated(x))


def avg_pool(
    rank: int,
    gpu: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Call:
    by_padded_size = ceil_mode is True and count_include_pad is True and divisor_override is None
    needed = _inductor_fails_average(input, rank, by_padded_size)
    x = _input(input, rank, gpu, widened=rank == 3, despite_inductor=needed)
    return (
        operators.avg_pool,
        x,
        *_window(rank, kernel_size, stride, padding, lenient=True),
        _flag(ceil_mode),
        _flag(count_include_pad),
        None if divisor_override is None else _integer(divisor_override),
    )


def avg_pool_without_divisor(
    rank: int,
    gpu: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Call:
    return avg_pool(rank, gpu, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def lp_pool(
    rank: int,
    gpu: bool,
    input: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Call:
    _require(isinstance(norm_type, (int, float)))
    _require(rank > 1 or not isinstance(kernel_size, (tuple, list)))
    if norm_type in (math.inf, -math.inf):  # the largest magnitude, or the least
        _require(isinstance(input, Tensor))
        return _magnitude, input, rank, norm_type > 0, kernel_size, stride, 0, 1, ceil_mode
    x = _input(
        input, rank, gpu, despite_inductor=_inductor_fails_average(input, rank, ceil_mode is True)
    )
    _require(norm_type > 0)
    # Autocast widens a volume's powers once they are rounded, which no kernel does.
    _require(not (rank == 3 and x.dtype in HALVES and torch.is_autocast_enabled("cpu")))
    window = _window(rank, kernel_size, stride)
    if not x.is_cpu and x.dtype in HALVES and torch.is_autocast_enabled("cuda"):
        x = x.float()  # as autocast does for the power in PyTorch's own
    attributes = *window, _flag(ceil_mode), float(norm_type)
    if x.is_cpu and needs_gradient(x) and not torch.compiler.is_compiling():
        return _lp_from_mean, x, *attributes
    return operators.lp_pool, x, *attributes


def _magnitude(x: Tensor, rank: int, largest: bool, *window: Any) -> Any:
    y = FUNCTIONS[f"max_pool{rank}d"](x.abs() if largest else -x.abs(), *window)
    return y if largest else -y


def _lp_from_mean(x: Tensor, *attributes: Any) -> Tensor:
    """The operator's own derivative, but its average may take a shortcut."""
    return operators.lp_from_mean(FUNCTIONS[f"avg_pool{len(attributes[0])}d"], x, *attributes)


def adaptive_max_pool(
    rank: int, gpu: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Call:
    x = _input(input, rank, gpu, widened=rank == 3)
    if return_indices:
        return operators.adaptive_max_pool_with_indices, x, _sizes(x, rank, output_size)
    return operators.adaptive_max_pool, x, _sizes(x, rank, output_size)


def adaptive_avg_pool(rank: int, gpu: bool, input: Tensor, output_size: Any) -> Call:
    x = _input(input, rank, gpu, widened=rank == 3)
    return operators.adaptive_avg_pool, x, _sizes(x, rank, output_size)


def fractional_max_pool(
    rank: int,
    gpu: bool,
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Call:
    x = _input(input, rank, gpu=False, widened=True)  # the GPU's kernels have no such pool
    if output_size is None:
        if rank == 3 and isinstance(output_ratio, float):
            output_ratio = (output_ratio,) * rank
        _require(isinstance(output_ratio, (tuple, list)) and len(output_ratio) == rank)
        output_size = [int(x.shape[a - rank] * ratio) for a, ratio in enumerate(output_ratio)]
    attributes = _each(kernel_size, rank), _each(output_size, rank)
    _require(_random_samples is None or _tensor(_random_samples, (x.dtype,)).is_cpu)
    return fractional, x, _random_samples, input.dtype, bool(return_indices), *attributes


def fractional(
    x: Tensor, samples: Tensor | None, drawn: torch.dtype, indices: bool, *sizes: Any
) -> Any:
    if samples is None:
        # Drawn as PyTorch draws them, so that one seed gives both the same windows.
        rank = len(sizes[0])
        planes = (x.shape[0] if x.dim() == rank + 2 else 1, x.shape[-rank - 1])
        samples = torch.rand(*planes, rank, dtype=drawn, device=x.device).to(x.dtype)
    if indices:
        return operators.fractional_max_pool_with_indices(x, samples, *sizes)
    return operators.fractional_max_pool(x, samples, *sizes)


def max_unpool(
    rank: int,
    gpu: bool,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Call:
    x = _input(input, rank, gpu, widened=True)
    _require(_tensor(indices, (torch.int64,)).shape == x.shape and indices.device == x.device)
    if output_size is not None:
        _require(isinstance(output_size, (tuple, list)) and len(output_size) in (rank, rank + 2))
        output_size = _each(output_size[-rank:], rank)
    window = _window(rank, kernel_size, stride, padding)
    return operators.max_unpool, x, indices, *window, output_size


def needs_builtin_operators() -> bool:
    """Exported graphs must run without poolsmith, and transforms need rules that ours lack."""
    return (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or is_exporting()
        or is_transforming()
    )


def backend() -> str:
    return compile_backend() if torch.compiler.is_dynamo_compiling() else ""
