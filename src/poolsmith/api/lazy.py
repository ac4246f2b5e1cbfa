"""The intake of Dask arrays. Imported only once there is one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolsmith.api import intake
from poolsmith.chunked.graph import Chunked, pooled
from poolsmith.core.dtypes import element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Operation
from poolsmith.core.pool import Spec, Windowed


def call(describe: Callable[..., Operation], x: Any, options: Sequence[Any], out: Any) -> Any:
    """An operator's result for a Dask array: one lazy array, or a pair of them."""
    if out is not None:
        raise PoolingError(
            "out cannot be used with a Dask array, whose result is lazy: "
            "write the result with its store method"
        )
    if any(map(math.isnan, x.shape)):
        raise PoolingError(
            f"x has unknown chunk sizes (shape {x.shape}), and windows need known ones: "
            "call x.compute_chunk_sizes() first"
        )
    if not isinstance(x._meta, np.ndarray):
        raise PoolingError(f"x has {type(x._meta).__name__} chunks: they must be NumPy arrays")
    intake.as_array(x._meta, "x")  # refuses masked chunks
    operation = describe([Spec(x.shape, element_type(x.dtype))], *options)
    if not isinstance(operation, Windowed):
        raise intake.not_lazy("x")
    values, *indices = run(operation, x)
    if not x.dtype.isnative and operation.result_type == operation.dtype:
        values = values.astype(x.dtype)
    return (values, *indices) if indices else values


def run(pool: Windowed, x: Any) -> tuple[Any, ...]:
    if hasattr(type(x), "expr"):
        raise PoolingError(
            "x comes from Dask's query planning, whose arrays cannot be built from a graph: "
            "set array.query-planning to False before dask.array is imported"
        )
    return pooled(pool, Chunked(x.chunks, x.name, x, intake=intake.as_array))
