"""Pooling that is exact in each framework's meaning, through generated vector kernels."""

import importlib
from types import ModuleType

from poolsmith.api.functions import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    lp_pool,
    max_pool,
    max_unpool,
)
from poolsmith.api.operator import operator, parse
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.kernels import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "PoolingError",
    "Quant",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "get_num_threads",
    "global_avg_pool",
    "global_max_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "operator",
    "parse",
    "set_num_threads",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use, so that importing poolsmith loads no extra.
    if name in ("models", "npu", "torch"):
        return importlib.import_module(f"poolsmith.{name}")
    raise AttributeError(f"module 'poolsmith' has no attribute {name!r}")
