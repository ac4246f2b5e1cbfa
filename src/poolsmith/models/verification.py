"""Running a model before and after `legalize`, on the same inputs."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.core.dtypes import Array, DType
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.models.model_file import Runtime
from poolsmith.models.pool_node import DynamicShape, compatible, show_sizes

_DYNAMIC_LENGTH = 128  # survives the five or six halvings of a usual network


class Verification:
    """The original runs at once, so that bad data is refused before anything is written."""

    def __init__(self, runtime: Runtime, source: Path, data: Any) -> None:
        self._runtime, self._seeded = runtime, data is None
        generator = np.random.default_rng(0)
        if data is None:
            self._inputs = {n: _seeded(generator, *spec) for n, spec in runtime.inputs.items()}
        else:
            self._inputs = _given(data, runtime.inputs)
        try:
            self._before = runtime.run(source, self._inputs)
        except Exception as error:
            advice = "; give it --data or --shape" if data is None else ""
            raise PoolingError(
                f"cannot verify: {runtime.name} does not run {source} as it is{advice} ({error})"
            ) from error

    def report(self, output: Path, *, same_bytes: bool) -> dict[str, Any]:
        """`same_bytes` says that every rewrite was graded so, and that nothing may differ."""
        outputs, fault = [], None
        try:
            after = self._runtime.run(output, self._inputs)
        except Exception as error:
            fault = f"{self._runtime.name} does not run {output}: {error}"
        else:
            outputs = [_compared(name, y, after[name]) for name, y in self._before.items()]
            fault = None if outputs else "the model has no output to compare"
            for entry in outputs:
                if entry["largest_difference"] is None:
                    fault = f"output {entry['name']!r} differs in shape, or where it is not finite"
                elif same_bytes and entry["largest_difference"]:
                    fault = f"output {entry['name']!r} differs, though no rewrite should change it"
                elif not entry["compared"]:
                    advice = "; give it --data" if self._seeded else ""
                    fault = f"output {entry['name']!r} has no finite number to compare{advice}"
        return {
            "runtime": self._runtime.name,
            "inputs": {name: list(x.shape) for name, x in self._inputs.items()},
            "seeded": self._seeded,
            "outputs": outputs,
            "fault": fault,
        }


def _seeded(generator: np.random.Generator, declared: DynamicShape, dtype: DType) -> Array:
    shape = [n or (_DYNAMIC_LENGTH if axis else 1) for axis, n in enumerate(declared)]
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape)).astype(dtype)
    # Wide integers are ids, masks or lengths, of which only small ones are sure to be valid.
    codes = dtype.kind in "iu" and dtype.itemsize <= 2
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if codes else (0, 1)
    return np.asarray(generator.integers(low, high, shape, endpoint=True)).astype(dtype)


def _given(data: Any, wanted: Mapping[str, tuple[DynamicShape, DType]]) -> dict[str, Array]:
    arrays = _loaded(Path(data)) if isinstance(data, str | os.PathLike) else data
    if not isinstance(arrays, Mapping):
        if len(wanted) != 1:
            raise PoolingError(f"data: needs an .npz with an array for each of {', '.join(wanted)}")
        arrays = dict.fromkeys(wanted, arrays)
    for name in arrays:
        if name not in wanted:
            raise unknown("input in the data", name, wanted)
    inputs = {}
    for name, (shape, dtype) in wanted.items():
        if name not in arrays:
            raise PoolingError(f"data: has no array for the input {name!r}")
        x = np.asarray(arrays[name])
        # NumPy saves float64 unless told otherwise, so floats are converted; codes are not.
        fits = x.dtype.kind == dtype.kind == "f" or np.can_cast(x.dtype, dtype)
        if not (fits and compatible(shape, x.shape)):
            raise PoolingError(
                f"data: {name!r} is {x.dtype} of shape {show_sizes(x.shape)}, but the model takes "
                f"{dtype} of shape {show_sizes(shape)}"
            )
        inputs[name] = x.astype(dtype, order="C")
    return inputs


def _loaded(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            return dict(stored) if isinstance(stored, Mapping) else stored
    except OSError as error:
        raise PoolingError(f"cannot read the data {path}: {error.strerror}") from error
    except Exception as error:  # NumPy passes on whatever its parsers and zlib raise
        raise PoolingError(
            f"cannot read the data {path}: it is damaged, or is not .npy or .npz"
        ) from error


def _compared(name: str, before: Any, after: Any) -> dict[str, Any]:
    parts = [list(_arrays(output)) for output in (before, after)]
    a, b = (np.concatenate([np.empty(0), *(part.ravel() for part in each)]) for each in parts)
    old_shapes, new_shapes = ([part.shape for part in each] for each in parts)
    finite, difference = np.isfinite(a), None
    alike = old_shapes == new_shapes and np.array_equal(a[~finite], b[~finite], equal_nan=True)
    if alike and np.isfinite(b[finite]).all():
        difference = float(abs(a[finite] - b[finite]).max(initial=0))
    largest = float(abs(a[finite]).max(initial=0))
    return {
        "name": name,
        "largest_difference": difference,
        "largest_value": largest,
        "compared": int(finite.sum()),
    }


def _arrays(output: Any) -> Iterator[Array]:
    """The numbers in a tensor, or in a sequence or a map of them. Text holds none."""
    if isinstance(output, list | dict):
        for part in output.values() if isinstance(output, dict) else output:
            yield from _arrays(part)
    elif output is not None and (array := np.asarray(output)).dtype.kind not in "OSU":
        yield array.astype(float)
