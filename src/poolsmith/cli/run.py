"""`poolsmith run`: an operator, from files to files."""

from pathlib import Path
from typing import Annotated

import typer

from poolsmith.api.operator import parse
from poolsmith.cli import file_options, options
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError


def _read_chunks(text: str | None) -> Shape | None:
    try:
        return None if text is None else options.read_shape(text)
    except PoolingError:
        raise PoolingError(f"--chunks {text!r}: must be lengths, such as 64,64,64") from None


def command(
    operator: options.OperatorText,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="A .npy, image, raster, NetCDF or Zarr each."),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .npy, .png, .jpg, .tif, .nc or .zarr to write."),
    ],
    indices: Annotated[Path | None, typer.Option(help="Also write a max pool's indices.")] = None,
    layout: file_options.Layout = None,
    series: file_options.Series = None,
    raw: file_options.Raw = False,
    input_quant: options.InputQuantText = None,
    output_quant: options.OutputQuantText = None,
    zarr_format: file_options.ZarrFormat = None,
    chunks: Annotated[
        str | None, typer.Option(help="A Zarr output's chunk shape, such as 64,64,64.")
    ] = None,
    scheduler: file_options.Scheduler = None,
) -> None:
    """Pool arrays, images, maps and datasets. Zarr stores and large files are streamed."""
    from rich.console import Console

    from poolsmith.files.run.job import FileJob, run

    job = FileJob(
        parse(operator),
        inputs,
        output,
        indices,
        layout,
        options.read_quant(input_quant),
        options.read_quant(output_quant),
        zarr_format,
        _read_chunks(chunks),
        scheduler,
        series,
        raw,
    )
    typer.echo("\n".join(run(job, Console(stderr=True))))
