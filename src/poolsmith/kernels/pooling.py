"""Forward pools and their totals, bound to the layouts of their arrays."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.finish import blanks, fill_blanks
from poolsmith.core.operations import Totals
from poolsmith.core.pool import Max, Pool
from poolsmith.kernels.arrays import Layout
from poolsmith.kernels.codegen.machine import host
from poolsmith.kernels.launch import Launch
from poolsmith.kernels.window.kernel import WindowKernel
from poolsmith.kernels.window.plan import plan

Step: TypeAlias = Callable[..., object]
"""Takes the input arrays, then the output arrays, and fills the outputs."""

_CAREFUL_CALLS = 32  # after a NaN, calls that go straight to the careful kernel


def bind_windows(
    pool: Pool,
    layouts: Sequence[Layout],
    *,
    totals: bool = False,
    weights: dict[int, Array] | None = None,
) -> Step:
    """The window kernel alone: an empty window holds whatever the reduction makes of nothing."""
    machine = host()
    recipe, work, factors = plan(pool, layouts, machine, totals=totals, weights=weights)
    if (
        machine.is_x86
        and recipe.arithmetic.total.family == "f"
        and pool.reduction == Max("propagate")
    ):
        hasty = recipe._replace(arithmetic=recipe.arithmetic._replace(careful=False))
        return _Hopeful(
            Launch(WindowKernel(hasty), machine, work),
            lambda: Launch(WindowKernel(recipe), machine, work),
        )
    launch = Launch(WindowKernel(recipe), machine, work)
    return launch if factors is None else lambda *arrays: launch(*arrays, factors)


class _Hopeful:
    """Runs the kernel that assumes no NaN, and if it meets one, the careful kernel instead."""

    def __init__(self, hasty: Launch, make_careful: Callable[[], Launch]) -> None:
        self._hasty, self._make_careful = hasty, make_careful
        self._careful: Launch | None = None
        self._wary = 0

    def __call__(self, *arrays: Array) -> None:
        if self._wary > 0:
            self._wary -= 1
        elif self._hasty(*arrays):
            self._wary = _CAREFUL_CALLS
        else:
            return
        self._careful = self._careful or self._make_careful()
        self._careful(*arrays)


def bind_pool(pool: Pool, layouts: Sequence[Layout]) -> Step:
    reduce = bind_windows(pool, layouts) if layouts[0].nbytes else None
    if reduce and not blanks(pool):
        return reduce

    def step(x: Array, *outputs: Array) -> None:
        if reduce:
            reduce(x, *outputs)
        for output, instead in zip(outputs, (None, 0), strict=False):
            fill_blanks(pool, output, instead)

    return step


def bind_totals(totals: Totals, layouts: Sequence[Layout]) -> Step:
    source, result = layouts
    if not source.nbytes:
        return lambda _, out: out.fill(0)
    if result.dtype != object:
        return bind_windows(totals.pool, layouts, totals=True)
    axes = range(len(result.shape))
    words = [Layout.packed(result.shape, np.dtype(name), axes) for name in ("uint64", "int64")]
    reduce = bind_windows(totals.pool, [source, *words], totals=True)

    def step(x: Array, out: Array) -> None:
        low, high = (np.empty(word.shape, word.dtype) for word in words)
        reduce(x, low, high)
        out[...] = high.astype(object) * 2**64 + low.astype(object)

    return step
