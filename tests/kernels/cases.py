"""Seeded random descriptions and arrays, and the comparison of kernels with the reference."""

import math
from dataclasses import replace

import numpy as np

from poolsmith import kernels, reference
from poolsmith.core.dtypes import DTYPE_NAMES, element_type, finite_range, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mean, MeanAs, Min, Missing, Mode, Norm, Skipping, Sum
from poolsmith.core.windows import adaptive, sliding
from poolsmith.kernels.cpu.tuning import Tuning

SUPPORTED = tuple(map(element_type, DTYPE_NAMES))
FLOATS, INTEGERS, BFLOAT16 = SUPPORTED[:4], SUPPORTED[4:-1], SUPPORTED[3]
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
TUNINGS = Tuning(), Tuning(cached_bytes=512, tile_cells=256, shortest_row=16)
"""The usual one, and one that cuts small arrays as the first cuts large ones."""


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_windows(rng, longest):
    while True:
        size = int(rng.integers(1, pick(rng, 8, longest, longest) + 1))
        style = rng.random()
        if style < 0.1:
            return adaptive(size, 1)
        if style < 0.3:
            return adaptive(size, int(rng.integers(1, pick(rng, 8, 2 * size) + 1)))
        kernel = pick(rng, 1, 2, 2, 3, 3, 3, 4, 5, 7, 9, 13, 16, 35)
        pads = pick(rng, (0, 0), (kernel // 2,) * 2, tuple(rng.integers(0, kernel + 2, 2).tolist()))
        try:
            return sliding(
                size,
                kernel,
                pick(rng, 1, 1, 1, 2, 2, 3, 4, kernel, 11),
                pads,
                pick(rng, 1, 1, 1, 1, 2, 3),
                rule=pick(rng, "floor", "ceil", "ceil_drop"),
                divisor=pick(rng, "valid", "padded", "kernel"),
            )
        except PoolingError:
            continue


def random_pool(rng, dtypes=SUPPORTED + FLOATS[:1] * 5):
    rank = pick(rng, 1, 2, 2, 2, 3)
    windows = tuple(random_windows(rng, {1: 3000, 2: 90, 3: 20}[rank]) for _ in range(rank))
    batch, channels = pick(rng, 1, 2), pick(rng, 1, 2, 3, 3, 4, 5, 8, 19, 40)
    sizes = tuple(w.size for w in windows)
    first = pick(rng, 1, 2)
    shape = (batch, *sizes, channels) if first == 1 else (batch, min(channels, 5), *sizes)
    dtype = pick(rng, *dtypes)
    reduction = pick(rng, Max(), Max(), Max("skip"), Mean(), Mean(), Mean(), None)
    if dtype.kind == "b":
        reduction = Max()
    elif reduction is None:
        reduction = Norm(pick(rng, 1.0, 2.0, 2.0, 3.0, 2.5, 0.5), gain=pick(rng, 1.0, 4.0))
    pool = Pool(shape, dtype, tuple(range(first, first + rank)), windows, reduction, empty=0)
    if isinstance(reduction, Max) and rng.random() < 0.4:
        scope = pick(rng, "plane", "plane", "window", "sample", "tensor")
        if scope != "window" or all(hasattr(w, "kernel") for w in windows):
            index = np.dtype(pick(rng, "int64", "int64", "uint32"))
            pool = replace(pool, numbering=Numbering(scope, index, rng.random() < 0.2))
    if not isinstance(reduction, Max) and rng.random() < 0.25:
        pool = replace(pool, divisor=pick(rng, 1, 3, -2) if reduction == Mean() else 1)
    if dtype.kind in "iu":
        ties = pick(rng, "even", "away", "up")
        rescaled = Rounding(ties, pick(rng, 0, 7), pick(rng, 1.0, 0.5, 1.7), pick(rng, 0, 7, 20))
        quantised = dtype.itemsize <= 2 and rng.random() < 0.5
        pool = replace(pool, rounding=rescaled if quantised else Rounding(ties))
    if dtype.kind != "b" and rng.random() < 0.1:
        pool = replace(pool, limits=(0, 6))
    return pool


def random_array_pool(rng):
    """A pool with one of the reductions that only the array functions offer."""
    pool = random_pool(rng)
    dtype, wider = pool.dtype, pick(rng, *SUPPORTED[:-1], *FLOATS[:2] * 3)
    plain = replace(pool, reduction=Max(), rounding=Rounding(), limits=None, divisor=None)
    reduction = pick(rng, Min(), Min(), Max(), Sum(), Sum(wider), MeanAs(wider), Mean(), Mean())
    if reduction == Mean() and dtype.kind == "b":
        reduction = MeanAs(wider)
    if type(reduction) in (Max, Mean) or rng.random() < 0.5:
        types = dtype, reduction.result_type(dtype)
        values = [0, 1, *(finite_range(dtype) if types[0] == types[1] else ())]
        nan = is_float(dtype) and rng.random() < 0.7
        value = None if nan and is_float(types[1]) and rng.random() < 0.7 else pick(rng, *values)
        reduction = Skipping(reduction, Missing(nan, value))
    numbering = pool.numbering or pick(rng, None, Numbering()) if reduction.selects else None
    divisor = pick(rng, None, None, None, 3) if reduction.divides else None
    return replace(plain, reduction=reduction, numbering=numbering, divisor=divisor)


def random_mode_pool(rng):
    rank = pick(rng, 1, 2, 2, 3)
    windows = []
    for _ in range(rank):
        kernel = pick(rng, 1, 2, 2, 3, 4, 5, {1: 150, 2: 12, 3: 6}[rank])
        size = kernel + int(rng.integers({1: 900, 2: 70, 3: 12}[rank]))
        pads = pick(rng, (0, 0), tuple(rng.integers(0, kernel, 2).tolist()))
        stride = pick(rng, 1, 2, 3, kernel, kernel, 7)
        windows.append(sliding(size, kernel, stride, pads, rule=pick(rng, "floor", "ceil_drop")))
    shape = (pick(rng, 1, 2), *(w.size for w in windows), pick(rng, 1, 1, 3, 9 if rank < 2 else 1))
    dtype = pick(rng, *SUPPORTED[4:])
    return Pool(shape, dtype, tuple(range(1, rank + 1)), tuple(windows), Mode())


def values_with_gaps(rng, pool):
    """Few distinct labels for a mode; otherwise any values, of which some or most are missing."""
    x, missing = random_values(rng, *pool.inputs[0]), pool.reduction.missing
    if pool.reduction == Mode():
        labels = np.array([*finite_range(x.dtype), *x.flat[: pick(rng, 1, 9)].tolist()], x.dtype)
        return rng.choice(labels, x.shape)
    if missing:
        x[rng.random(x.shape) < pick(rng, 0.05, 0.6, 0.98)] = missing.blank
    return x


def random_values(rng, shape, dtype, special=True):
    if not is_float(dtype):
        low, high = finite_range(dtype)
        if rng.random() < 0.3:
            low, high = max(low, -3), min(high, 3)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    values = pick(rng, rng.standard_normal(shape), rng.integers(-3, 4, shape).astype(float))
    for value in (math.nan, math.inf, -math.inf) if special else ():
        if rng.random() < 0.25:
            values[rng.random(shape) < pick(rng, 0.002, 0.02, 0.6)] = value
    return values.astype(dtype)


def rearranged(rng, array):
    """The same values, elsewhere in memory: transposed, spaced, reversed, swapped, unaligned."""
    if rng.random() < 0.6:
        return array
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = [pick(rng, 1, 1, 1, 1, -1, 2) for _ in order]
    shape = [
        array.shape[a] * abs(s) + pick(rng, 0, 0, 1) for a, s in zip(order, steps, strict=True)
    ]
    swaps = rng.random() < 0.2 and array.dtype.kind in "iuf"
    dtype = array.dtype.newbyteorder() if swaps else array.dtype
    room = np.zeros(math.prod(shape) * dtype.itemsize + 1, np.uint8)
    view = np.ndarray(shape, dtype, room, pick(rng, 0, 0, 1))
    view = view[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view = view[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def assert_same(got, want, exact, context):
    assert (got.shape, got.dtype.name) == (want.shape, want.dtype.name), context
    if exact and not is_float(want.dtype):
        np.testing.assert_array_equal(got, want, err_msg=str(context))
        return
    got, want, name = got.astype(float), want.astype(float), want.dtype.name
    rtol = 0 if exact else TOLERANCE.get(name, 1e-11)
    scale = abs(want[np.isfinite(want)]).max(initial=1)
    # An integer norm is rounded from a float, which may fall on either side of a tie.
    atol = rtol * scale if name in TOLERANCE else 1
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=str(context))


def assert_matches_reference(operation, inputs, exact, out=None):
    wanted = reference.run(operation, *inputs)
    results = kernels.prepare(operation, inputs, out)(*inputs, *(out or ()))
    context = (operation, [array.strides for array in (*inputs, *results)])
    for got, want in zip(results, wanted, strict=True):
        assert_same(got, want, exact, context)
    return results


def is_exact(pool):
    reduction, integers = pool.reduction, not any(map(is_float, (pool.dtype, pool.result_type)))
    return reduction.selects or reduction == Mode() or (reduction.linear and integers)
