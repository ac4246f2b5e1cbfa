"""Which eager calls PyTorch finishes sooner than Python could start a kernel.

The rule reads the arguments and the layout, and never a clock, so a call always goes the same way.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

LEAVES_CALLS = True
HALVES = (torch.float16, torch.bfloat16)

# What PyTorch's scalar loops get through in that time, in taps.
_TAPS, _TAPS_WITH_GRADIENT, _TAPS_WITH_PLANNING = 2_500, 16_000, 150_000
# How many times more its channels-last loops get through, at most.
_LANES_OF_MAXIMA, _LANES_WITH_GRADIENT, _LANES = 16, 24, 64
_ANY_WINDOW = 600  # cells: reading the window would be a large part of its time
_FEWEST_LANES = 8  # with fewer channels, those loops are scalar
_LEAST_MEAN, _LEAST_GLOBAL, _SMALL_PLANE = 1 << 18, 1 << 15, 128  # cells


def rule_for(name: str) -> Callable[[Tensor, Sequence[Any], dict[str, Any]], bool]:
    """Whether PyTorch keeps a call of this function. The arguments may be wrong in any way."""
    family, rank = name[:-2], int(name[-2])
    if family == "lp_pool":
        return functools.partial(_keeps_norm, rule_for(f"avg_pool{rank}d"))
    if family == "fractional_max_pool":
        return lambda x, *_: LEAVES_CALLS and x.numel() < _TAPS_WITH_PLANNING // 2
    decide, unpools = functools.partial(_is_theirs, family, rank), family == "max_unpool"
    remembered = functools.lru_cache(256)(decide)

    def is_theirs(x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not LEAVES_CALLS or (rank == 3 and x.dtype in HALVES):  # it lacks those averages
            return False
        if x.numel() < _ANY_WINDOW:
            return True
        learns = x.requires_grad and is_grad_enabled()
        if unpools:
            return x.numel() < (_TAPS_WITH_GRADIENT if learns else _TAPS)
        try:
            return remembered(x.shape, x.stride(), x.dtype, learns, *args[1:4], **kwargs)
        except TypeError:  # a list, or arguments that PyTorch refuses too
            with suppress(TypeError):
                return decide(x.shape, x.stride(), x.dtype, learns, *args[1:4], **kwargs)
        return False

    return is_theirs


def _keeps_norm(
    keeps_average: Callable[..., bool], x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    """Its own takes seven operators, and so does ours with a gradient. Releases differ at inf."""
    p = args[1] if len(args) > 1 else kwargs.get("norm_type")
    finite = isinstance(p, int | float) and abs(p) < math.inf
    return finite and x.requires_grad and is_grad_enabled() and keeps_average(x, args[1:4], kwargs)


def _is_theirs(
    family: str,
    rank: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    learns: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> bool:
    cells, adapts = math.prod(shape), family.startswith("adaptive")
    try:
        per_plane = (_outputs if adapts else _taps)(shape[-rank:], *args, **kwargs)
    except (ValueError, ArithmeticError):
        return False
    count = math.prod(shape[:-rank]) * per_plane
    channels = strides[-1] if len(shape) == rank + 2 and strides[1] == 1 else 1
    taps, least = max(cells, count) if adapts else count, _TAPS_WITH_GRADIENT if learns else _TAPS
    if family == "adaptive_avg_pool" and per_plane == 1 and dtype not in HALVES:
        # That is a sum, which over large planes waits for memory as ours does.
        streams = channels <= 1 and not learns and math.prod(shape[-rank:]) > _SMALL_PLANE
        return cells < (4 * _LEAST_MEAN if streams else _LEAST_GLOBAL)
    if (family, rank, learns) == ("max_pool", 1, False) and strides[-1] == 1:
        return taps < least * _FEWEST_LANES  # it has vectors along a signal
    if channels < _FEWEST_LANES or (
        rank == 3 and family != "max_pool"
    ):  # those gain little from channels
        # Adaptive windows cost it more to start than to read.
        return (cells / 10 + 4 * count if adapts and learns else taps) < least
    lanes = _LANES_WITH_GRADIENT if learns else _LANES_OF_MAXIMA if family == "max_pool" else _LANES
    return taps < least * min(channels, lanes)


def _taps(
    plane: Sequence[int], /, kernel_size: Any, stride: Any = None, padding: Any = 0, **_: Any
) -> int:
    axes = (_each(value, plane) for value in (kernel_size, stride or kernel_size, padding))
    return int(
        math.prod(k * ((n + 2 * p - k) // s + 1) for n, k, s, p in zip(plane, *axes, strict=True))
    )


def _outputs(plane: Sequence[int], /, output_size: Any, *_: Any, **__: Any) -> int:
    return math.prod(count or n for n, count in zip(plane, _each(output_size, plane), strict=True))


def _each(value: Any, plane: Sequence[int]) -> list[int]:
    """Each entry as an integer, with 0 for None."""
    entries = value if isinstance(value, tuple | list) else [value]
    return [operator.index(entry or 0) for entry in entries] * (len(plane) // len(entries))


def repays_planning(x: Tensor, kernel: Sequence[int], counts: Sequence[int]) -> bool:
    """Of a fractional pool. PyTorch copies an input that is not contiguous."""
    share = math.prod((*kernel, *counts)) / math.prod(x.shape[-len(kernel) :])
    taps = x.numel() * (share + (not x.is_contiguous()) / 4)
    return not LEAVES_CALLS or taps >= _TAPS_WITH_PLANNING


def repays_mean(x: Tensor) -> bool:
    """PyTorch's sum is as quick as ours, but not its gradient, nor its widening of half types."""
    slow = (x.requires_grad and is_grad_enabled()) or x.dtype in HALVES
    return not LEAVES_CALLS or (slow and x.numel() >= _LEAST_MEAN)
