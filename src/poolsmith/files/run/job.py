"""One run of an operator, from files to files."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from poolsmith.api import effects, labelled
from poolsmith.api.operator import Operator, definition_of, describe_forward
from poolsmith.core.boxes import whole_box
from poolsmith.core.dtypes import Shape, element_type
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.core.pool import Spec
from poolsmith.core.quant import Quant
from poolsmith.files import coding, declared, readings, workers
from poolsmith.files.arrays import (
    BoxWriter,
    Stored,
    ZarrStyle,
    cannot,
    refuse_replacing,
    show_notes,
)
from poolsmith.files.coding import Coding
from poolsmith.files.formats import datasets, stores
from poolsmith.files.formats.sources import open_source, spec_of
from poolsmith.files.run import layouts, outputs
from poolsmith.files.run.layouts import Fit, rearranged
from poolsmith.files.run.outputs import Kind, Output

# Below this, starting Dask takes longer than the whole run.
STREAMING_BYTES = 128 * 2**20
# The functions that make sense of labels and of bits.
_KEEP_NUMBERS = (
    "max_pool",
    "min_pool",
    "mode_pool",
    "sum_pool",
    "adaptive_max_pool",
    "global_max_pool",
    "max_unpool",
)


@dataclass(frozen=True)
class FileJob:
    operator: Operator
    inputs: Sequence[Path]
    output: Path
    indices: Path | None = None
    layout: str | None = None
    input_quant: Quant | None = None
    output_quant: Quant | None = None
    zarr_format: int | None = None
    chunks: Shape | None = None
    scheduler: str | None = None
    series: int | None = None
    raw: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {
            "return_indices": self.indices is not None,
            "input_quant": self.input_quant,
            "output_quant": self.output_quant,
        }


def run(job: FileJob, console: Console) -> list[str]:
    """Write the job's outputs, and describe each in a line."""
    paths = [job.output] if job.indices is None else [job.output, job.indices]
    files = outputs.checked(paths, job.inputs, job.zarr_format, job.chunks)
    address = datasets.address_of(job.inputs[0])
    needs_one_array = job.raw or job.series or any(job.options.values()) or len(job.inputs) > 1
    if address and files[0].can_be_dataset and not needs_one_array:
        return _run_dataset(job, address, console)
    return _run_array(job, files, console)


def _run_dataset(job: FileJob, address: datasets.Address, console: Console) -> list[str]:
    """Through the same code as a Dataset in Python."""
    definition: Any = definition_of(job.operator)
    if job.scheduler is not None and not stores.names_a_store(job.output):
        raise cannot("write", job.output, "a cluster's workers cannot share NetCDF; use .zarr")
    if job.layout is not None:
        layouts.require_one_layout(job.operator, job.layout)
        if not definition.native:
            raise PoolingError(f"--layout cannot arrange a whole dataset for {job.operator}")
        definition = replace(definition, layout=job.layout if definition.axis is None else None)
    refuse_replacing(job.output, address.part_of)
    source = datasets.open_dataset(address)
    try:
        if not definition.native and (names := labelled.gridded(source)):
            definition = layouts.for_dataset(definition, source[names[0]])
        result = Operator(definition)(datasets.in_blocks(address, source))
    except PoolingError as error:
        raise cannot("pool", address.path, error) from error
    node = stores.node_at(address.container)
    style = None if node is None else ZarrStyle(node.metadata.zarr_format)
    version = stores.style_for(job.output, style, job.zarr_format).version
    with workers.started(job.scheduler, console) as team:
        datasets.write(job.output, result, source, version, job.chunks, team.compute)
    return [
        f"{job.output / str(name)}: {_size(result[name])} ({', '.join(result[name].dims)})"
        for name in labelled.gridded(result)
    ]


def _run_array(job: FileJob, files: list[Output], console: Console) -> list[str]:
    path = job.inputs[0]
    opened, others = _opened(job, files[0])
    definition, first = definition_of(job.operator), opened
    skips = effects.can_skip(definition) and job.input_quant is None and not job.raw
    if skips:
        definition, first = declared.skipping_missing(definition, first, path)
    if not job.raw:
        definition = layouts.for_classes(definition, first, job.layout)
    fit = layouts.fit(Operator(definition), first, spec_of(path, first), job.layout)
    definition, name = definition_of(fit.operator), str(job.operator)
    meaning = readings.relabelled(first.meaning, fit.codes, _given_layout(job))
    first = replace(first, meaning=meaning)
    code = Coding(element_type(first.dtype), fit.operation.outputs[0].dtype)
    if not (skips or job.raw):
        first = declared.refusing_missing(name, definition, fit.operation, first, path)
    if skips or (effects.refuses_gaps(definition) and not job.raw):
        declares = "missing value" in files[0].held(first)
        code = coding.chosen(definition, fit.operation, meaning, declares, fit.idle)
    if 0 not in fit.operation.outputs[0].shape:
        effect = effects.effect_of(definition, fit.operation)
        meaning = declared.after(effect, name, meaning, path, job.raw)
    coded = replace(fit, operator=Operator(code.applied_to(definition)))
    results, is_lazy = _results(job, coded, code, [first, *others])
    if len(results) > len(files):
        raise PoolingError(f"{job.operator} also gives indices: name their file with --indices")
    samplings = fit.samplings(results[0].shape, first.shape)
    meaning = meaning.sampled(samplings) if samplings else meaning.without_places()
    meanings = code.meaning_after(meaning), meaning.without_values()
    with ExitStack() as stack:
        writers: list[BoxWriter] = []
        # The last one opened is finished first. Let that be the values, whose encoding can fail.
        for number, file in reversed(list(enumerate(files))):
            results[number], writing = file.writing(results[number], first, meanings[number])
            writers.insert(0, stack.enter_context(writing))
        if is_lazy:
            from poolsmith.files import streaming

            with workers.started(job.scheduler, console) as team:
                team.compute(streaming.stored_in(results, writers))
        else:
            for write, result in zip(writers, results, strict=True):
                write(whole_box(result.shape), result)
    kept = set(meanings[0].facts()) & files[0].held(first)
    if results[0].dtype != first.dtype:
        kept.discard("palette")
    show_notes(console, first, job.output, kept)
    layout = "" if "?" in fit.stored else f" ({job.layout or fit.stored})"
    return [f"{f.path}: {_size(result)}{layout}" for f, result in zip(files, results, strict=True)]


def _size(array: Any) -> str:
    return f"{'x'.join(map(str, array.shape))} {array.dtype}"


def _given_layout(job: FileJob) -> str | None:
    return job.layout or layouts.own_layout(job.operator)


def _opened(job: FileJob, output: Output) -> tuple[Stored, list[Stored]]:
    path, *others = job.inputs
    layout, definition = _given_layout(job), definition_of(job.operator)
    if layout and not job.layout and readings.is_tensors(layout) and "C" in layout:
        layout = None  # an image is arranged in this one, which says nothing of the file
    is_mode = definition.native and definition.name == "mode_pool"
    first = open_source(path, job.series, layout, entries=is_mode or job.raw)
    rest = [open_source(other, None, layout) for other in others]
    for written, source in product(filter(None, (job.output, job.indices)), (first, *rest)):
        refuse_replacing(written, source.part_of)
    if first.shown and not job.raw and _pools_what_is_shown(definition, first, output):
        first = first.shown
    held = output.held(first)
    needs_value = "mask" not in held and "missing value" in held
    needs_value |= first.meaning.masked_by_band and output.kind(first) is not Kind.PICTURE
    if first.meaning.masked and needs_value and not job.raw:
        first = declared.mask_as_missing(first)
    return first, rest


def _pools_what_is_shown(definition: Any, stored: Stored, output: Output) -> bool:
    """For a PNG or a JPEG, and where an average of palette entries or of bits would be nonsense."""
    if output.kind(stored) is Kind.PICTURE:
        votes = definition.native and definition.name == "mode_pool" and stored.meaning.labels
        return not (votes and stored.dtype == np.uint8)
    if not stored.meaning.labels and (stored.dtype != bool or "dtype" in definition.attributes):
        return False
    return not definition.native or definition.name not in _KEEP_NUMBERS


def _results(
    job: FileJob, fit: Fit, code: Coding, sources: Sequence[Stored]
) -> tuple[list[Any], bool]:
    """In the files' layout, and whether they are Dask arrays."""
    first, *others = sources
    view = layouts.arranged(code.view(first), fit)
    pool = _streamed_pool(job, fit.operator, view, sources)
    if pool is None:
        arrays = [np.ma.getdata(source.read(whole_box(source.shape))) for source in others]
        # An input of another rank is no picture: it is ONNX's output_shape, or it will be refused.
        arrays = [
            rearranged(a, fit.stored, fit.taken) if a.ndim == len(first.shape) else a
            for a in arrays
        ]
        found = fit.operator(view.read(whole_box(view.shape)), *arrays, **job.options)
        found = found if isinstance(found, tuple) else (found,)
        found = [result.astype(element_type(result.dtype), copy=False) for result in found]
        values, *indices = (rearranged(result, fit.taken, fit.stored) for result in found)
        return [code.decoded(values), *indices], False
    import_extra("dask.array", "dask")
    from poolsmith.files import streaming

    values, *indices = (rearranged(r, fit.taken, fit.stored) for r in streaming.pooled(pool, view))
    return [streaming.decoded(values, code), *indices], True


def _streamed_pool(
    job: FileJob, operator: Operator, view: Stored, sources: Sequence[Stored]
) -> Any:
    """The pool to run block by block, or None if the job runs in one piece."""
    large_store = any(source.zarr and source.nbytes > STREAMING_BYTES for source in sources)
    large = view.nbytes > STREAMING_BYTES and find_spec("dask")
    if not (large or large_store or view.zarr or job.scheduler is not None):
        return None
    one_array = len(sources) == 1 == len(definition_of(operator).input_names)
    if one_array and view.nbytes and not definition_of(operator).settles:
        spec = Spec(view.shape, element_type(view.dtype))
        operation = describe_forward(operator, [spec], **job.options)
        if effects.windows_by_axis(operation) and not (view.loaded and job.scheduler is not None):
            return operation
    if large_store or job.scheduler is not None:
        raise PoolingError(
            f"{job.operator} on {job.inputs[0]} cannot run in blocks, as a cluster or a large "
            "store needs: only a pool with regular windows can, of one input, not PNG or JPEG"
        )
    return None
