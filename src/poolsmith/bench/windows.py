"""Borders, ranks, spreads, footprints and weights, beside the libraries that are usual for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith.bench.jobs import COLUMNS, Job, is_close, measured
from poolsmith.bench.settings import Settings
from poolsmith.bench.tables import Table
from poolsmith.bench.timing import Timed
from poolsmith.core.borders import PAD_MODES
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import import_extra

IMAGE = (1080, 1920)
VOLUME = (128, 128, 128)
SIGNAL = (1_000_000,)
SQUARE = (2048, 2048)
MAPS = (1, 64, 112, 112)
_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16

_pool = partial(ps.operator, "array")


def _peer(module: str) -> Any:
    return import_extra(module, "bench")


def _cells(shape: Shape, dtype: str, gaps: bool = False) -> Array:
    rng = np.random.default_rng(0)
    x = (rng.random(shape) * (np.iinfo(dtype).max if "int" in dtype else 1)).astype(dtype)
    if gaps:
        x[rng.random(shape) < 0.1] = np.nan
    return x


def _border(name: str, mode: str, dtype: str) -> Job:
    x, zeros = _cells(IMAGE, dtype), _pool(f"{name}_pool", 5, 1, 2)
    job = Job.of(_pool(f"{name}_pool", 5, 1, 2, pad_mode=mode), x, {"zeros": partial(zeros, x)})
    return job._replace(agree=lambda a, b: np.allclose(a[2:-2, 2:-2], b[2:-2, 2:-2]))


def _median(shape: Shape, side: int, dtype: str, gaps: bool = False) -> Job:
    x = _cells(shape, dtype, gaps)
    op = _pool("median_pool", [side] * x.ndim, 1, "same", pad_mode="edge", skipna=gaps)
    peers: dict[str, Timed] = {}
    if not gaps and x.ndim == 2 and (side <= 5 or dtype == "uint8"):
        peers["OpenCV"] = partial(_peer("cv2").medianBlur, x, side)
    elif not gaps:  # which SciPy cannot skip
        peers["SciPy"] = partial(_peer("scipy.ndimage").median_filter, x, side, mode="nearest")
    return Job.of(op, x, peers)


def _moving(name: str, window: int, gaps: bool = False) -> Job:
    x, fewest = _cells(SIGNAL, "float32", gaps), 1 if gaps else window
    rolling = getattr(_peer("polars").Series(x, nan_to_null=True), f"rolling_{name}")
    free = {"ddof": 0} if name == "var" else {}
    peers = {
        "bottleneck": partial(getattr(_peer("bottleneck"), f"move_{name}"), x, window, fewest),
        "polars": partial(rolling, window, min_samples=fewest, **free),
    }
    if name == "var":
        scale, move_var = np.float32(1 - 1 / window), _peer("numbagg").move_var
        peers["numbagg"] = partial(move_var, x, window=window, min_count=fewest)
    elif not gaps:
        peers["SciPy"] = partial(
            _peer("scipy.ndimage").median_filter, x, window, origin=window // 2
        )
    job = Job.of(
        _pool(f"{name}_pool", [window], 1, "causal", skipna=gaps, min_count=fewest), x, peers
    )
    if name != "var":
        return job
    # numbagg has no ddof of 0. Scaling its result is not counted against it.
    return job._replace(agree=lambda a, b: is_close(a, b) or is_close(a, b * scale))


def _blocks(name: str, side: int) -> Job:
    x, count = _cells(SQUARE, "float32"), SQUARE[0] // side
    blocks, reduce = x.reshape(count, side, count, side), getattr(_peer("bottleneck"), f"nan{name}")
    peers = {"bottleneck": lambda: reduce(blocks.swapaxes(1, 2).reshape(count, count, -1), 2)}
    return Job.of(_pool(f"{name}_pool", side), x, peers)


def _local_variance(side: int) -> Job:
    x, blur = _cells(IMAGE, "float32"), partial(_peer("cv2").blur, ksize=(side, side))
    op = _pool("var_pool", side, 1, "same", pad_mode="reflect")
    return Job.of(op, x, {"two cv2.blur": lambda: blur(x * x) - blur(x) ** 2})


def _disk(radius: int) -> Job:
    x, reach = _cells(IMAGE, "uint8"), np.arange(-radius, radius + 1) ** 2
    disk = reach[:, None] + reach <= radius**2
    peers = {"OpenCV": partial(_peer("cv2").dilate, x, disk.view(np.uint8))}
    return Job.of(_pool("max_pool", disk, 1, "same"), x, peers)


def _mode(side: int) -> Job:
    return Job.of(
        _pool("mode_pool", side, 1, "same", pad_mode="edge"), _cells(IMAGE, "uint8") % 8, {}
    )


def _gaussian(taps: int, dtype: str) -> Job:
    x, cv2, sigma = _cells(IMAGE, dtype), _peer("cv2"), taps / 8
    op = _pool(
        "weighted_pool", cv2.getGaussianKernel(taps, sigma).ravel(), 1, "same", pad_mode="reflect"
    )
    job = Job.of(op, x, {"OpenCV": partial(cv2.GaussianBlur, x, (taps, taps), sigma)})
    # On bytes, OpenCV rounds its weights to 8 bits.
    return job if "float" in dtype else job._replace(agree=lambda a, b: np.allclose(a, b, 0, 3))


def _pyr_down() -> Job:
    x, op = _cells(IMAGE, "uint8"), _pool("weighted_pool", _BINOMIAL, 2, 2, pad_mode="reflect")
    return Job.of(op, x, {"OpenCV": partial(_peer("cv2").pyrDown, x)})


def _blur_pool() -> Job:
    x, torch, channels = _cells(MAPS, "float32"), _peer("torch"), MAPS[1]
    weights = torch.tensor(np.outer(_BINOMIAL, _BINOMIAL)).float().repeat(channels, 1, 1, 1)
    convolve = partial(torch.conv2d, torch.from_numpy(x), weights, None, 2, 2, 1, channels)
    return Job.of(_pool("weighted_pool", _BINOMIAL, 2, 2), x, {"PyTorch": convolve})


def _area(size: Shape, channels: int, dtype: str) -> Job:
    x, cv2 = _cells((*IMAGE, channels), dtype).squeeze(), _peer("cv2")
    peers = {"OpenCV": partial(cv2.resize, x, size[::-1], interpolation=cv2.INTER_AREA)}
    return Job.of(_pool("area_pool", size, axis=(0, 1)), x, peers)


_WIDER = ("uint16", "float32")
_JOBS: dict[str, Callable[[], Job]] = {
    **{
        f"border-{name}-{mode}-{t}": partial(_border, name, mode, t)
        for t in ("uint8", "float32")
        for name in ("avg", "max")
        for mode in PAD_MODES
    },
    **{f"median-{k}-uint8": partial(_median, IMAGE, k, "uint8") for k in (3, 5, 7, 9, 15, 31, 63)},
    **{f"median-{k}-{t}": partial(_median, IMAGE, k, t) for t in _WIDER for k in (3, 5, 7, 11, 15)},
    **{f"median-3x3x3-{t}": partial(_median, VOLUME, 3, t) for t in _WIDER},
    **{f"nanmedian-{k}": partial(_median, IMAGE, k, "float32", True) for k in (3, 5, 7, 15)},
    "nanmedian-3x3x3": partial(_median, VOLUME, 3, "float32", True),
    **{
        f"moving-{'nan' * gaps}{name}-{window}": partial(_moving, name, window, gaps)
        for name, gaps in (("median", False), ("median", True), ("var", False))
        for window in (5, 101, 10_001)
    },
    **{
        f"blocks-{name}-{k}": partial(_blocks, name, k)
        for name in ("median", "var")
        for k in (2, 4)
    },
    **{f"var-{k}": partial(_local_variance, k) for k in (3, 7, 15)},
    **{f"disk-{radius}": partial(_disk, radius) for radius in (3, 7, 20)},
    "mode-9": partial(_mode, 9),
    **{
        f"gaussian-{n}-{t}": partial(_gaussian, n, t)
        for t in ("float32", "uint8")
        for n in (9, 25, 81)
    },
    "binomial-uint8": _pyr_down,
    "binomial-maps": _blur_pool,
    **{
        f"area-{name}-{t}": partial(_area, (400, 711), channels, t)
        for t in ("uint8", "float32")
        for name, channels in (("rgb", 3), ("grey", 1))
    },
}


def run(settings: Settings) -> list[Table]:
    _peer("cv2").setNumThreads(settings.threads)
    _peer("torch").set_num_threads(settings.threads)
    rows = [
        measured(name, _JOBS[name](), settings) for name in settings.track(settings.pick(_JOBS))
    ]
    image, volume, square, maps = ("x".join(map(str, s)) for s in (IMAGE, VOLUME, SQUARE, MAPS))
    notes = [
        f"Images are {image}, volumes {volume}, and signals {SIGNAL[0]:,} long. Blocks are of "
        f"{square} cells, and maps {maps}. A job that names no dtype is float32, or uint8 for a "
        "disk or a mode.",
        "A border's peer is poolsmith's own call with plain padding. nan jobs skip 10% of NaN.",
    ]
    return [Table("windows", "Borders, ranks, spreads and weights", COLUMNS, rows, notes=notes)]
