"""`poolsmith legalize`."""

from pathlib import Path
from typing import Annotated

import typer

from poolsmith.cli.model_options import AsJson, Model, Shapes, TargetText, finish, read_shapes


def command(
    model: Model,
    target: TargetText,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    shape: Shapes = None,
    allow_error: Annotated[
        int,
        typer.Option(
            metavar="STEPS", help="Accept rewrites that are off by this many integer steps."
        ),
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Rewrite the pools that break a target's limits, each with a proof; keep everything else."""
    from poolsmith.models import legalize

    report = legalize(model, target, output, shape=read_shapes(shape), allow_error=allow_error)
    finish(report, as_json)
