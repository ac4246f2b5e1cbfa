"""The arrays of a pyramid's levels, written a whole chunk at a time."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import import_extra
from poolsmith.core.pool import Spec
from poolsmith.files.arrays import ZarrStyle, cannot, require_in_sight
from poolsmith.files.formats import store_notes, stores
from poolsmith.files.meaning import Meaning

BLOSC = {"cname": "lz4", "clevel": 5}
"""With shuffled bytes: OME-Zarr's customary codec."""


def codec_of(style: ZarrStyle) -> dict[str, Any]:
    codec = store_notes.in_reach(style).codec
    return {"id": "blosc", **BLOSC, "shuffle": 1} if codec is None else codec


def create(folder: Path, spec: Spec, chunk: Shape, style: ZarrStyle, meaning: Meaning) -> Any:
    keys = {"name": "v2" if style.version == 2 else "default", "separator": "/"}
    style = style._replace(key_encoding=keys, codec=codec_of(style))
    spec = Spec(spec.shape, spec.dtype.newbyteorder("<"))
    return stores.create_array(folder, spec, chunk, style, meaning, overwrite=True)


@dataclass(frozen=True)
class ChunkWriter:
    """Zarr's own path for any selection costs several times as much as this codec does."""

    store: stores.Store
    folder: Path
    codec: dict[str, Any]

    def __call__(self, box: Box, block: Array) -> None:
        """`box` holds whole chunks, but for those at the array's far edges."""
        name, array = self.store.name, self.store.array
        require_in_sight("write", name, self.store.witness)
        sides, block, made = array.chunks, np.ma.getdata(block), None
        encoder = import_extra("numcodecs", "ome").get_codec(self.codec) if self.codec else None
        chunk = np.zeros(sides, block.dtype.newbyteorder("<"))
        axes = [
            [run[i : i + n] for i in range(0, len(run), n)]
            for run, n in zip(box, sides, strict=True)
        ]
        try:
            for held in product(*axes):
                cells = block[subscript(held, box)]
                if cells.shape != sides:
                    chunk[...] = 0
                _copy(cells, chunk[subscript(held, held)])
                index = tuple(run.start // n for run, n in zip(held, sides, strict=True))
                path = self.folder / array.metadata.encode_chunk_key(index)
                if index[:-1] != made:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    made = index[:-1]
                path.write_bytes(encoder.encode(chunk) if encoder else chunk.data)
        except OSError as error:
            raise cannot("write", name, error) from error


def _copy(cells: Array, target: Array) -> None:
    """NumPy copies short rows about twice as fast if each is one element."""
    if cells.dtype == target.dtype and cells.strides[-1] == cells.itemsize:
        row = f"V{cells.shape[-1] * cells.itemsize}"
        cells, target = cells.view(row), target.view(row)
    target[...] = cells
