"""`poolsmith translate`."""

import warnings
from typing import Annotated

import typer

from poolsmith.cli import options


def command(
    operator: options.OperatorText,
    to: Annotated[str, typer.Option("--to", metavar="DIALECT", help="Such as tflite or rknpu.")],
    shape: options.ShapeText = None,
    dtype: options.DTypeText = None,
    input_quant: options.InputQuantText = None,
    output_quant: options.OutputQuantText = None,
) -> None:
    """Print the equal operator of another dialect, or the first output cell that differs."""
    usual = "float32" if input_quant is None else "int8"
    source, lengths, element = options.read_operator(operator, shape, dtype, usual)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below
        result = source.translate(
            to,
            lengths,
            dtype=element,
            input_quant=options.read_quant(input_quant),
            output_quant=options.read_quant(output_quant),
        )
    # The rest are comments, so that the whole output can be passed on as an operator.
    print(result)
    if result.input_shape != lengths:
        print(f"# takes shape {','.join(map(str, result.input_shape))}")
    if result.input_quant:
        print(f"# with input_quant={result.input_quant}, output_quant={result.output_quant}")
    for difference in result.differences:
        print(f"# may differ in {difference}")
