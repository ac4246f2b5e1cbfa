"""An ONNX model's external data: kept inside the model's folder, and copied with the model."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from poolsmith.core.atomic import replacing
from poolsmith.core.errors import PoolingError

# Runtimes map tensors from the file, so each copied file starts on a page of any system.
_ALIGNMENT = 65536
_CHUNK = 1 << 24


@dataclass(frozen=True)
class _Reference:
    tensor: onnx.TensorProto
    file: Path
    offset: int
    length: int


def data_files(model: onnx.ModelProto, source: Path) -> set[Path]:
    """The files that the model's tensors live in. Refuses one that is absent, short or outside."""
    return {reference.file for reference in _references(model, source)}


def data_path(output: Path) -> Path:
    """Beside the real file, if the output is a link."""
    real = Path(os.path.realpath(output))
    return real.with_name(f"{real.name}.data")


def load(tensor: onnx.TensorProto, source: Path) -> None:
    """Bring one external tensor into the model."""
    (reference,) = _references(tensor, source)
    with reference.file.open("rb") as file:
        file.seek(reference.offset)
        tensor.raw_data = file.read(reference.length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def save(model: onnx.ModelProto, source: Path, output: Path) -> None:
    """Write a model that was read from `source`, with its own copy of the external data."""
    references = list(_references(model, source))
    with replacing(output) as partial:
        if not references:
            partial.write_bytes(model.SerializeToString())
            return
        with replacing(data_path(output)) as partial_data:
            _gather(references, partial_data, data_path(output).name)
            partial.write_bytes(model.SerializeToString())


def _gather(references: list[_Reference], path: Path, location: str) -> None:
    with path.open("wb") as target:
        for reference in references:
            if reference.length >= _ALIGNMENT:
                target.write(bytes(-target.tell() % _ALIGNMENT))
            target.write(bytes(-target.tell() % 64))
            place = {"location": location, "offset": target.tell(), "length": reference.length}
            with reference.file.open("rb") as source:
                source.seek(reference.offset)
                for done in range(0, reference.length, _CHUNK):
                    target.write(source.read(min(_CHUNK, reference.length - done)))
            del reference.tensor.external_data[:]
            for key, value in place.items():
                reference.tensor.external_data.add(key=key, value=str(value))


def _references(holder: onnx.ModelProto | onnx.TensorProto, source: Path) -> Iterator[_Reference]:
    inside = Path(os.path.realpath(source.parent))
    # In a download cache the model and its weights are both links, into one other folder. No
    # other link is followed out, or a model could have any file copied into the output.
    homes = (inside, Path(os.path.realpath(source)).parent)
    for tensor in _tensors(holder):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = Path(os.path.realpath(inside / location))
        subject = f"the external data of tensor {tensor.name!r}, {location!r},"
        if Path(location).is_absolute() or not any(map(file.is_relative_to, homes)):
            raise PoolingError(f"{subject} is outside the model's folder: move it into {inside}")
        if not file.is_file():
            raise PoolingError(f"{subject} is missing from {inside}")
        offset, size = int(entries.get("offset", 0)), file.stat().st_size
        length = int(entries["length"]) if "length" in entries else _bytes(tensor)
        if not 0 <= offset <= offset + length <= size:
            raise PoolingError(
                f"{subject} is truncated: it needs bytes {offset} to {offset + length} of {size}"
            )
        yield _Reference(tensor, file, offset, length)


def _bytes(tensor: onnx.TensorProto) -> int:
    return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor, wherever the format lets one stand."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from _tensors(child)
