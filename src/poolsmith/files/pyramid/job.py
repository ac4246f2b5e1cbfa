"""One run of `poolsmith pyramid`."""

import os
from pathlib import Path

from rich.console import Console

from poolsmith.core.dtypes import element_type
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.core.pool import Spec
from poolsmith.files import workers
from poolsmith.files.arrays import cannot, show_notes
from poolsmith.files.formats import raster_writing, stores
from poolsmith.files.formats.tiff.writing import SUFFIXES, names_ome
from poolsmith.files.meaning import FACTS
from poolsmith.files.pyramid import filling, hierarchy, images
from poolsmith.files.pyramid.recipes import PyramidJob, recipe_of


def pyramid(job: PyramidJob, console: Console) -> list[str]:
    """Write the pyramid, and describe each level in a line."""
    if job.raw and job.nodata is not None:
        raise PoolingError("--raw leaves no cell out, and --nodata leaves some out: give one")
    stores.check_format(job.zarr_format)
    stores.group_format(job.output)
    stores.refuse_inside(job.output, job.input)
    real = Path(os.path.realpath(job.output))
    if Path(os.path.realpath(job.input)).is_relative_to(real):
        raise cannot("write", job.output, "it holds the input, which would be lost")
    if job.output.suffix.lower() in SUFFIXES and not names_ome(job.output):
        return _optimised_geotiff(job, console)
    if not stores.names_a_store(job.output):
        reason = "a pyramid's name must end in .zarr, or in .tif for a GeoTIFF that is not OME"
        raise cannot("write", job.output, reason)
    if stores.image_around(real):
        raise cannot("write", job.output, "it is a level of an image, which needs an array there")
    import_extra("ngff_zarr", "ome")
    return hierarchy.write(job, console)


def _optimised_geotiff(job: PyramidJob, console: Console) -> list[str]:
    import_extra("rasterio", "geo")
    if job.zarr_format:
        raise PoolingError(f"--zarr-format is for a .zarr output, not {job.output}")
    recipe = recipe_of(job, hierarchy.level_zero(job.input), for_map=True)
    source, levels, dtype = recipe.source, recipe.levels, element_type(recipe.source.dtype)
    specs = [Spec(level.shape, dtype) for level in levels]
    with (
        raster_writing.writing_levels(
            job.output, specs, levels[0].meaning, address=source.address
        ) as scratches,
        workers.started(job.scheduler, console) as team,
    ):
        targets = [filling.Target(scratch.read, scratch.write) for scratch in scratches]
        if source.address:
            targets[0] = filling.Target(source.read, None, source.chunks)
        filling.fill(team, recipe, images.grid_of(recipe).block, targets, stretches=True)
    lost = {"channel names", "white as zero", *(() if source.meaning.place else ["cell sizes"])}
    show_notes(console, source, job.output, set(levels[0].meaning.facts()) & set(FACTS) - lost)
    return [images.line(f"{job.output}, level {n}", recipe, n) for n in range(len(levels))]
