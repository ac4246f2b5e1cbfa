"""What every format's reader offers, and which reader a file needs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.models.site import ShapeRequest, Site, reading
from poolsmith.models.verdict import Judge, Verdict
from poolsmith.rewrite import Graph


class ModelFile(Protocol):
    format: str
    opset: int | None
    sites: Sequence[Site]

    def sources(self) -> Collection[Path]:
        """Every file that the model is stored in."""

    def destinations(self, output: Path) -> Collection[Path]:
        """Every file that `save` writes."""

    def rehearse(self, site: Site, graph: Graph) -> None:
        """Raise a PoolingError if this file cannot hold the graph in the site's place."""

    def save(self, judge: Judge, output: Path) -> list[Verdict]:
        """Write the model with the judge's rewrites, and say what became of each site."""


def open_model(path: Path, shape: ShapeRequest) -> ModelFile:
    """Tell the format by the file's first bytes, or else by its suffix."""
    with reading(path, "a model"):
        if path.exists() and not path.is_file():
            raise PoolingError(f"cannot read {path}: it is not a plain file")
        with path.open("rb") as file:
            head = file.read(64)
    suffix = path.suffix.lower()
    if not head:
        raise PoolingError(f"cannot read {path}: the file is empty")
    if head[4:8] == b"TFL3" or suffix == ".tflite":
        import_extra("ai_edge_litert.schema_py_generated", "tflite")
        from poolsmith.models.tflite_file import TFLiteFile

        return TFLiteFile(path, shape)
    if suffix in (".json", ".pdmodel") or path.name == "__model__":
        from poolsmith.models.paddle_file import PaddleFile

        return PaddleFile(path, shape)
    # An ONNX model opens with its first field, the IR version.
    if suffix == ".onnx" or head[0] == 8:
        import_extra("onnx_ir", "onnx")
        from poolsmith.models.onnx_file import OnnxFile

        return OnnxFile(path, shape)
    raise PoolingError(
        f"cannot read {path}: it is not an ONNX, TFLite or Paddle (.json, .pdmodel) model"
    )
