"""`poolsmith bench`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from poolsmith.bench import suites
from poolsmith.bench.charts import check_chart_path, save_chart
from poolsmith.bench.settings import Settings
from poolsmith.bench.tables import show
from poolsmith.bench.timing import Effort
from poolsmith.core.atomic import check_writable
from poolsmith.core.errors import PoolingError


def command(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Workloads to run, such as 'yolo-*'; else all."),
    ] = None,
    suite: Annotated[str, typer.Option(help=f"One of: {', '.join(suites.SUITES)}.")] = "layers",
    device: Annotated[str, typer.Option(help="cpu, or cuda for an NVIDIA GPU.")] = "cpu",
    threads: Annotated[int, typer.Option(help="Threads for every contestant.")] = 1,
    rounds: Annotated[int, typer.Option(help="Turns that each contestant gets.")] = Effort.rounds,
    seed: Annotated[int, typer.Option(help="From which the wide suite draws its jobs.")] = 0,
    json: Annotated[Path | None, typer.Option(help="Save every figure to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Time poolsmith beside every installed peer and the memory floor."""
    paths = [check_writable(path) for path in (json, plot) if path]
    if len(set(paths)) < len(paths):
        raise PoolingError(f"--json and --plot both name {json}: each needs a file of its own")
    if plot:
        check_chart_path(plot)
    errors = Console(stderr=True)
    with Progress(
        console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    ) as progress:
        settings = Settings(threads, only or (), Effort(rounds), progress, seed)
        outcome = suites.run(suite, settings, device)
    console, footer = Console(), (outcome.setting, outcome.software)
    for table in outcome.tables:
        show(table, console)
    print(*footer, sep="\n")
    if json:
        outcome.save_json(json)
    if plot:
        save_chart(outcome.tables, footer, plot)
