"""A few hundred jobs that nobody tuned, each beside what its user would otherwise call."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith import ndimage
from poolsmith.bench import peers
from poolsmith.bench.contest import admitted, check_ours
from poolsmith.bench.draws import Draw, LayerDraw, drawn
from poolsmith.bench.jobs import COLUMNS, Job, mean_of, measured
from poolsmith.bench.settings import Settings
from poolsmith.bench.tables import Column, Table
from poolsmith.bench.timing import Timed
from poolsmith.bench.workload import Workload, channels_first
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import import_extra

JOBS = 300
_LARGE_CELLS = 100_000
_WORST = 10
_NAMES = {"avg": "mean"}
_SCIPY_NAMES = {"max": "maximum", "min": "minimum", "avg": "uniform", "median": "median"}
_SCIPY_MODES = {"edge": "nearest", "reflect": "mirror", "symmetric": "reflect"}
_BLOCK_REDUCE = """
import sys, numpy as np
from skimage.measure import block_reduce
x, side = np.load(sys.argv[1]), int(sys.argv[3])
whole = x[: len(x) // side * side, : x.shape[1] // side * side]
np.save(sys.argv[2], block_reduce(whole, (side, side, 1)[: x.ndim], getattr(np, sys.argv[4])))
"""

_peer = partial(import_extra, extra="bench")


def run(settings: Settings) -> list[Table]:
    _peer("cv2").setNumThreads(settings.threads)
    _peer("torch").set_num_threads(settings.threads)
    draws, rows = {str(draw): draw for draw in drawn(settings.seed, JOBS)}, list[dict[str, Any]]()
    with tempfile.TemporaryDirectory() as folder:
        for name in settings.track(settings.pick(draws)):
            row = measured(name, job_of(draws[name], settings.threads, Path(folder)), settings)
            rows.append(row | {"way": draws[name].way, "cells": math.prod(draws[name].shape)})
    raced = sorted((row for row in rows if "speedup" in row), key=lambda row: row["speedup"])
    large = [row for row in raced if row["cells"] > _LARGE_CELLS]
    summary = {
        Column("mean", "Geometric mean", "ratio"): mean_of(raced, "speedup"),
        Column("mean_large", f"Of those over {_LARGE_CELLS:,} cells", "ratio"): mean_of(
            large, "speedup"
        ),
        Column("lost", "Jobs under 1x", "number"): sum(row["speedup"] < 1 for row in raced),
    }
    return [
        Table("wide", f"{len(rows)} jobs from seed {settings.seed}", COLUMNS, rows),
        Table("worst_large", f"The worst of over {_LARGE_CELLS:,} cells", COLUMNS, large[:_WORST]),
        Table("worst", "The worst of all", COLUMNS, raced[:_WORST], summary),
    ]


def job_of(draw: Draw | LayerDraw, threads: int, folder: Path) -> Job:
    if isinstance(draw, LayerDraw):
        return _layer_job(draw, threads)
    x, name, attributes = draw.cells(), f"{draw.function}_pool", draw.attributes
    op = ps.operator("array", name, **attributes)
    function = partial(getattr(ps, name), **attributes)
    method, side = _NAMES.get(draw.function, draw.function), attributes.get("kernel")
    if attributes.get("padding") == "causal":
        data = _peer("pandas").DataFrame(x) if draw.way == "pandas" else x
        rivals = (
            _moving(draw, x, method)
            if draw.way == "numpy"
            else {"pandas": _rolling(draw, data, method)}
        )
        flat = draw.way == "pandas" and x.ndim == 1
        return Job.of(op, x[:, None] if flat else x, rivals, partial(function, data))
    if draw.way == "ndimage":
        ours, theirs = (_filter(module, draw, x) for module in (ndimage, _peer("scipy.ndimage")))
        return Job(ours, {"SciPy": theirs}, (x.nbytes, x.nbytes))
    if draw.way == "xarray":
        dims = ("y", "x", "band")[: x.ndim]
        grid = _peer("xarray").DataArray(
            x, {d: np.arange(n) for d, n in zip(dims, x.shape, strict=True)}
        )
        coarsened = {
            "xarray": lambda: getattr(grid.coarsen(y=side, x=side, boundary="trim"), method)()
        }
        return Job.of(op, x, coarsened, partial(function, grid, axis=dims[:2]))
    if draw.way == "dask":
        dask, sides = _peer("dask.array"), dict.fromkeys((0, 1), side)
        lazy = dask.from_array(x, (1200, 1200, -1)[: x.ndim])
        coarsened = {
            "Dask": lambda: dask.coarsen(getattr(np, method), lazy, sides, True).compute(
                num_workers=threads
            )
        }
        return Job.of(op, x, coarsened, lambda: function(lazy).compute(num_workers=threads))
    if draw.way == "command":
        return _command_job(draw, op, x, folder)
    return Job.of(op, x, dict(_image_peers(draw, x)), partial(function, x))


def _moving(draw: Draw, x: Array, method: str) -> dict[str, Timed]:
    rivals = {"pandas": _rolling(draw, _peer("pandas").DataFrame(x).squeeze(axis=1), method)}
    if move := getattr(_peer("bottleneck"), f"move_{method}", None):
        rivals["bottleneck"] = partial(
            move, x, draw.attributes["kernel"], draw.attributes["min_count"], 0
        )
    return rivals


def _rolling(draw: Draw, frame: Any, method: str) -> Timed:
    window = draw.attributes["kernel"]
    fewest = draw.attributes["min_count"]
    given = {"std": (0,), "quantile": (0.9,)}
    return lambda: getattr(frame.rolling(window, fewest), method)(*given.get(method, ()))


def _filter(module: Any, draw: Draw, x: Array) -> Timed:
    mode = _SCIPY_MODES[draw.attributes["pad_mode"]]
    if draw.function == "weighted":
        radius = len(draw.attributes["weights"]) // 2
        return partial(
            module.gaussian_filter, x, radius / 8**0.5, mode=mode, radius=radius, axes=(0, 1)
        )
    function = getattr(module, f"{_SCIPY_NAMES[draw.function]}_filter")
    return partial(function, x, draw.attributes["kernel"], mode=mode, axes=(0, 1))


def _image_peers(draw: Draw, x: Array) -> Iterator[tuple[str, Timed]]:
    """Of these, the ones that refuse the job or give other values are left out."""
    cv2, function, side = _peer("cv2"), draw.function, draw.attributes.get("kernel", 0)
    if mode := draw.attributes.get("pad_mode"):
        borders = {
            "edge": cv2.BORDER_REPLICATE,
            "reflect": cv2.BORDER_REFLECT_101,
            "symmetric": cv2.BORDER_REFLECT,
        }
        box, weights = np.ones((side, side), np.uint8), np.array(draw.attributes.get("weights", 1))
        blur = partial(cv2.blur, ksize=(side, side), borderType=borders[mode])
        real = x.dtype if x.dtype.kind == "f" else np.dtype(float)
        yield (
            "OpenCV",
            {
                "max": lambda: cv2.dilate(x, box),
                "min": lambda: cv2.erode(x, box),
                "avg": lambda: blur(x),
                "sum": lambda: cv2.boxFilter(
                    x,
                    -1 if real == x.dtype else cv2.CV_32S,
                    (side, side),
                    normalize=False,
                    borderType=borders[mode],
                ),
                "median": lambda: cv2.medianBlur(x, side),
                "var": lambda: (
                    blur(np.square(x, dtype=real)) - blur(x.astype(real, copy=False)) ** 2
                ),
                "weighted": lambda: cv2.sepFilter2D(
                    x, -1, weights, weights, borderType=borders[mode]
                ),
            }[function],
        )
        if function in (*_SCIPY_NAMES, "weighted"):
            yield "SciPy", _filter(_peer("scipy.ndimage"), draw, x)
        return
    rows, columns = draw.attributes.get("size") or (n // side for n in x.shape[:2])
    whole = x[: rows * side, : columns * side] if side else x
    if function in ("area", "avg"):
        yield "OpenCV", partial(cv2.resize, whole, (columns, rows), interpolation=cv2.INTER_AREA)
    if function in ("max", "min", "sum", "avg"):
        yield "NumPy's slices", partial(_by_slices, whole, side, function)
    if function in ("median", "var"):
        yield (
            "NumPy",
            lambda: getattr(np, function)(
                whole.reshape(rows, side, columns, side, *x.shape[2:]), (1, 3)
            ),
        )


def _by_slices(x: Array, side: int, function: str) -> Array:
    merge = {"max": np.maximum, "min": np.minimum}.get(function, np.add)
    wide = x.dtype if merge is not np.add or x.dtype.kind == "f" else np.dtype("int64")
    x = reduce(partial(merge, dtype=wide), [x[tap::side] for tap in range(side)])
    x = reduce(merge, [x[:, tap::side] for tap in range(side)])
    return x if function != "avg" else x / side**2 if x.dtype.kind == "f" else x // side**2


def _command_job(draw: Draw, op: ps.Operator, x: Array, folder: Path) -> Job:
    """From file to file, each side in a process of its own."""
    source, target = folder / "x.npy", folder / "y.npy"
    np.save(source, x)

    def python(*arguments: object) -> Array:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return np.asarray(np.load(target))

    method, side = _NAMES.get(draw.function, draw.function), draw.attributes["kernel"]
    script = partial(python, "-c", _BLOCK_REDUCE, source, target, side, method)
    ours = partial(python, "-m", "poolsmith", "run", op, source, "-o", target)
    return Job.of(op, x, {"scikit-image": script}, ours)


def _layer_job(draw: LayerDraw, threads: int) -> Job:
    layer, work = draw.layer, Workload(draw.layer)
    if draw.way == "numpy":
        check_ours(work, ours := layer.ordinary_call(*work.our_inputs()))
        calls = admitted(work, peers.installed(), threads, layer.layout)[0]
        return Job(
            ours, {str(entry): peer.call for entry, peer in calls.items()}, work.traffic, agree=None
        )
    torch, window = _peer("torch"), (layer.kernel, layer.stride, layer.pad)
    name, arguments = {
        "max": ("MaxPool", window),
        "avg": ("AvgPool", (*window, False, False)),
        "l2": ("LPPool", (2.0, *window[:2])),
        "adaptive_max": ("AdaptiveMaxPool", window[:1]),
    }.get(layer.op, ("AdaptiveAvgPool", window[:1]))
    plain, module = (
        torch.nn.Sequential(getattr(torch.nn, f"{name}{layer.rank}d")(*arguments)) for _ in range(2)
    )
    x = torch.from_numpy(channels_first(work.our_inputs()[0], layer.layout))
    if draw.way == "tensor":
        return Job(partial(layer.pool("first"), x), {"PyTorch": partial(plain[0], x)}, work.traffic)
    if draw.way.endswith("backend"):  # both sides then pay for torch.compile's own guards
        torch.compiler.reset()
        plain, module = (
            torch.compile(m, backend=b, dynamic=False)
            for m, b in ((plain, "eager"), (module, "poolsmith"))
        )
    else:
        module = ps.torch.accelerate(module)
    if not draw.way.startswith("train"):
        return Job(partial(module, x), {"PyTorch": partial(plain, x)}, work.traffic)
    x, grad = x.requires_grad_(), torch.ones_like(plain(x))

    def step(model: Any) -> Any:
        return torch.autograd.grad(model(x), x, grad)[0]

    return Job(partial(step, module), {"PyTorch": partial(step, plain)}, (sum(work.traffic),) * 2)
