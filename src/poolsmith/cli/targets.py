"""`poolsmith targets`."""

import json
from typing import Annotated

import typer

from poolsmith.cli.model_options import AsJson


def command(
    target: Annotated[
        str | None, typer.Argument(help="A target's name or TOML file, to show its limits.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the targets, or show the limits of one and their sources."""
    from poolsmith.report import targets
    from poolsmith.rewrite import load_target, target_names

    chips = list(map(load_target, target_names() if target is None else [target]))
    if as_json:
        print(json.dumps(list(map(targets.as_json, chips)), indent=2))
    elif target is None:
        targets.show_all(chips)
    else:
        targets.show(chips[0])
