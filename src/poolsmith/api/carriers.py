"""Arrays that carry more than numbers. Each kind has a module that pools it and keeps the rest."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolsmith.api import effects, intake
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec, check_specs
from poolsmith.dialects.definition import Definition


@dataclass(frozen=True)
class Runner:
    """Runs any definition with the options of the user's call, on whatever a carrier holds."""

    make: Callable[[Definition], Callable[..., Any]]
    options: dict[str, Any]

    def __call__(self, definition: Definition, *inputs: Any) -> tuple[Any, ...]:
        results = self.make(definition)(*inputs, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def can_skip(self, definition: Definition) -> bool:
        return effects.can_skip(definition) and self.options.get("input_quant") is None


def call(run: Runner, definition: Definition, inputs: Sequence[Any], out: Any) -> Any:
    kind = intake.carrier_kind(inputs[0])
    results = importlib.import_module(f"poolsmith.api.{kind}").pooled(run, definition, *inputs)
    if out is None:
        return tuple(results) if len(results) > 1 else results[0]
    # `out` takes the numbers alone, which is the caller's choice. A mask cannot be left so.
    numbers = [intake.as_array(_numbers(result), "the result for out") for result in results]
    targets = intake.as_outputs(out, numbers)
    if len(targets) != len(numbers):
        raise PoolingError(f"out holds {len(targets)} array(s): it must hold {len(numbers)}")
    specs = ([Spec(a.shape, a.dtype) for a in arrays] for arrays in (targets, numbers))
    check_specs(["out"] * len(targets), *specs)
    intake.announce_write(out)
    for target, result in zip(targets, numbers, strict=True):
        target[...] = result
    return (tuple(out) if len(out) > 1 else out[0]) if isinstance(out, tuple | list) else out


def _numbers(result: Any) -> Any:
    return result.data if intake.is_instance(result, "xarray", "DataArray") else result


def cellwise(function: Callable[[Any], Any], cells: Any, dtype: Any) -> Any:
    """A function of each cell on its own, which stays lazy on a Dask array."""
    if intake.is_dask_array(cells):
        return cells.map_blocks(function, meta=np.empty((0,) * cells.ndim, dtype))
    return function(cells)


def cannot_skip(definition: Definition, name: str) -> PoolingError:
    return PoolingError(
        f"{name} has masked or missing cells, which {definition.name} cannot leave out here: "
        "fill them first"
    )
