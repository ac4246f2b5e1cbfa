"""NetCDF files and Zarr groups with CF's conventions, through xarray. Needs the xarray extra.

Variables are opened as they are stored. `api.variables` reads what their attributes declare.
"""

import json
import secrets
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.api import conventions, coordinates, dimensions, labelled, variables
from poolsmith.core.atomic import replacing, replacing_folder
from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.core.pool import Spec
from poolsmith.files import blocks
from poolsmith.files.arrays import BoxWriter, Stored, ZarrStyle, cannot, require_in_sight
from poolsmith.files.formats import store_notes, stores
from poolsmith.files.formats.raw import Scratch, scratch_folder
from poolsmith.files.meaning import Dimension, Meaning, as_text, names_for
from poolsmith.files.place import Place

MAGICS = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
SUFFIXES = (".nc", ".nc4")
_AS_STORED = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}
_LINKS = ("coordinates", "grid_mapping", "bounds", "climatology")
_OF_VALUES = (*conventions.MISSING, *conventions.PACKING, "dtype", "coordinates")
_OF_NETCDF = ("zlib", "complevel", "shuffle", "fletcher32", "char_dim_name")
_RASTER_VARIABLE = "band_data"


@dataclass(frozen=True)
class Address:
    """A NetCDF file or a Zarr group, and perhaps one member of it."""

    container: Path
    member: str = ""

    @property
    def path(self) -> Path:
        return self.container / self.member

    @property
    def part_of(self) -> tuple[Path, ...]:
        return (self.container,) if self.member else ()


def address_of(path: Path) -> Address | None:
    """None unless `path` is a dataset, a member of a NetCDF file, or an array with coordinates."""
    container = next((p for p in (path, *path.parents) if p.exists()), path)
    if container.is_file():
        with container.open("rb") as file:
            is_netcdf = file.read(4) in MAGICS
        member = path.relative_to(container).as_posix().removeprefix(".")
        return Address(container, member) if is_netcdf else None
    if (node := stores.node_at(path)) is None:
        return None
    if stores.is_group(node):
        is_named = any(store_notes.names_of(array) for array in node.array_values())
        return Address(path) if is_named and not stores.levels_of(path, node) else None
    path = path if path.name and not path.is_symlink() else path.resolve()
    is_member = stores.node_at(path.parent) is not None and stores.image_around(path) is None
    linked = _linked(store_notes.names_of(node) or (), node.attrs) - {path.name}
    has_coordinates = is_member and any(stores.node_at(path.parent / n) is not None for n in linked)
    return Address(path.parent, path.name) if has_coordinates else None


def _linked(dims: Any, *notes: Any) -> set[str]:
    """The names of the variables that say where one's cells lie."""
    words = " ".join(str(said.get(key, "")) for said in notes for key in _LINKS)
    return {*(str(dim) for dim in dims if dim), *words.replace(":", " ").split()}


@contextmanager
def _refusing(verb: str, path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PoolingError, MemoryError):
        raise
    except Exception as error:  # from xarray, netCDF's library, or a codec
        raise cannot(verb, path, error) from error


def open_dataset(address: Address) -> Any:
    """Lazy, and without Dask. Of one variable, it holds that and what says where its cells lie."""
    xr, path, member = import_extra("xarray", "xarray"), address.container, address.member
    with _refusing("read", address.path):
        if path.is_dir():
            group = stores.node_at(path)
            for name, array in group.arrays():
                stores.refuse_pickles(path / name, array)
            groups = [] if member else list(group.group_keys())
            options = {"engine": "zarr", "consolidated": False, **_AS_STORED}
            dataset = xr.open_dataset(path.resolve(), chunks=None, cache=False, **options)
        else:
            import_extra("netCDF4", "xarray")
            _require_whole(path)
            options = {"engine": "netcdf4", "cache": False, **_AS_STORED}
            tree = xr.open_datatree(path.resolve(), **options)
            found = tree[member] if member else tree
            if isinstance(found, xr.DataTree):
                groups, dataset, member = list(found.children), found.to_dataset(), ""
            else:
                folder, _, member = member.rpartition("/")
                groups, dataset = [], (tree[folder] if folder else tree).to_dataset()
            dataset.set_close(tree.close)
        if groups:
            listing = ", ".join(str(address.path / name) for name in groups[:5])
            raise ValueError(f"it holds groups, so name one of them, or a variable: {listing}")
        dataset = _around(dataset, member) if member else dataset
        for name in labelled.gridded(dataset) if path.is_file() else ():
            variable = dataset.variables[name]
            variable.attrs = conventions.with_flags(variable).attrs
            _declare_default_fill(address, name, variable)
        return dataset


def _declare_default_fill(address: Address, name: Hashable, variable: Any) -> None:
    """Without a fill value of its own, netCDF stores its default in masked and unwritten cells.

    It is declared only where a cell has it, since xarray then reads integers as floats. The default
    of a byte or an unsigned type is too likely a real value, such as a saturated sensor's.
    """
    dtype = conventions.cell_type(variable.dtype, variable.attrs)
    if dtype.kind in "if" and dtype.itemsize > 1 and not {*conventions.MISSING} & {*variable.attrs}:
        fill = dtype.type(import_extra("netCDF4", "xarray").default_fillvals[dtype.str[1:]])
        stored = _bare(address, name, variable)
        if any((stored.read(box) == fill).any() for box in blocks.covering(stored)):
            variable.attrs["_FillValue"] = fill


def _require_whole(path: Path) -> None:
    """netCDF's library reads zeros past the end of a classic file that was cut short."""
    with import_extra("netCDF4", "xarray").Dataset(path) as file:
        if file.data_model.startswith("NETCDF3"):
            needed = sum(v.size * v.dtype.itemsize for v in file.variables.values())
            if needed > path.stat().st_size:
                raise ValueError(f"it is truncated: its variables need {needed:,} bytes")


def _around(dataset: Any, name: str) -> Any:
    wanted = {name, *dataset[name].coords}
    for _ in range(2):  # its grid mapping, and the bounds of its coordinates
        for variable in [dataset.variables[n] for n in wanted if n in dataset.variables]:
            wanted |= _linked(variable.dims, variable.attrs, variable.encoding)
    around = dataset.drop_vars(set(dataset.variables) - wanted)
    around.set_close(dataset.close)
    return around


def _stored_chunks(variable: Any) -> Shape | None:
    chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks")
    return tuple(chunks) if chunks else None


def _read(name: Path, witness: Path, variable: Any, box: Box) -> Array:
    require_in_sight("read", name, witness)
    try:
        return np.asarray(variable[subscript(box)].values)
    except (OSError, RuntimeError, ValueError) as error:
        raise cannot("read", name, error) from error


def _bare(address: Address, name: Hashable, variable: Any) -> Stored:
    """One variable's cells as they are stored, with no meaning."""
    meaning = Meaning((Dimension(),) * variable.ndim)
    if address.container.is_dir():
        path = address.container / str(name)
        return replace(stores.open_cells(path, stores.node_at(path)), meaning=meaning)
    read = partial(_read, address.path, address.container.resolve(), variable)
    return Stored(variable.shape, variable.dtype, read, meaning, _stored_chunks(variable))


def open_variable(address: Address) -> Stored:
    """For an output that holds one array."""
    dataset = open_dataset(address)
    names = labelled.gridded(dataset)
    member = address.member.rpartition("/")[2]
    if member in dataset.variables:
        names = [member]
    elif len(names) != 1:
        listing = ", ".join(str(address.path / str(name)) for name in names[:5]) or "it has none"
        raise cannot("read", address.path, f"name the one variable to pool: {listing}")
    array = dataset[names[0]]
    stored = _bare(address, names[0], array.variable)
    with stores.reading_attributes(address.path):
        stored = store_notes.with_conventions(stored, address.path, array.attrs, array.dims)
        return _placed(replace(stored, part_of=address.part_of), address.path, dataset, array)


def _placed(stored: Stored, path: Path, dataset: Any, array: Any) -> Stored:
    placed, uneven = [], [str(n) for n, c in array.coords.items() if c.dims not in ((), (n,))]
    for name, code in zip(array.dims, dimensions.codes_of(array.dims, array.coords), strict=True):
        placed.append(Dimension(code, name))
        if name in array.coords and array.sizes[name] > 1:
            labels = variables.decoded(array[name].variable)
            unit = str(labels.attrs.get("units", "")).partition(" since")[0]
            if (step := coordinates.step_of(labels.values)) is None:
                uneven.append(str(name))
            elif code in "TZYX":
                unit = "" if unit.startswith("degree") else unit
                placed[-1] = Dimension(code, name, step, unit or None, float(labels[0]))
    meaning = replace(stored.meaning, dimensions=tuple(placed))
    x, y = meaning.along("X"), meaning.along("Y")
    links = sorted(_linked((), array.attrs) & set(dataset.variables))
    mapping = {key: value for name in links for key, value in dataset[name].attrs.items()}
    crs, stated = mapping.get("crs_wkt") or mapping.get("spatial_ref"), mapping.get("GeoTransform")
    corner: Any = None
    notes = []
    if x.step and y.step and x.origin is not None and y.origin is not None:
        corner = x.origin - x.step / 2, x.step, 0, y.origin - y.step / 2, 0, y.step
    elif isinstance(stated, str) and x.name and y.name and not {x.name, y.name} & {*uneven}:
        corner = tuple(map(float, stated.replace(",", " ").split()))  # a rotated map's
    if corner:
        meaning = replace(meaning, place=Place(crs, corner, unit=x.unit))
    if corner and not crs and "grid_mapping_name" in mapping:
        notes.append(f"{path}: its grid mapping has no crs_wkt, so no coordinate system is copied")
    if names := ", ".join(uneven):
        notes.append(f"{path}: these coordinates are no regular grid, and are not copied: {names}")
    return replace(stored, meaning=meaning, notes=(*stored.notes, *notes))


def in_blocks(address: Address, dataset: Any) -> Any:
    """With a Dask array for each variable of numbers that is not an index."""
    dataset = dataset.copy()
    for name, variable in dataset.variables.items():
        has_numbers = variable.ndim and variable.size and variable.dtype.kind in "biuf"
        if has_numbers and name not in dataset.xindexes:
            stored = replace(_bare(address, name, variable.copy(False)), dtype=variable.dtype)
            variable.data = _lazy(stored)
    return dataset


def _lazy(stored: Stored) -> Any:
    da = import_extra("dask.array", "xarray")
    chunks = da.core.normalize_chunks(blocks.plain_block(stored), stored.shape)
    meta = np.empty((0,) * len(stored.shape), stored.dtype)
    name = f"read-{secrets.token_hex(16)}"  # to make one, Dask would read every cell
    return da.map_blocks(
        partial(_block, stored), name=name, chunks=chunks, meta=meta, dtype=stored.dtype
    )


def _block(stored: Stored, block_info: Any = None) -> Array:
    box = tuple(range(*ends) for ends in block_info[None]["array-location"])
    return stored.read(box).astype(stored.dtype, copy=False)


def write(
    path: Path,
    dataset: Any,
    source: Any,
    version: int,
    chunks: Shape | None,
    compute: Callable[[Any], None],
) -> None:
    """Each variable is stored as its namesake in `source` is, which is closed when done."""
    is_store = stores.names_a_store(path)
    dataset = dataset.copy()
    for name, variable in dataset.variables.items():
        old = source.variables.get(name, variable)
        wanted = chunks if chunks and len(chunks) in (1, variable.ndim) else None
        _encode(variable, old, version if is_store else None, wanted)
    dataset.attrs = _attributes(dataset.attrs, is_store)
    with ExitStack() as stack:
        if is_store:
            members = set(map(str, dataset.variables))
            check = partial(stores.check_replaceable, path, members=members)
            folder = stack.enter_context(replacing_folder(path, check))
            stack.enter_context(_refusing("write", path))
            lazy = dataset.to_zarr(folder, zarr_format=version, consolidated=False, compute=False)
            with stores.held_back(folder / stores.GROUP_METADATA[version]):
                compute(lazy)
            import_extra("zarr", "xarray").consolidate_metadata(folder)
        else:
            import_extra("netCDF4", "xarray")
            file = stack.enter_context(replacing(path))
            stack.enter_context(_refusing("write", path))
            compute(dataset.to_netcdf(file, engine="netcdf4", compute=False))
        source.close()


def _attributes(attributes: Any, is_store: bool) -> dict[Any, Any]:
    """NetCDF holds no truth values and nothing nested, so those become JSON."""

    def held(value: Any) -> Any:
        entries = value if isinstance(value, list) else [value]
        is_odd = any(entry is None or isinstance(entry, bool | dict | list) for entry in entries)
        return json.dumps(value) if is_odd and not is_store else value

    return {key: held(value) for key, value in as_text(attributes).items()}


def _encode(variable: Any, old: Any, version: int | None, wanted: Shape | None) -> None:
    """Set its encoding and its blocks, for Zarr of this format or else for NetCDF."""
    encoding = {key: variable.encoding[key] for key in _OF_VALUES if key in variable.encoding}
    if variable.dtype.kind in "OUT" and version:
        encoding.pop("dtype", None)
    is_whole = variable.dtype.kind in "iu"
    if is_whole and any(n != n for n in conventions.numbers(variable.attrs.get("_FillValue"))):
        del variable.attrs["_FillValue"]  # no integer is NaN, and a cast would make it 0
    if "_FillValue" not in variable.attrs:  # or xarray would declare one
        encoding.setdefault("_FillValue", None)
    variable.attrs = _attributes(variable.attrs, version is not None)
    codec = (
        store_notes.codec_of(old.encoding["compressors"]) if "compressors" in old.encoding else None
    )
    if version is None:
        encoding |= {key: old.encoding[key] for key in _OF_NETCDF if key in old.encoding}
        others = [name for name in ("zstd", "bzip2") if old.encoding.get(name)]
        if others:
            encoding |= {"compression": others[0]}
        elif codec or old.encoding.get("blosc") or old.encoding.get("szip"):
            encoding |= {"zlib": True, "complevel": 4}
    elif codec is not None:
        encoding["compressors"] = store_notes.compressors(ZarrStyle(version, codec=codec))
    if variable.chunks:
        spec, inherited = Spec(variable.shape, variable.dtype), _stored_chunks(old)
        wanted = wanted and wanted * (variable.ndim // len(wanted))
        block = tuple(max(lengths) for lengths in variable.chunks)
        shards = old.encoding.get("shards") if version == 3 else None
        chunk, shard, block = blocks.output_grid(spec, block, wanted, inherited, shards)
        variable.data = variable.data.rechunk(block, method="tasks")
        if version:
            encoding |= {"chunks": chunk, **({"shards": shard} if shard else {})}
        elif inherited:
            encoding["chunksizes"] = chunk
    variable.encoding = encoding


@contextmanager
def writing(
    path: Path,
    spec: Spec,
    meaning: Meaning,
    version: int,
    chunks: Shape | None,
    compute: Callable[[Any], None],
) -> Iterator[BoxWriter]:
    """One array, as a variable with its coordinates and grid mapping."""
    import_extra("xarray", "xarray")
    if not path.absolute().parent.is_dir():
        raise cannot("write", path, f"the folder {path.parent} does not exist")
    with scratch_folder(path) as folder:
        scratch = Scratch.create(path, folder / "cells", spec)
        yield scratch.write
        dataset = _dataset_of(Stored(*spec, scratch.read, meaning))
        if chunks and "S" in meaning.codes:  # bands come first there
            at = meaning.codes.index("S")
            chunks = (chunks[at], *chunks[:at], *chunks[at + 1 :])
        write(path, dataset, dataset, version, chunks, compute)


def _dataset_of(stored: Stored) -> Any:
    xr, meaning = import_extra("xarray", "xarray"), stored.meaning
    dims = [d.name or n for d, n in zip(meaning.dimensions, names_for(meaning.codes), strict=True)]
    by_code = dict(zip(meaning.codes, dims, strict=True))
    attributes = store_notes.attributes_of(meaning)
    attributes = {key: value for key, value in attributes.items() if key not in conventions.MISSING}
    if meaning.missing:
        attributes["_FillValue"] = stored.dtype.type(meaning.missing[0])
    labels: dict[str, Any] = {}
    for dim, d, length in zip(dims, meaning.dimensions, stored.shape, strict=True):
        origin, step, notes = d.origin, d.step, {"units": d.unit} if d.unit else {}
        if meaning.place and meaning.place.is_upright and d.code in "YX":
            origin, step = meaning.place.centres(d.code)
            notes = {
                "axis": d.code,
                **({"units": meaning.place.unit} if meaning.place.unit else {}),
            }
        elif d.code == "S" and meaning.is_raster:
            origin, step = 1, 1
        if origin is not None and step:
            labels[dim] = dim, origin + step * np.arange(length), notes
    if "S" in by_code and "band names" in meaning.facts():
        labels["band_name"] = by_code["S"], np.array([b.name or "" for b in meaning.bands], object)
    elif "band names" in meaning.facts():
        attributes["long_name"] = meaning.bands[0].name
    if place := meaning.place:
        notes = dict.fromkeys(("crs_wkt", "spatial_ref"), place.crs) if place.crs else {}
        notes |= {"GeoTransform": " ".join(map(repr, place.transform))} if place.transform else {}
        labels["spatial_ref"], attributes["grid_mapping"] = ((), 0, notes), "spatial_ref"
    tags = dict(meaning.tiff.tags) if meaning.tiff else {}
    dataset = xr.Dataset({_RASTER_VARIABLE: (dims, _lazy(stored), attributes)}, labels, tags)
    return dataset.transpose(by_code["S"], ...) if "S" in by_code else dataset
