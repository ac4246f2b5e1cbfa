"""A pool of a file, as a Dask graph whose blocks go into other files. Needs the dask extra."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from poolsmith.chunked import graph
from poolsmith.core.dtypes import Array
from poolsmith.files import blocks
from poolsmith.files.arrays import BoxWriter, Stored
from poolsmith.files.coding import Coding


def pooled(pool: Any, stored: Stored) -> list[Any]:
    """The pool's outputs as Dask arrays."""
    block = blocks.input_block(pool, stored.chunks or (1,) * len(pool.shape), stored.axes_by_speed)
    blocks.require_few_enough(pool.shape, block)
    chunks = normalize_chunks(block, pool.shape)
    # A fresh name, since the file may have changed since a cluster last saw it.
    source = graph.Chunked(chunks, secrets.token_hex(16), stored.read, stored.chunks is None)
    return list(graph.pooled(pool, source))


def decoded(values: Any, coding: Coding) -> Any:
    if type(coding) is Coding:
        return values
    if coding.samples is not None:
        values = values.rechunk({coding.samples: -1}, method="tasks")
    return values.map_blocks(coding.decoded, meta=np.empty((0,) * values.ndim, coding.result))


def stored_in(results: Sequence[Any], writers: Sequence[BoxWriter]) -> Any:
    """What writes the results into their files, once it is computed."""
    targets: list[Any] = [_Target(writer) for writer in writers]
    return da.store(results, targets, lock=False, compute=False)


@dataclass(frozen=True)
class _Target:
    write: BoxWriter

    def __setitem__(self, subscript: tuple[slice, ...], block: Array) -> None:
        self.write(tuple(range(part.start, part.stop) for part in subscript), block)
