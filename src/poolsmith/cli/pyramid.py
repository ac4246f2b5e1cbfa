"""`poolsmith pyramid`: a file as a multiscale OME-Zarr or a cloud-optimised GeoTIFF."""

from pathlib import Path
from typing import Annotated

import typer

from poolsmith.cli import file_options
from poolsmith.core.errors import PoolingError


def _read_number(text: str) -> float:
    """An integer stays exact, as a 64-bit label must."""
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise PoolingError(f"--nodata {text!r}: must be a number, or nan") from None


def command(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="An image, raster, array, variable or plate.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .zarr or .tif to write.")],
    levels: Annotated[
        int | None, typer.Option(help="How many, with level 0. By default until one is small.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="mean, median, max or mode. By default mode for classes, else mean."),
    ] = None,
    factors: Annotated[
        str | None, typer.Option(help="From each level to the next, such as z=1,y=2,x=2.")
    ] = None,
    layout: file_options.Layout = None,
    series: file_options.Series = None,
    nodata: Annotated[
        str | None, typer.Option(help="The value of missing cells. By default the file's own.")
    ] = None,
    raw: file_options.Raw = False,
    zarr_format: file_options.ZarrFormat = None,
    scheduler: file_options.Scheduler = None,
) -> None:
    """Write a multiscale OME-Zarr, or a cloud-optimised GeoTIFF with its overviews."""
    from rich.console import Console

    from poolsmith.files.pyramid.job import pyramid
    from poolsmith.files.pyramid.levels import read_factors
    from poolsmith.files.pyramid.recipes import PyramidJob

    missing = None if nodata is None else _read_number(nodata)
    steps = {} if factors is None else read_factors(factors)
    job = PyramidJob(
        source, output, levels, method, layout, series, missing, raw, zarr_format, scheduler, steps
    )
    typer.echo("\n".join(pyramid(job, Console(stderr=True))))
