"""One-hot masks of the maxima, and unpooling through them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Mask, Unmask, Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max
from poolsmith.core.windows import Proportional
from poolsmith.kernels.codegen import formulas
from poolsmith.kernels.cpu.backward.elementwise import elementwise
from poolsmith.kernels.cpu.backward.scatter import bind_unpool
from poolsmith.kernels.cpu.forward import bind_forward
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.layout import Layout


def bind_mask(mask: Mask, layouts: Sequence[Layout]) -> BoundKernel:
    x, out = layouts
    # Numbered within the mask's own extent, an index is a plain offset into it.
    pool = replace(mask.pool, numbering=Numbering(whole=out.shape))
    found = [Layout.packed(*spec, x.order()) for spec in pool.outputs]
    forward, makers = bind_forward(pool, [x, *found]), [allocator(layout) for layout in found]
    ones = np.broadcast_to(np.ones((), pool.dtype), pool.output_shape)
    size = tuple(out.shape[axis] for axis in pool.axes)
    unpool = Unpool(ones.shape, pool.dtype, pool.axes, size, Numbering())
    scatter = bind_unpool(unpool, [Layout.of(ones), found[1], out])

    def step(x_array: Array, result: Array) -> None:
        values, indices = (make() for make in makers)
        forward(x_array, values, indices)
        scatter(ones, indices, result)

    return step


def bind_unmask(unmask: Unmask, layouts: Sequence[Layout]) -> BoundKernel:
    values, _, out = layouts
    lengths = zip(unmask.axes, unmask.kernel, unmask.size, strict=True)
    # Output o reads the one cell o // k.
    windows = tuple(Proportional(values.shape[a], n, (0, 0), 1, 0, k, k) for a, k, n in lengths)
    repeat = bind_forward(
        Pool(values.shape, unmask.dtype, unmask.axes, windows, Max()), [values, out]
    )
    crop = tuple(map(slice, out.shape))

    def step(value_array: Array, mask_array: Array, result: Array) -> None:
        repeat(value_array, result)
        elementwise(formulas.masked, unmask.dtype, result, mask_array[crop], out=result)

    return step
