"""Arguments that the commands on array files share."""

from typing import Annotated

import typer

Layout = Annotated[
    str | None,
    typer.Option(help="The input's axes, such as DHW, NHWC or TCZYX. By default the file's own."),
]
Series = Annotated[int | None, typer.Option(help="Which image of a TIFF with several, from 0.")]
Raw = Annotated[
    bool,
    typer.Option("--raw", help="Pool the stored numbers: no mask, nodata, alpha or palette."),
]
ZarrFormat = Annotated[int | None, typer.Option(help="2 or 3. By default the input's, or else 3.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, not on local threads."),
]
