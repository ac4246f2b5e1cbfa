"""Division without a divider: multipliers, shifts and a bias, and their exact worst error."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.finish import finish
from poolsmith.core.pool import Pool
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Mean
from poolsmith.npu.chip import Limits

_LOWEST, _HIGHEST = -128, 127
_LARGEST_GAIN = 255
_WIDEST = 2**15 - 1


class Rescaling(NamedTuple):
    """`floor((x * multiplier + bias) / 2**shift + 1/2)`, saturated to int8."""

    multiplier: int = 1
    shift: int = 0
    bias: int = 0

    def __call__(self, x: Array) -> Array:
        scaled = (x * self.multiplier + self.bias + (1 << self.shift >> 1)) >> self.shift
        return np.asarray(np.clip(scaled, _LOWEST, _HIGHEST))


class Scaling(NamedTuple):
    """From the sum of a window's codes to its result.

    The chip's average has no sign or bias, and saturates, so a second stage may have to follow it.
    """

    average: Rescaling
    then: Rescaling
    error: int
    """No sum gives a result further than this from the true one."""


@lru_cache(1024)
def scaling(cells: int, divisor: int, rounding: Rounding, limits: Limits) -> Scaling:
    """The scaling nearest to the int8 mean of `cells` cells; of equals, one with one stage."""
    options = (
        Scaling(*stages, _worst_error(*stages, cells, divisor, rounding))
        for stages in _candidates(cells, rounding.overall.ratio / divisor, rounding.overall, limits)
    )
    return min(options, key=lambda option: (option.error, option.then != Rescaling()))


def _candidates(
    cells: int, factor: float, rounding: Rounding, limits: Limits
) -> Iterator[tuple[Rescaling, Rescaling]]:
    def offset(slope: float) -> float:
        return rounding.output_zero - rounding.input_zero * cells * slope

    # The output codes that one code between the stages stands for: one; as few as keep the
    # average from saturating before the result does; as many as make it the plain mean.
    plain = abs(factor) * cells
    fewest = min(plain, (abs(offset(factor)) - _LOWEST) / _HIGHEST)
    largest = _LARGEST_GAIN if factor > 0 else -_LOWEST
    gains = [(1, 0)]
    for codes in (fewest, plain):
        room = min(largest / codes, _WIDEST / max(abs(offset(factor)), 1))
        last_shift = _longest_shift(room, limits)
        gains.append((min(math.ceil(codes * 2**last_shift), largest), last_shift))
    for gain, last_shift in gains:
        gain = gain if factor > 0 else -gain
        wanted = factor * 2**last_shift / gain
        shift = _longest_shift(limits.multiplier / wanted, limits)
        scaled = min(wanted * 2**shift, limits.multiplier)
        for multiplier in dict.fromkeys([round(scaled), math.floor(scaled), math.ceil(scaled)]):
            for slope in (factor, multiplier * gain / 2 ** (shift + last_shift)):
                bias = round(min(max(offset(slope) * 2**last_shift, -_WIDEST), _WIDEST))
                yield Rescaling(multiplier, shift), Rescaling(gain, last_shift, bias)


def _longest_shift(room: float, limits: Limits) -> int:
    return max((shift for shift in range(limits.shift + 1) if 2**shift <= room), default=0)


def _worst_error(
    average: Rescaling, then: Rescaling, cells: int, divisor: int, rounding: Rounding
) -> int:
    # Both results are monotonic in the sum, so they are furthest apart beside a step of the chip's.
    ends = _LOWEST * cells, _HIGHEST * cells
    halves = np.arange(_LOWEST, _HIGHEST + 1) - 0.5
    steps = np.clip(halves * 2.0**average.shift / (average.multiplier or 1), *ends).astype(np.int64)
    sums = np.clip(np.concatenate([ends, steps - 1, steps, steps + 1]), *ends)
    mean = Pool(sums.shape, np.dtype("int8"), (), (), Mean(), divisor, rounding=rounding)
    true = finish(mean, sums - rounding.input_zero * cells)
    return int(abs(then(average(sums)) - true).max())
