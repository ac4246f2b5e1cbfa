"""Layers and an effort small enough for tests, which judge the method and never a speed."""

from dataclasses import replace

from poolsmith.bench.layers import Layer, read_layers
from poolsmith.bench.settings import Settings
from poolsmith.bench.timing import Effort

QUICK = Settings(effort=Effort(rounds=1, turn=0, warm_up=0))


def shrunk(layer: Layer) -> Layer:
    """The same pool on a few channels and windows, with sides that differ."""
    step = layer.stride or 1
    size = tuple(
        layer.kernel + (side - layer.kernel) % step + (2 + axis) * step
        for axis, side in enumerate(layer.size)
    )
    return replace(layer, n=min(layer.n, 2), c=min(layer.c, 16), size=size)


LISTED = read_layers("layers.csv") | read_layers("extra.csv")
SMALL = {name: shrunk(layer) for name, layer in LISTED.items()}
