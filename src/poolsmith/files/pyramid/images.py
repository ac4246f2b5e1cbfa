"""One multiscale OME-Zarr image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.core.dtypes import element_type
from poolsmith.core.pool import Spec
from poolsmith.core.windows import ceil_div
from poolsmith.files import blocks
from poolsmith.files.arrays import BoxReader, Stored, ZarrStyle
from poolsmith.files.formats import ome_zarr, stores
from poolsmith.files.formats.raw import TiledScratch, scratch_folder
from poolsmith.files.pyramid import chunks, filling, levels
from poolsmith.files.pyramid.filling import Recipe, Target
from poolsmith.files.pyramid.grid import CHUNK_SIDES, Grid
from poolsmith.files.pyramid.levels import Level
from poolsmith.files.workers import Workers


def grid_of(recipe: Recipe) -> Grid:
    source = recipe.coding.view(recipe.source)
    stored = list(source.chunks or (1,) * len(source.shape))
    if (samples := recipe.coding.samples) is not None:
        stored[samples] = source.shape[samples]
    step = levels.step_between(recipe.levels[0], recipe.levels[:2][-1])
    factors = {axis: step[axis] for axis in recipe.template.axis}
    return Grid.plan(Spec(source.shape, source.dtype), factors, tuple(stored), source.axes_by_speed)


def line(name: object, recipe: Recipe, number: int) -> str:
    shape, _, meaning = recipe.levels[number]
    size = f"{'x'.join(map(str, shape))} {element_type(recipe.source.dtype)}"
    how = f", by {recipe.method}" if number else ""
    return f"{name}: {size} ({meaning.codes.replace('S', 'C')}){how}"


def write(
    team: Workers,
    output: Path,
    folder: Path,
    recipe: Recipe,
    version: int,
    notes: Mapping[str, Any],
) -> set[str]:
    """`notes` are the input's own, as `ome_zarr.notes_of` gives them. Returns the facts it kept."""
    source, dtype = recipe.source, element_type(recipe.source.dtype)
    meaning, (block, chunk) = recipe.levels[0].meaning, grid_of(recipe)
    style = (source.zarr or ZarrStyle(version))._replace(version=version)
    ome_zarr.create_image(folder, [(s, m) for s, _, m in recipe.levels], dtype, version)
    with (
        stores.held_back(folder / stores.GROUP_METADATA[version]) as witness,
        scratch_folder(folder / "levels") as scratches,
    ):
        targets, later = [], []
        for number, (shape, factors, about) in enumerate(recipe.levels):
            spec, sides = Spec(shape, dtype), tuple(map(min, chunk, shape))
            shard = None
            if style.shards and version == 3:  # a task's whole part of the level
                part = block if number > 1 else tuple(map(ceil_div, block, factors))
                shard = blocks.shard_for(spec, sides, part)
            place = folder / str(number)
            array = chunks.create(place, spec, sides, style._replace(shards=shard), about)
            store = stores.Store(output, array, witness)
            write = (
                store.write if shard else chunks.ChunkWriter(store, place, chunks.codec_of(style))
            )
            if number < 2:
                targets.append(Target(store.read, write, sides))
            else:  # a block's part of it is less than a chunk
                tile = tuple(map(ceil_div, block, factors))
                scratch = TiledScratch.create(output, scratches / str(number), spec, tile)
                targets.append(Target(scratch.read, scratch.write))
                later.append((Stored(*spec, scratch.read, about), write, shard or sides))
        filling.fill(team, recipe, block, targets)
        for stored, write, unit in later:
            filling.copy(team, stored, write, unit)
        ranges = [] if "omero" in notes else _channel_ranges(targets[-1].read, recipe.levels[-1])
    ome_zarr.complete(folder, recipe.method, meaning, dtype, ranges, notes)
    held = {*stores.HELD_FACTS, "cell sizes"}
    held |= {"channel names", "band names"} if ranges or "omero" in notes else set()
    held |= {"georeferencing"} if meaning.place and meaning.place.is_upright else set()
    held |= {"palette"} if recipe.method == "mode" else set()
    return held & set(meaning.facts())


def _channel_ranges(read: BoxReader, level: Level) -> list[tuple[float, float]]:
    """For viewers, if the channels have names: the values in the middle of the smallest level."""
    meaning, codes = level.meaning, level.meaning.codes.replace("S", "C")
    lengths = dict(zip(codes, level.shape, strict=True))
    if "channel names" not in meaning.facts() or len(meaning.channels) != lengths.get("C", 1):
        return []
    reach = CHUNK_SIDES[3 if "Z" in lengths else 2] // 2
    middle = {c: range(n)[max(n // 2 - reach, 0) : n // 2 + reach] for c, n in lengths.items()}
    ranges = []
    for channel in range(len(meaning.channels)):
        runs = middle | {"T": range(1), "C": range(channel, channel + 1)}
        cells = read(tuple(runs[code] for code in codes)).astype(float)
        cells = cells[np.isfinite(cells) & ~np.isin(cells, meaning.missing)]
        ranges.append((float(cells.min()), float(cells.max())) if cells.size else (0.0, 1.0))
    return ranges
