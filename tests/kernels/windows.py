"""Seeded calls of the sliding functions, and what NumPy alone makes of them."""

import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from poolsmith.core.dtypes import finite_range, is_float
from tests.kernels.cases import pick

PAD_MODES = ("edge", "reflect", "symmetric", "wrap")


def geometry(rng, kernels=(1, 2, 3, 3, 4, 5, 7, 12), dilations=(1, 1, 1, 2), far=True):
    """A shape, and the arguments that say where windows lie. Pads may be longer than an axis."""
    rank = pick(rng, 1, 2, 2, 2, 3)
    kernel = [pick(rng, *kernels[: 5 if rank == 3 else None]) for _ in range(rank)]
    dilation = [pick(rng, *dilations) for _ in kernel]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    pads = [
        pick(rng, (n // 2,) * 2, (n - 1, 0), rng.integers(0, 2 * n + 3 if far else n, 2).tolist())
        for n in spans
    ]
    longest = {1: 700, 2: 70, 3: 12}[rank]
    sizes = [
        max(int(rng.integers(1, pick(rng, 5, longest, longest))), n - sum(pad), 1 if far else n)
        for n, pad in zip(spans, pads, strict=True)
    ]
    channels = pick(rng, 1, 1, 2, 3, 5, 20)
    first = pick(rng, 0, 1)
    shape = (min(channels, 3), *sizes) if first else (*sizes, channels)
    arguments = {
        "kernel": kernel,
        "stride": [pick(rng, 1, 1, 1, 2, 3, k, 9) for k in kernel],
        "padding": pads,
        "axis": list(range(first, first + rank)),
    }
    return shape, arguments | ({"dilation": dilation} if max(dilation) > 1 else {})


def padded(x, padding, axis, mode, **options):
    widths = [padding[axis.index(n)] if n in axis else (0, 0) for n in range(x.ndim)]
    return np.pad(x, widths, mode, **options)


def windows(x, kernel, stride, padding, axis, dilation=None, pad_mode=None, **_):
    """Each window's taps along a last axis, as a masked array in which padding is masked."""
    footprint = np.array(kernel) if np.array(kernel).dtype == bool else np.ones(kernel, bool)
    dilation = dilation or [1] * len(axis)
    spans = [(k - 1) * d + 1 for k, d in zip(footprint.shape, dilation, strict=True)]
    steps = [slice(None, None, stride[axis.index(n)] if n in axis else 1) for n in range(x.ndim)]
    taps = (*steps, *(slice(None, None, d) for d in dilation))
    cells, real = (
        sliding_window_view(padded(a, padding, axis, pad_mode or "constant"), spans, axis)[taps]
        for a in (x, np.ones(x.shape, bool))
    )
    return np.ma.array(cells[..., footprint], mask=~real[..., footprint])


def by_numpy(reduce, x, dtype=None, skipna=False, nodata=None, min_count=None, **where):
    """`reduce` of each window's present cells in float64, as a result of this dtype stores it."""
    taps = windows(x.astype(float), **where)
    absent = taps.mask | (np.isnan(taps.data) & skipna) | (taps.data == nodata)
    result = np.full(absent.shape[:-1], np.nan if nodata is None else nodata, float)
    counts = (~absent).sum(-1)
    with warnings.catch_warnings(action="ignore"):
        for count in np.unique(counts[counts >= (min_count or 1)]):
            chosen = counts == count
            result[chosen] = reduce(taps.data[chosen][~absent[chosen]].reshape(-1, count), axis=-1)
    dtype = np.dtype(dtype or x.dtype)
    return result if is_float(dtype) else np.clip(np.rint(result), *finite_range(dtype))
