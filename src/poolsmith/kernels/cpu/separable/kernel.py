"""The window kernel: for each tile, its stages in turn."""

from typing import NamedTuple

from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import I32, Int, Value, known, select, smaller
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.separable.geometry import Run, TileAxis
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.recipe import Recipe
from poolsmith.kernels.cpu.separable.rows import Input, Output, Partials, Readable, Tile
from poolsmith.kernels.cpu.separable.sizes import KernelSizes
from poolsmith.kernels.cpu.separable.stage import LEAST_SHARE

_INVALID_OPERATION = 1  # the flag in x86's MXCSR register


class WindowKernel(NamedTuple):
    recipe: Recipe

    @property
    def array_count(self) -> int:
        return len(self.recipe.elements) + self.recipe.scaled

    def emit(self, frame: Frame) -> None:
        code, recipe = frame.code, self.recipe
        sizes: KernelSizes[Int] = frame.sizes
        zeros = (sizes.input_zero, sizes.output_zero)
        reducer = Reducer(code, recipe.arithmetic, zeros, sizes.ratio_bits)
        watch = None if recipe.arithmetic.nan_safe else _NanWatch(code)
        prepared = code.stack(1)
        code.store(prepared, -1)

        def run(task: Int) -> None:
            tile = Tile(frame, recipe, reducer, self._axes(sizes, task))
            columns = tile.row.outputs.start

            def prepare() -> None:
                recipe.stages[-1].prepare_columns(tile)
                code.store(prepared, columns)

            if len(recipe.stages) > 1:
                code.branch(~code.load(prepared).equals(columns), prepare, likely=False)
            _run_stages(tile)
            if watch is not None:
                code.branch(watch.triggered(), frame.report, likely=False)

        frame.tasks(run)
        if watch is not None:
            watch.restore()

    def _axes(self, sizes: KernelSizes[Int], task: Int) -> list[TileAxis]:
        """The tile of a task. Columns change last, so that what is prepared for them lasts."""
        row, tiling = len(sizes.extents) - 1, sizes.tiling
        first_in_vectors = row + 1 - self.recipe.stages[-1].vector_dims
        order = [n for n in (*reversed(range(row)), row) if not known(tiling.counts[n], 1)]
        runs = [Run(0, extent.count) for extent in sizes.extents]
        for number in order:
            tiles, tile, count = tiling.counts[number], tiling.tiles[number], runs[number].length
            which = task
            if number != order[-1]:
                task = task // tiles
                which = which - task * tiles
            start = which * tile
            if isinstance(count, int) and isinstance(tile, int) and count % tile == 0:
                runs[number] = Run(start, tile)
            elif number < first_in_vectors:
                runs[number] = Run(start, smaller(count - start, tile))
            else:
                # The last tile takes from the one before, so that both hold whole vectors.
                latest = select(tiles > 1, count - tile // LEAST_SHARE, 0)
                start = smaller(start, latest)
                stop = select(which + 1 < tiles, smaller(start + tile, latest), count)
                runs[number] = Run(start, stop - start)
        return list(map(TileAxis, self.recipe.forms, sizes.extents, runs))


def _run_stages(tile: Tile) -> None:
    stages, runs = tile.recipe.stages, [axis.cells for axis in tile.axes]
    source: Readable = Input(tile)
    for number, stage in enumerate(stages):
        runs = [tile.axes[n].outputs if n in stage.dims else run for n, run in enumerate(runs)]
        if number == len(stages) - 1:
            stage.emit(Pass(tile, stage, runs, source, Output(tile)))
            return
        corner = [run.start for run in runs]
        if (margin := stages[number + 1].margin) is not None:
            corner[-1] = tile.row.reach.start - margin
        partials = Partials(tile, tile.sizes.tiling.buffers[number], corner)
        stage.emit(Pass(tile, stage, runs, source, partials))
        source = partials


class _NanWatch:
    """x86's max instructions mishandle NaN but raise a sticky flag for it, which costs nothing."""

    def __init__(self, code: Code) -> None:
        self._code, self._word = code, code.stack(1)
        self._saved = self._read()
        self._write(self._saved & ~_INVALID_OPERATION)

    def triggered(self) -> Value:
        return (self._read() & _INVALID_OPERATION).equals(_INVALID_OPERATION)

    def restore(self) -> None:
        self._write(self._saved)

    def _read(self) -> Value:
        self._code.intrinsic("llvm.x86.sse.stmxcsr", self._code.pointer(self._word))
        return self._code.load(self._word, I32)

    def _write(self, value: Value) -> None:
        self._code.store(self._word, value)
        self._code.intrinsic("llvm.x86.sse.ldmxcsr", self._code.pointer(self._word))
