"""What `check` and `legalize` share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from poolsmith.cli.options import read_shape
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError

Model = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="An .onnx, .tflite, or Paddle .json or .pdmodel file."),
]
TargetText = Annotated[
    str,
    typer.Option("--target", metavar="TARGET", help="One of `poolsmith targets`, or a TOML file."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="[INPUT=]SHAPE",
        help="Fix an input's dynamic sizes, as in 1,3,224,224. Repeat it for further inputs.",
    ),
]
Reading = Annotated[
    str | None,
    typer.Option(help="onnxruntime or spec: whose meaning a node has where the two differ."),
]
Assume = Annotated[
    str | None, typer.Option(help="int8: take float pools as they will be once quantised.")
]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="NODE", help="Leave this node, and do not count it. Repeat it for more."),
]
JudgePython = Annotated[
    str | None,
    typer.Option(
        "--judge",
        metavar="PYTHON",
        help="Ask the vendor's compiler in this Python's environment; its verdict wins.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def read_shapes(texts: list[str] | None) -> Shape | dict[str, Shape] | None:
    if not texts:
        return None
    parts = [text.rpartition("=") for text in texts]
    shapes = {name: read_shape(lengths) for name, _, lengths in parts}
    if len(shapes) < len(texts) or ("" in shapes and len(texts) > 1):
        raise PoolingError("--shape is repeated: give each input once, as in --shape x=1,3,32,32")
    return shapes.get("", shapes)


def finish(report: dict[str, Any], as_json: bool) -> None:
    """Print the report; findings give status 1."""
    from poolsmith.report import models

    if as_json:
        print(json.dumps(report, indent=2))
    else:
        models.show(report)
    if not report["ok"]:
        raise typer.Exit(1)
