"""Forward pools and their totals, bound to the layouts of their arrays."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from poolsmith.core.borders import Border
from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Totals
from poolsmith.core.pool import Pool
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch, RetryingLaunch
from poolsmith.kernels.cpu.separable.kernel import WindowKernel
from poolsmith.kernels.cpu.separable.plan import plan
from poolsmith.kernels.layout import Layout

BoundKernel: TypeAlias = Callable[..., object]
"""Takes the input arrays, then the output arrays, and fills the outputs."""


def bind_windows(
    pool: Pool,
    layouts: Sequence[Layout],
    *,
    totals: bool = False,
    scales: dict[int, Array] | None = None,
    borders: Sequence[Border] = (),
) -> BoundKernel:
    """The window kernel alone: an empty window holds whatever the reduction makes of nothing."""
    machine = host()
    recipe, work, factors = plan(
        pool, layouts, machine, totals=totals, scales=scales, borders=borders
    )
    if machine.is_x86 and recipe.arithmetic.selects_nan:
        fast = recipe._replace(arithmetic=recipe.arithmetic._replace(nan_safe=False))
        return RetryingLaunch(WindowKernel(fast), WindowKernel(recipe), machine, work)
    launch = Launch(WindowKernel(recipe), machine, work)
    return launch if factors is None else lambda *arrays: launch(*arrays, factors)


def bind_totals(totals: Totals, layouts: Sequence[Layout]) -> BoundKernel:
    source, result, *others = layouts
    if not source.nbytes:
        return lambda _, *fields: [field.fill(0) for field in fields]
    if result.dtype != object:
        return bind_windows(totals.pool, layouts, totals=True)
    axes = range(len(result.shape))
    words = [Layout.packed(result.shape, np.dtype(name), axes) for name in ("uint64", "int64")]
    reduce = bind_windows(totals.pool, [source, words[0], *others, words[1]], totals=True)

    def step(x: Array, out: Array, *fields: Array) -> None:
        low, high = (np.empty(word.shape, word.dtype) for word in words)
        reduce(x, low, *fields, high)
        out[...] = high.astype(object) * 2**64 + low.astype(object)

    return step
