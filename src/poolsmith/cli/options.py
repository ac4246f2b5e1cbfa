"""Arguments that several commands share."""

import re
from typing import Annotated

import typer

from poolsmith.api.operator import Operator, definition_of, parse
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.dialects.frameworks.miopen_driver import read_driver_line

OperatorText = Annotated[
    str,
    typer.Argument(
        metavar="OPERATOR",
        help='Such as "max_pool(3, stride=2)", "onnx.GlobalMaxPool()" or a MIOpenDriver line.',
    ),
]
ShapeText = Annotated[
    str | None, typer.Option("--shape", help="The input's shape, such as 1,3,32,32.")
]
DTypeText = Annotated[str | None, typer.Option("--dtype", help="The input's element type.")]
InputQuantText = Annotated[
    str | None, typer.Option("--input-quant", help="The input's SCALE or SCALE,ZERO_POINT.")
]
OutputQuantText = Annotated[
    str | None, typer.Option("--output-quant", help="The output's; by default the input's.")
]


def read_shape(text: str) -> Shape:
    if not re.fullmatch(r"\s*[0-9]{1,18}(\s*[,x]\s*[0-9]{1,18})*\s*", text):
        raise PoolingError(f"--shape {text!r}: must be lengths with commas, such as 1,3,32,32")
    return tuple(int(length) for length in re.split("[,x]", text))


def read_quant(text: str | None) -> Quant | None:
    if text is None:
        return None
    scale, _, zero_point = text.partition(",")
    try:
        numbers = float(scale), int(zero_point or 0)
    except ValueError:
        raise PoolingError(
            f"quantisation {text!r}: must be SCALE or SCALE,ZERO_POINT, such as 0.05,-3"
        ) from None
    return Quant(*numbers)


def read_operator(
    text: str, shape: str | None, dtype: str | None, default_dtype: str | None = None
) -> tuple[Operator, Shape, str]:
    """An operator with the shape and type of its input, which a MIOpenDriver line supplies."""
    if line := read_driver_line(text):
        lengths = line.shape if shape is None else read_shape(shape)
        if not (element := dtype or line.dtype):
            raise PoolingError(
                "MIOpen logs ??? for a type that its driver lacks, such as bfloat16: give --dtype, "
                "or paste the warning above the line too"
            )
        return Operator(line.definition), lengths, element
    if shape is None:
        raise PoolingError("--shape is needed, such as --shape 1,3,32,32")
    op = parse(text)
    return op, read_shape(shape), dtype or default_dtype or definition_of(op).usual_dtype
