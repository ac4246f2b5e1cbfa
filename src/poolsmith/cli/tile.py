"""`poolsmith tile`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from poolsmith.cli import options
from poolsmith.core.errors import PoolingError
from poolsmith.core.inputs import keep_inputs


def command(
    operator: options.OperatorText,
    shape: options.ShapeText = None,
    chip: Annotated[
        str, typer.Option(help="cv183x, cv182x, cv181x, cv180x, or a chip file.")
    ] = "cv183x",
    dtype: Annotated[str | None, typer.Option(help="int8 (the default) or bfloat16.")] = None,
    input_quant: options.InputQuantText = None,
    output_quant: options.OutputQuantText = None,
    seed: Annotated[int, typer.Option(help="For the simulated data.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    listing: Annotated[
        bool, typer.Option("--listing", help="Print the commands too; with --json, to stderr.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Save the program: .cvimodel for the vendor's runtime, or JSON."
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw tiles, memory and timeline: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Tile a pool into an NPU's local memory, simulate it, and compare with the reference."""
    from poolsmith import npu
    from poolsmith.npu.chip import chip_names
    from poolsmith.npu.cvitek import container
    from poolsmith.npu.verify import verified
    from poolsmith.report import tiling, tiling_plot

    op, lengths, element = options.read_operator(operator, shape, dtype, "int8")
    source, result = options.read_quant(input_quant), options.read_quant(output_quant)
    outputs = list(filter(None, (output, plot)))
    keep_inputs(outputs, {} if chip in chip_names() else {Path(chip): "the chip"})
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise PoolingError(f"--output and --plot both name {plot}: give each a file of its own")
    program = npu.compile(
        op, lengths, chip=chip, dtype=element, input_quant=source, output_quant=result
    )
    if output and output.suffix.lower() == container.SUFFIX:
        container.check_storable(program.chip, (*program.inputs, program.output))
    report = verified(program, op, seed, input_quant=source, output_quant=result)
    if output:
        program.save(output)
    if plot:
        tiling_plot.draw(program, plot)
    if listing:
        typer.echo(f"{program}\n", err=as_json)
    print(json.dumps(report, indent=2) if as_json else tiling.summary(report))
    if not report["verified"]:
        raise typer.Exit(1)
