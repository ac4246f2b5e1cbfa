"""Pooling that is exact in each framework's meaning, through generated vector kernels."""

import importlib
from typing import TYPE_CHECKING

from poolsmith import stored as _stored
from poolsmith.api.functions import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    lp_pool,
    max_pool,
    max_unpool,
    min_pool,
    sum_pool,
)
from poolsmith.api.operator import Operator, operator, parse
from poolsmith.api.statistics import median_pool, mode_pool, quantile_pool, std_pool, var_pool
from poolsmith.api.weighing import area_pool, weighted_pool
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.kernels import get_num_threads, set_num_threads

__version__ = "0.2.0"

__all__ = [
    "Operator",
    "PoolingError",
    "Quant",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "area_pool",
    "avg_pool",
    "get_num_threads",
    "global_avg_pool",
    "global_max_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "median_pool",
    "min_pool",
    "mode_pool",
    "operator",
    "parse",
    "quantile_pool",
    "set_num_threads",
    "std_pool",
    "sum_pool",
    "var_pool",
    "weighted_pool",
]

# Pickles and tracebacks then hold the names that will last.
Operator.__module__ = PoolingError.__module__ = Quant.__module__ = __name__
_stored.answer_to_old_names(__name__)

if TYPE_CHECKING:  # a checker that saw `__getattr__` would accept any misspelt name
    from poolsmith import models as models
    from poolsmith import ndimage as ndimage
    from poolsmith import npu as npu
    from poolsmith import torch as torch
else:

    def __getattr__(name: str) -> object:
        # These load on first use, so that importing poolsmith loads no extra.
        if name in ("models", "ndimage", "npu", "torch"):
            return importlib.import_module(f"poolsmith.{name}")
        raise AttributeError(f"module 'poolsmith' has no attribute {name!r}")
