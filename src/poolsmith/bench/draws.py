"""Jobs drawn from a seed, over what users call, on what, and how."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from poolsmith.bench.layers import Layer
from poolsmith.core.borders import PAD_MODES
from poolsmith.core.dtypes import Array, Shape

_FEWEST_CELLS, _MOST_CELLS = 100, 16_000_000
_MOST_RANKED_TAPS = 30_000_000  # peers take seconds for so many
_NUMBERS = ("uint8", "uint8", "uint16", "int16", "int32", "int64", "float32", "float32", "float64")
VIEWS = {
    "plain": lambda x: x,
    "reversed": lambda x: np.flip(np.flip(x, 0).copy(), 0),
    "mirrored": lambda x: np.flip(np.flip(x, 1 % x.ndim).copy(), 1 % x.ndim),
    "transposed": lambda x: x.swapaxes(0, 1 % x.ndim).copy().swapaxes(0, 1 % x.ndim),
    "spaced": lambda x: x.repeat(2, 0)[::2],
}


class Draw(NamedTuple):
    """A call of an array function, over the first one or two axes."""

    way: str
    function: str
    attributes: dict[str, Any]
    shape: Shape
    dtype: str
    view: str

    def __str__(self) -> str:
        told = [self.attributes.get(key) for key in ("kernel", "size", "padding", "pad_mode")]
        told += [len(self.attributes.get("weights", ())), self.attributes.get("skipna") and "gaps"]
        window = ["x".join(map(str, t)) if isinstance(t, tuple) else str(t) for t in told if t]
        shape, view = "x".join(map(str, self.shape)), [self.view] * (self.view != "plain")
        return "-".join([self.way, self.function, *window, shape, self.dtype, *view])

    def cells(self) -> Array:
        rng = np.random.default_rng(0)
        x = (rng.random(self.shape) * (8 if self.function == "mode" else 200)).astype(self.dtype)
        if self.attributes.get("skipna"):
            x[rng.random(self.shape) < 0.1] = np.nan
        return np.asarray(VIEWS[self.view](x))


class LayerDraw(NamedTuple):
    way: str
    layer: Layer

    def __str__(self) -> str:
        layer = self.layer
        shape = "x".join(map(str, layer.shape))
        window = f"k{layer.kernel}s{layer.stride}p{layer.pad}"
        return f"{self.way}-{layer.op}-{window}-{shape}-{layer.layout}-{layer.dtype}"

    @property
    def shape(self) -> Shape:
        return self.layer.shape


def drawn(seed: int, count: int) -> Iterator[Draw | LayerDraw]:
    for number in range(count):
        dice = _Dice([seed, number])
        yield dice.pick(dice.layer, dice.layer, dice.image, dice.image, dice.signal)()


class _Dice:
    def __init__(self, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)
        # Evenly on a logarithmic scale, but that the larger of two is taken.
        share = self._rng.random(2).max()
        self._cells = _FEWEST_CELLS * (_MOST_CELLS / _FEWEST_CELLS) ** share

    def pick(self, *options: Any) -> Any:
        return options[self._rng.integers(len(options))]

    def _sides(self, cells: float, rank: int, least: int) -> Shape:
        sides = cells ** (1 / rank) * self._rng.uniform(0.75, 1.33, rank)
        return tuple(max(int(side), least) for side in sides)

    def layer(self) -> LayerDraw:
        way = self.pick(
            "numpy", "numpy", "tensor", "accelerate", "backend", "train", "train-backend"
        )
        ops = ["max", "max", "avg", "avg", "global_avg", "adaptive_avg", "adaptive_max", "l2"]
        ops += ["argmax", "unpool", "max_backward", "avg_backward"] * (way == "numpy")
        op, rank = self.pick(*ops), self.pick(1, 2, 2, 2, 2, 3)
        windows = [
            (2, 2, 0),
            (3, 2, 1),
            (3, 2, 0),
            (3, 1, 1),
            (5, 1, 2),
            (4, 4, 0),
            (7, 3, 0),
            (9, 1, 4),
        ]
        kernel, stride, pad = self.pick(
            *windows[: 1 if op == "unpool" else 4 if rank == 3 else None]
        )
        if op.startswith(("global", "adaptive")):
            kernel, stride, pad = 1 if op == "global_avg" else self.pick(2, 3, 6, 7), 0, 0
        dtypes = ["float32"] * 4 + ["float16", "float64"]
        dtype = self.pick(*dtypes, *["int8", "uint8"] * (way == "numpy" and op in ("max", "avg")))
        dtype = dtype if op in ("max", "avg") and rank < 3 else "float32"
        cells = min(self._cells, _MOST_CELLS / 2)
        channels = min(self.pick(3, 16, 24, 64, 256, 1000), max(int(cells) // 7**rank, 1))
        batch = min(self.pick(1, 1, 2, 8), max(int(cells) // (channels * 14**rank), 1))
        size = self._sides(cells / batch / channels, rank, max(kernel, 4))
        layout = self.pick("first", "last")
        layer = Layer(
            "", op, layout, dtype, batch, channels, size, kernel, stride, pad * (op != "l2")
        )
        return LayerDraw(way, layer)

    def image(self) -> Draw:
        way = self.pick(*["numpy"] * 6, "ndimage", "ndimage", "xarray", "dask", "command")
        filters = way == "ndimage" or (way == "numpy" and self.pick(True, True, False))
        functions = ["max", "min", "avg", "avg", "median", *["weighted"] * filters]
        functions += (
            []
            if way == "ndimage"
            else ["var", "sum", *["area", "mode"] * (way == "numpy" and not filters)]
        )
        function, dtype, cells = self.pick(*functions), self.pick(*_NUMBERS), self._cells
        side = (
            self.pick(3, 3, 5, 7, 9, 15, 25, 51, 101)
            if filters
            else self.pick(2, 2, 2, 3, 4, 8, 10)
        )
        if function in ("median", "var", "mode"):
            side = min(side, 15)
            cells = min(cells, _MOST_RANKED_TAPS / (side**2 if filters else 10))
        channels = self.pick((), (), (3,), (4,))
        shape = (*self._sides(cells / math.prod(channels), 2, side), *channels)
        attributes: dict[str, Any] = {"kernel": side}
        if function == "weighted":
            bell = np.exp(-(np.linspace(-2, 2, side) ** 2))
            attributes = {"weights": (bell / bell.sum()).tolist()}
        if function == "area":
            attributes = {"size": tuple(max(int(n / (side + 0.3)), 1) for n in shape[:2])}
        if filters:
            mode = "symmetric" if way == "ndimage" else self.pick(*PAD_MODES[:3])
            attributes |= {"stride": 1, "padding": "same", "pad_mode": mode}
        view = self.pick(*["plain"] * 6, *VIEWS) if way != "command" else "plain"
        if function == "sum" and dtype in ("uint8", "uint16", "int16"):
            attributes["dtype"] = "int32"  # as OpenCV gives it
        dtype = "uint16" if function == "mode" and "float" in dtype else dtype
        return Draw(way, function, attributes | {"axis": (0, 1)}, shape, dtype, view)

    def signal(self) -> Draw:
        way = self.pick("numpy", "numpy", "pandas")
        function = self.pick("avg", "avg", "max", "sum", "median", "std", "quantile")
        columns, gaps = self.pick((), (), (2,), (5,), (12,), (100,)), self.pick(False, False, True)
        length = max(int(min(self._cells, _MOST_CELLS / 8) / math.prod(columns)), 20)
        window = min(self.pick(3, 5, 12, 30, 100, 365, 2000), length // 2)
        attributes = {"kernel": window, "stride": 1, "padding": "causal", "axis": 0, "skipna": gaps}
        attributes |= {"min_count": 1 if gaps else self.pick(1, window)} | (
            {"q": 0.9} if function == "quantile" else {}
        )
        view = self.pick(*["plain"] * 4, "reversed", "transposed") if way == "numpy" else "plain"
        return Draw(
            way, function, attributes, (length, *columns), self.pick("float32", "float64"), view
        )
