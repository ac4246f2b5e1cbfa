"""Zarr stores, formats 2 and 3, read and written a block at a time."""

import json
import os
import re
import struct
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.core.atomic import replacing_folder
from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.core.pool import Spec
from poolsmith.core.windows import ceil_div
from poolsmith.files.arrays import BoxWriter, Stored, ZarrStyle, cannot, require_in_sight
from poolsmith.files.formats import store_notes
from poolsmith.files.meaning import Dimension, Meaning

HELD_FACTS = ("missing value", "packing", "units")
GROUP_METADATA = {2: ".zgroup", 3: "zarr.json"}
_METADATA = {2: ".zarray", 3: "zarr.json"}
_NOTES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_LITTER = (".DS_Store", "Thumbs.db")
"""What file browsers leave in any folder that they show."""
_UNFINISHED = re.compile(r"\.\w+\.partial$")
_DEEPEST_LEVEL = 2
"""An OME-Zarr level lies at most this far below its group, as in `scale0/image`."""


@dataclass(frozen=True)
class Store:
    name: Path
    """What messages call it."""
    array: Any
    witness: Path
    """A file that exists wherever this store can be seen."""

    def read(self, box: Box) -> Array:
        require_in_sight("read", self.name, self.witness)
        try:
            return np.asarray(self.array[subscript(box)])
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise cannot("read", self.name, self._fault(box) or error) from error

    def write(self, box: Box, block: Array) -> None:
        require_in_sight("write", self.name, self.witness)
        try:
            self.array[subscript(box)] = np.ma.getdata(block)
        except OSError as error:
            raise cannot("write", self.name, error) from error

    def _fault(self, box: Box) -> str | None:
        """The first chunk under `box` that cannot be decoded, and why."""
        grid = self.array.shards or self.array.chunks
        spans = [range(r.start // n, ceil_div(r.stop, n)) for r, n in zip(box, grid, strict=True)]
        for index in product(*spans):
            try:
                self.array.blocks[index]
            except Exception as error:
                key = self.array.metadata.encode_chunk_key(index)
                return f"chunk {key} is corrupt or unreadable ({error})"
        return None


def names_a_store(path: Path) -> bool:
    """Whether an output is meant to be a Zarr array: `small.zarr`, or `pyramid.zarr/1`."""
    in_a_group = not path.suffix and any(p.suffix.lower() == ".zarr" for p in path.parents)
    return path.suffix.lower() == ".zarr" or in_a_group


def check_format(version: int | None) -> None:
    if version not in (None, 2, 3):
        raise PoolingError(f"--zarr-format {version}: must be 2 or 3")


def group_format(path: Path) -> int | None:
    """The format of the group that `path` would be a member of, if there is one."""
    group = node_at(path.parent)
    if group is not None and not is_group(group):
        raise cannot("write", path, f"{path.parent} is a Zarr array, which has no members")
    return None if group is None else int(group.metadata.zarr_format)


def open_store(path: Path) -> Stored:
    array = node_at(path)
    if array is None:
        raise cannot("read", path, "it is a folder, but not a Zarr store (or not a finished one)")
    if is_group(array):
        names = levels_of(path, array) or sorted(array.keys())
        members = ", ".join(str(path / name) for name in names[:5]) or "it is empty"
        raise cannot("read", path, f"it is a Zarr group, so name one of its arrays: {members}")
    with reading_attributes(path):
        around = image_around(path)
        stored = store_notes.with_notes(open_cells(path, array), path, array, around)
    # A label image need not say that it is one, since its place does.
    above = around and path.resolve().parents[len(Path(around[1]).parts) - 1].parent
    if above and above.name == "labels" and node_at(above) is not None:
        return replace(stored, meaning=replace(stored.meaning, labels=True))
    return stored


def open_cells(path: Path, array: Any) -> Stored:
    """An array as it is stored, whatever its attributes say."""
    refuse_pickles(path, array)
    style = _style(array)
    store = Store(path, array, path.resolve() / _METADATA[style.version])
    meaning = Meaning((Dimension(),) * array.ndim)
    return Stored(array.shape, array.dtype, store.read, meaning, array.chunks, zarr=style)


def refuse_pickles(path: Path, array: Any) -> None:
    codecs = (*array.filters, *array.compressors)
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
        raise cannot("read", path, "its chunks are pickled, and pickles are never loaded")


@contextmanager
def reading_attributes(path: Path) -> Iterator[None]:
    try:
        yield
    except PoolingError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise cannot("read", path, f"its attributes are damaged ({error!r})") from error


def levels_of(path: Path, group: Any) -> list[str]:
    """The paths of an OME-Zarr image's levels, largest first. Empty for any other group."""
    with reading_attributes(path):
        images = store_notes.multiscales_of(group)
        return [str(level["path"]) for image in images for level in image["datasets"]]


def image_around(path: Path) -> tuple[Any, str] | None:
    """The OME-Zarr image that `path` is a level of, and its path there."""
    path = path.resolve()
    for folder in path.parents[:_DEEPEST_LEVEL]:
        group, inner = node_at(folder), path.relative_to(folder).as_posix()
        if group is not None and inner in levels_of(folder, group):
            return group, inner
    return None


def _style(array: Any) -> ZarrStyle:
    metadata, codec = array.metadata, store_notes.codec_of(array.compressors)
    if metadata.zarr_format == 2:
        return ZarrStyle(2, {"name": "v2", "separator": metadata.dimension_separator}, codec)
    keys = metadata.chunk_key_encoding
    return ZarrStyle(3, {"name": keys.name, "separator": keys.separator}, codec, array.shards)


def style_for(path: Path, source: ZarrStyle | None, version: int | None) -> ZarrStyle:
    """The input's, in the format that is asked for, or else the group's."""
    source = source or ZarrStyle(3)
    version = version or group_format(path) or source.version
    if version == source.version:
        return source
    keys = source.key_encoding and {
        **source.key_encoding,
        "name": "v2" if version == 2 else "default",
    }
    return ZarrStyle(version, keys, source.codec)


def create_array(
    folder: Path, spec: Spec, chunks: Shape, style: ZarrStyle, meaning: Meaning, **more: Any
) -> Any:
    options = store_notes.array_options(meaning, spec.dtype, style.version) | more
    return import_extra("zarr", "dask").create_array(
        folder,
        **spec._asdict(),
        chunks=chunks,
        shards=style.shards,
        compressors=store_notes.compressors(style),
        zarr_format=style.version,
        chunk_key_encoding=style.key_encoding,
        **options,
    )


@contextmanager
def held_back(metadata: Path) -> Iterator[Path]:
    """Missing chunks read as zeros, so until all are there a store must not open at all."""
    hidden = metadata.rename(metadata.with_name("unfinished"))
    yield hidden
    hidden.rename(metadata)


@contextmanager
def writing(
    path: Path, spec: Spec, chunks: Shape, style: ZarrStyle, meaning: Meaning
) -> Iterator[BoxWriter]:
    meaning = _among_siblings(path, spec.shape, meaning)
    with replacing_folder(path, lambda old: check_replaceable(path, old)) as folder:
        array = create_array(folder, spec, chunks, style, meaning)
        with held_back(folder / _METADATA[style.version]) as witness:
            yield Store(path, array, witness).write
    reconsolidate_around(path)


def _among_siblings(path: Path, shape: Shape, meaning: Meaning) -> Meaning:
    """In a dataset a dimension has one length, so one with another length needs another name."""
    group = node_at(path.parent)
    if group is None or store_notes.multiscales_of(group):
        return meaning
    with warnings.catch_warnings(action="ignore"):  # of files that are no members
        siblings = {name: array for name, array in group.arrays() if name != path.name}
    lengths = {
        name: length
        for array in siblings.values()
        for name, length in zip(store_notes.names_of(array) or (), array.shape, strict=False)
    }
    if path.name in lengths:
        raise cannot("write", path, "that is the name of a coordinate of its group's arrays")
    dimensions = []
    for dimension, length in zip(meaning.dimensions, shape, strict=True):
        name = dimension.name
        if name and lengths.get(name, length) != length:
            if name in _old_names(path):
                reason = f"its group needs {name} to have {lengths[name]} cells, and not {length}"
                raise cannot("write", path, f"{reason}: pool the whole group, or write elsewhere")
            name = f"{name}_{length}"
        dimensions.append(replace(dimension, name=name))
    return replace(meaning, dimensions=tuple(dimensions))


def _old_names(path: Path) -> Collection[str | None]:
    node = node_at(path)
    return () if node is None or is_group(node) else store_notes.names_of(node) or ()


def reconsolidate_around(path: Path) -> None:
    """Readers trust a group's copy of its members' metadata, so each such copy is made again."""
    for folder in Path(os.path.realpath(path)).parents:
        if node_at(folder) is None:
            return
        notes = folder / "zarr.json"
        is_inline = notes.is_file() and json.loads(notes.read_bytes()).get("consolidated_metadata")
        if is_inline or (folder / ".zmetadata").is_file():
            with warnings.catch_warnings(action="ignore"):
                import_extra("zarr", "dask").consolidate_metadata(folder)


def refuse_inside(output: Path, source: Path) -> None:
    inner, outer = (Path(os.path.realpath(path)) for path in (output, source))
    if inner != outer and inner.is_relative_to(outer):
        raise cannot("write", output, f"it lies inside the input, {source}")


def node_at(path: Path) -> Any:
    """The array or group in a folder, or None if it holds neither."""
    if not path.is_dir() or not any((path / name).is_file() for name in _NOTES[:3]):
        return None
    zarr = import_extra("zarr", "dask")
    try:
        node = zarr.open(path.resolve(), mode="r")
        if is_group(node):  # its copy of its members' metadata may be stale
            return zarr.open_group(path.resolve(), mode="r", use_consolidated=False)
    except Exception as error:  # from JSON, from the metadata's checks, or from a codec's
        raise cannot("read", path, f"its Zarr metadata is damaged or unknown ({error})") from error
    return node


def is_group(node: Any) -> bool:
    return not hasattr(node, "shape")


def is_group_file(name: str) -> bool:
    return name in _NOTES or name in _LITTER


def check_replaceable(
    name: Path, path: Path, members: Collection[str] | None = None, with_levels: bool = False
) -> None:
    """An array of nothing but its chunks, or a group of only these members, which are paths."""
    try:
        node = node_at(path)
    except PoolingError as error:
        raise cannot("write", name, f"it may not be a Zarr store, so it stays: {error}") from error
    if node is None:
        raise cannot("write", name, "it exists and is not a Zarr store, so it is never replaced")
    if is_group(node) and members is None:
        raise cannot("write", name, "it is a Zarr group, and one array never replaces that")
    if foreign := next(_foreign(path, Path(), members or (), with_levels), None):
        raise cannot("write", name, f"it holds {foreign}, which this command would not write again")


def _foreign(
    root: Path, inner: Path, members: Collection[str], with_levels: bool
) -> Iterator[Path]:
    folder = root / inner
    node = node_at(folder)
    if node is not None and not is_group(node):
        for place, _, names in os.walk(folder):
            for path in (Path(place, name) for name in names if name not in _LITTER):
                key = _UNFINISHED.sub("", path.relative_to(folder).as_posix())
                index = tuple(map(int, re.findall(r"\d+", key)))[: node.ndim]
                is_chunk = len(index) == node.ndim and node.metadata.encode_chunk_key(index) == key
                if not is_chunk and key not in _NOTES:
                    yield path.relative_to(root)
    elif folder.is_dir():
        levels = levels_of(folder, node) if with_levels and node is not None else ()
        for entry in sorted(folder.iterdir()):
            if entry.name in levels or (inner / entry.name).as_posix() in members:
                yield from _foreign(root, inner / entry.name, members, with_levels)
            elif not is_group_file(entry.name):
                yield inner / entry.name
