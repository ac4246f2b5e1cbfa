"""Seeded cases for MIOpen, and the parts of the library that need no GPU.

An answer is the workspace and the output's shape; what the logged line parses to; and for float32,
the values and indices of the naive forward kernel.
"""

import numpy as np

from poolsmith.core.dtypes import element_type
from poolsmith.dialects.frameworks.miopen_driver import read_driver_line
from tests.vendors.libraries.judging import VENDORS, Case, Draws, Driver, counted, decoded

_TYPES = {"float16": 0, "float32": 1, "bfloat16": 5}
_MODES = ("max", "average", "average_inclusive")
_PADDINGS = ("default", "same", "valid")
_INDEX_TYPES = ("uint8", "uint16", "uint32", "uint64")


def _logged(attributes, shape):
    """What a logged line can say, as numbers. It has no padding mode and no index type."""
    given, rank = attributes.get, len(shape) - 2
    by_plane = given("index_mode") == "image" if given("index_mode") else rank == 3
    window = [
        np.broadcast_to(given(*name), rank) for name in (["lens"], ["pads", 0], ["strides", 1])
    ]
    first = (shape[0], shape[-1], *shape[1:-1]) if given("layout") else shape
    # With one channel, or one cell a plane, the strides of both layouts are the same.
    last = bool(given("layout")) and first[1] > 1 and max(first[2:]) > 1
    return np.array(
        [_MODES.index(given("mode")), by_plane, last, *np.ravel(window), *first], "int64"
    )


class Described(Case):
    def ours(self, compiled=False):
        (x,), op = self.inputs, self.operator
        shape = op.output_shape(x.shape)
        if self.attributes.get("layout"):
            shape = (shape[0], shape[-1], *shape[1:-1])
        facts = np.array([op.workspace_size(x.shape, x.dtype), *shape], "int64")
        values = super().ours(compiled) if x.dtype == "float32" else ()
        return facts, _logged(self.attributes, x.shape), *values


def draw(seed):
    draws = Draws(seed)
    rank, mode = draws.one(2, 2, 3), draws.one("max", *_MODES)
    lens = [draws.between(1, 7 - rank) for _ in range(rank)]
    attributes = {
        "mode": mode,
        "lens": lens,
        "pads": [draws.between(0, k // 2 + draws.chance(0.1)) for k in lens],
        "strides": [draws.between(1, 3) for _ in lens],
        "padding_mode": draws.one("default", "default", *_PADDINGS),
        "index_type": draws.one(*_INDEX_TYPES),
        "index_mode": draws.one("mask", "image"),
    }
    sizes = [max(k + draws.between(-2 * draws.chance(0.1), 11 - 3 * rank), 1) for k in lens]
    shape = [draws.between(1, 3), draws.between(1, 3), *sizes]
    if draws.chance(0.4):
        attributes["layout"] = "NHWC" if rank == 2 else "NDHWC"
        shape.append(shape.pop(1))
    x = draws.array(shape, "float32").astype(element_type(draws.one("float32", *_TYPES)))
    return Described("miopen", "Pooling", attributes, (x,), {"return_indices": mode == "max"})


class Library:
    def __init__(self):
        home = VENDORS / "miopen"
        folder = home / "root/usr/lib/x86_64-linux-gnu"
        (home / "driver").stat()
        loader = folder / "ld-linux-x86-64.so.2", "--library-path", f"{folder}:{home}"
        self.driver = Driver(*loader, home / "driver", MIOPEN_ENABLE_LOGGING_CMD="1")

    def __call__(self, case):
        (x,), given = case.inputs, case.attributes.get
        last = bool(given("layout"))
        first = np.moveaxis(x, -1, 1) if last else x
        reply, self.log = self.driver.ask(
            _TYPES[x.dtype.name],
            _MODES.index(given("mode")),
            _PADDINGS.index(given("padding_mode")),
            _INDEX_TYPES.index(given("index_type")),
            given("index_mode") == "image",
            last,
            *(word for name in ("lens", "pads", "strides") for word in counted(given(name))),
            *counted(first.shape),
            first.astype("float32").tobytes().hex(),
        )
        if isinstance(arrays := decoded(reply, ("int64", "float32", "uint64")), str):
            return arrays
        facts, values, indices = arrays
        line = read_driver_line(self.log)
        assert line.dtype == x.dtype.name, self.log
        results = [values, indices.astype(given("index_type"))][: 1 + (given("mode") == "max")]
        results = [array.reshape(facts[1:]) for array in results if x.dtype == "float32"]
        read = _logged(line.definition.attributes, line.shape)
        return facts, read, *(np.moveaxis(array, 1, -1) if last else array for array in results)
