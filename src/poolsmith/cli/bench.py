"""`poolsmith bench`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from poolsmith.bench import suites
from poolsmith.bench.settings import Settings
from poolsmith.bench.timing import Effort
from poolsmith.report.results import show


def command(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Workloads to run, such as 'yolo-*'; else all."),
    ] = None,
    suite: Annotated[str, typer.Option(help=f"One of: {', '.join(suites.SUITES)}.")] = "layers",
    threads: Annotated[int, typer.Option(help="Threads for every contestant.")] = 1,
    rounds: Annotated[int, typer.Option(help="Turns that each contestant gets.")] = Effort.rounds,
    json: Annotated[Path | None, typer.Option(help="Save every figure to this file.")] = None,
) -> None:
    """Time poolsmith beside every installed peer and the memory floor."""
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        outcome = suites.run(suite, Settings(threads, only or (), Effort(rounds), progress))
    console = Console()
    for table in outcome.tables:
        show(table, console)
    console.print(outcome.setting, outcome.software, sep="\n", soft_wrap=True, highlight=False)
    if json:
        outcome.save_json(json)
