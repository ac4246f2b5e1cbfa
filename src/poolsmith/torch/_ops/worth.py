"""Which eager calls PyTorch finishes sooner than Python could start a kernel.

The rule reads the arguments and the layout, and never a clock, so a call always goes the same way.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

LEAVES_CALLS = True
HALVES = (torch.float16, torch.bfloat16)

# What PyTorch's scalar loops get through in that time, in taps.
_TAPS, _TAPS_WITH_GRADIENT, _TAPS_WITH_PLANNING = 2_500, 16_000, 150_000
_LANES, _LANES_WITH_GRADIENT = 16, 24  # how many times more its channels-last loops get through
_ANY_WINDOW = 200  # cells: reading the window would be a large part of its time
_LONG_OVERLAP = 8
_LEAST_MEAN = 1 << 18  # cells


def rule_for(name: str) -> Callable[[Tensor, Sequence[Any], dict[str, Any]], bool]:
    """Whether PyTorch keeps a call of this function. The arguments may be wrong in any way."""
    family, rank = name[:-2], int(name[-2])
    if family == "lp_pool":  # its own takes seven operators
        return lambda *_: False
    if family == "fractional_max_pool":
        return lambda x, *_: LEAVES_CALLS and x.numel() < _TAPS_WITH_PLANNING // 2
    size_name = "output_size" if family.startswith("adaptive") else "kernel_size"
    estimate = functools.partial(_taps_per_cell, family, rank)
    remembered = functools.lru_cache(256)(estimate)

    def is_theirs(x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not LEAVES_CALLS or (rank == 3 and x.dtype in HALVES):  # it lacks those averages
            return False
        if (cells := x.numel()) < _ANY_WINDOW:
            return True
        learns = x.requires_grad and is_grad_enabled()
        least = _TAPS_WITH_GRADIENT if learns else _TAPS
        if family == "max_unpool":
            return cells < least
        size = args[1] if len(args) > 1 else kwargs.get(size_name)
        stride = args[2] if len(args) > 2 else kwargs.get("stride")
        try:
            overlap = remembered(size, stride)
        except TypeError:  # a list
            overlap = estimate(size, stride)
        if x.is_contiguous() or x.dim() != rank + 2 or x.stride(1) != 1:
            return cells * overlap < least
        if family == "adaptive_max_pool" and learns:  # its search for indices is the quicker
            return True
        if rank == 1 and (learns or family != "max_pool"):  # ours would transpose the signal
            return overlap < _LONG_OVERLAP
        lanes = _LANES_WITH_GRADIENT if learns else _LANES
        return cells * overlap < least * min(x.size(1), lanes)

    return is_theirs


def _taps_per_cell(family: str, rank: int, size: Any, stride: Any) -> float:
    try:
        if family.startswith("adaptive"):  # a large output may have more windows than x has cells
            return max(_volume(size, rank) / 4**rank, 1)
        return _volume(size, rank) / _volume(stride or size, rank)
    except (TypeError, ValueError, ArithmeticError, RuntimeError):
        return 1


def _volume(lengths: Any, rank: int) -> float:
    each = lengths if isinstance(lengths, tuple | list) else [lengths]
    return float(math.prod(each)) ** (rank if len(each) == 1 else 1)


def repays_planning(x: Tensor, kernel: Sequence[int], counts: Sequence[int]) -> bool:
    """Of a fractional pool. PyTorch copies an input that is not contiguous."""
    share = math.prod((*kernel, *counts)) / math.prod(x.shape[-len(kernel) :])
    taps = x.numel() * (share + (not x.is_contiguous()) / 4)
    return not LEAVES_CALLS or taps >= _TAPS_WITH_PLANNING


def repays_mean(x: Tensor) -> bool:
    """PyTorch's sum is as quick as ours, but not its gradient, nor its widening of half types."""
    slow = (x.requires_grad and is_grad_enabled()) or x.dtype in HALVES
    return not LEAVES_CALLS or (slow and x.numel() >= _LEAST_MEAN)
