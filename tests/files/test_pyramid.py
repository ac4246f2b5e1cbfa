"""`poolsmith pyramid`, judged by ngff-zarr, and by NumPy and SciPy."""

import math
import os
import warnings
from pathlib import Path

import ngff_zarr
import numpy as np
import pytest
import scipy.stats
import tifffile
import xarray as xr
import zarr

import poolsmith as ps
from poolsmith.core.boxes import subscript
from poolsmith.core.pool import Spec
from poolsmith.files import blocks
from poolsmith.files.formats import stores
from poolsmith.files.pyramid import grid
from tests.files.support import noise

X = noise((13, 21, 18), "uint16")
ORACLES = {
    "mean": lambda cells: np.nanmean(cells, -1),
    "max": lambda cells: np.nanmax(cells, -1),
    "median": lambda cells: np.nanmedian(cells, -1),
    "mode": lambda cells: np.reshape(
        [scipy.stats.mode(row[row == row]).mode for row in cells.reshape(-1, cells.shape[-1])],
        cells.shape[:-1],
    ),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    for rank in (2, 3):
        monkeypatch.setitem(grid.CHUNK_SIDES, rank, 4)


def halved(x, rank, method="mean", side=2):
    """Along the last `rank` axes. NaN stands for what is past an odd edge."""
    padded = np.pad(
        x * 1.0,
        [(0, 0)] * (x.ndim - rank) + [(0, -n % side) for n in x.shape[-rank:]],
        constant_values=np.nan,
    )
    starts = np.ndindex((side,) * rank)
    corners = [padded[..., *(slice(i, None, side) for i in at)] for at in starts]
    with warnings.catch_warnings(action="ignore"):
        result = ORACLES[method](np.stack(corners, -1))
    return (result if x.dtype.kind == "f" else result.round()).astype(x.dtype)


def opened(name="p.zarr"):
    attributes = zarr.open_group(name, mode="r").attrs.asdict()
    ngff_zarr.validate(attributes, "0.5" if "ome" in attributes else "0.4", strict=True)
    return ngff_zarr.from_ome_zarr(name, validate=True)


def check_levels(x, rank, method="mean"):
    images = opened().images
    wanted = x
    for number, image in enumerate(images, 1):
        np.testing.assert_allclose(np.asarray(image.data), wanted, atol=1e-6, rtol=0, strict=True)
        wanted = (
            halved(x, rank, side=2**number) if method == "mean" else halved(wanted, rank, method)
        )
    return images


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "source", ["x.npy", "fortran.npy", "x.tif", "tiled.tif", "x.zarr", "x.zarr --zarr-format 2"]
)
def test_every_kind_of_input_gives_the_same_levels(run, source):
    np.save("x.npy", X)
    np.save("fortran.npy", X.astype(">u2", order="F"))
    tifffile.imwrite("x.tif", X)
    tifffile.imwrite("tiled.tif", X, tile=(16, 16), compression="zlib")
    zarr.create_array("x.zarr", data=X, chunks=(3, 5, 18))
    printed = run(None, f"{source} -o p.zarr")
    assert "100%" in printed.err
    assert printed.out.splitlines()[-1] == "p.zarr/3: 2x3x3 uint16 (ZYX), by mean"
    last = check_levels(X, 3)[-1]
    assert (last.scale, last.translation) == (dict.fromkeys("zyx", 8), dict.fromkeys("zyx", 3.5))


@pytest.mark.usefixtures("small_blocks")
def test_each_chunk_of_the_input_is_read_once(run, monkeypatch):
    zarr.create_array("x.zarr", data=X, chunks=(3, 5, 4))
    reads, read = np.zeros(X.shape, int), stores.Store.read

    def counting(store, box):
        if store.name.name == "x.zarr":
            runs = zip(box, (3, 5, 4), strict=True)
            reads[subscript([range(r.start // n * n, -(-r.stop // n) * n) for r, n in runs])] += 1
        return read(store, box)

    monkeypatch.setattr(stores.Store, "read", counting)
    run(None, "x.zarr -o p.zarr")
    assert (reads == 1).all()


@pytest.mark.parametrize(
    "stored", [(1, 1, 1), (100, 100, 100), (1, 2048, 2048), (1, 31, 2048), (256, 256, 256)]
)
@pytest.mark.parametrize("depth", [2000, 20000])
def test_blocks_hold_whole_chunks_and_do_not_grow_with_the_volume(stored, depth):
    pool = Spec((depth, 2048, 2048), np.dtype("float32"))
    block, chunk = grid.Grid.plan(pool, {0: 2, 1: 2, 2: 2}, stored, (2, 1, 0))
    assert 4 * math.prod(block) <= 64 * 2**20
    assert 2**16 <= math.prod(chunk) <= 2**20
    for b, c, s, n in zip(block, chunk, stored, pool.shape, strict=True):
        assert b == n or b % s == b % (2 * c) == 0


def test_an_ome_tiffs_axes_sizes_and_channels(run):
    x = noise((2, 3, 2, 9, 12), "float32")
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 0.75, "TimeIncrement": 9}
    channels = {"Name": ["DAPI", "GFP"], "Color": [65535, 16711935]}
    tifffile.imwrite("x.ome.tif", x, metadata={"axes": "TZCYX", **sizes, "Channel": channels})
    run(None, "x.ome.tif -o p.zarr --levels 4")
    last = check_levels(x.swapaxes(1, 2), 3)[-1]
    assert last.scale == {"t": 9, "c": 1, "z": 3, "y": 2, "x": 4}  # depth ran out a level ago
    assert last.translation == {"t": 0, "c": 0, "z": 1.125, "y": 0.875, "x": 1.75}
    assert (last.axes_units["t"], last.axes_units["x"]) == ("second", "micrometer")
    shown = [(channel.label, channel.color) for channel in opened().metadata.omero.channels]
    assert shown == [("DAPI", "0000FF"), ("GFP", "00FF00")]
    # A level is an input like any other, and knows its place.
    run(None, "p.zarr/1 -o q.zarr --levels 3")
    again = opened("q.zarr").images[-1]
    assert (again.scale, again.translation) == (last.scale, last.translation)
    run("max_pool(1)", "p.zarr/1 -o y.tif")
    pixels = tifffile.xml2dict(tifffile.tiffcomment("y.tif"))["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeZ"], pixels["Channel"][1]["Color"]) == (1.5, 16711935)


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_ngff_zarrs_own_image_is_an_input(run, version):
    image = ngff_zarr.to_ngff_image(
        X % 2, list("zyx"), {"z": 3, "y": 2, "x": 1}, dict.fromkeys("zyx", 7)
    )
    levels = ngff_zarr.to_multiscales(image, [2], ngff_zarr.Methods.DASK_BIN_SHRINK)
    ngff_zarr.to_ome_zarr("x.zarr", levels, version=version)
    run(None, "x.zarr -o p.zarr")
    assert check_levels(X % 2, 3)[1].translation == {"z": 8.5, "y": 8, "x": 7.5}


@pytest.mark.parametrize("method", ["max", "mode", "median"])
def test_other_methods_and_labels_that_stay_labels(run, method):
    x = X[:5, :7, :6] % 3
    np.save("x.npy", x)
    run(None, f"x.npy -o p.zarr --method {method} --levels 3 --layout NYX")
    check_levels(x, 2, method)
    assert opened().metadata.type == method
    assert ("by mode" in run(None, "p.zarr -o q.zarr").out) == (method == "mode")


def test_colours_become_channels_and_a_palette_means_labels(run):
    x = noise((9, 12, 3))
    tifffile.imwrite("rgb.tif", x)
    run(None, "rgb.tif -o p.zarr")
    assert list(check_levels(np.moveaxis(x, 2, 0), 2)[0].dims) == ["c", "y", "x"]
    tifffile.imwrite("map.tif", x[..., 0] % 3, colormap=noise((3, 256), "uint16"))
    run(None, "map.tif -o p.zarr")
    check_levels(x[..., 0] % 3, 2, "mode")


def test_missing_cells_stay_out_of_every_level(run):
    x = noise((9, 12), "float32")
    x[:5, :7] = np.nan
    tifffile.imwrite("x.tif", np.nan_to_num(x, nan=-9999), extratags=[(42113, "s", 0, "-9999")])
    np.save("x.npy", tifffile.imread("x.tif"))
    for source in ("x.tif", "x.npy --nodata -9999"):
        assert "are left out" in run(None, f"{source} -o p.zarr --levels 3").err
        level = zarr.open_array("p.zarr/2")
        wanted = np.nan_to_num(halved(x, 2, side=4), nan=-9999)
        np.testing.assert_allclose(level[...], wanted, rtol=1e-5)
        assert level.fill_value == -9999


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("dtype", "missing"), [("u1", 255), ("i4", 0), ("u8", 2**64 - 1)])
def test_missing_cells_never_outvote_a_label(run, dtype, missing):
    x = np.where(X[:7, :9] % 5 < 4, np.nan, X[:7, :9] % 3 + 1)

    def stored(labels):
        return np.where(labels == labels, np.nan_to_num(labels).astype(dtype), missing)

    np.save("x.npy", stored(x))
    run(None, f"x.npy -o p.zarr --method mode --nodata {missing} --levels 3")
    for image in opened().images:
        np.testing.assert_array_equal(np.asarray(image.data), stored(x), strict=True)
        x = halved(x, 3, "mode")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npy -o p.npy", "must end in .zarr"),
        ("x.npy -o p.zarr --levels 0", "--levels=0: must be at least 1"),
        ("x.npy -o p.zarr --levels 7", "at most 6"),
        ("x.npy -o p.zarr --method sum", "valid: mean, max, mode, median"),
        ("x.npy -o p.zarr --factors z=0", "one whole number from 1"),
        ("x.npy -o p.zarr --factors t=2", "give z, y or x"),
        ("x.npy -o p.zarr --factors z=1,y=1,x=1", "every factor is 1"),
        ("x.npy -o p.zarr --factors z=2 --layout NYX", "no axis z"),
        ("p.zarr -o p.zarr/0", "inside the input"),
        ("p.zarr/0 -o p.zarr/1", "a level of an image"),
        ("x.npy -o p.zarr --nodata -1", "uint16 can hold"),
        ("x.npy -o p.zarr --nodata none", "must be a number"),
        ("x.npy -o p.zarr --nodata 1 --raw", "give one"),
        ("x.npy -o p.zarr --layout NCW", "needs rows and columns"),
        ("rgb.npy -o p.zarr", "name them with --layout"),
        ("rgb.npy -o p.zarr --layout YXC --method mode", "needs an integer dtype"),
        ("p.zarr/1 -o p.zarr", "holds the input"),
        ("x.npy -o group.zarr", "not a pyramid"),
        ("broken.zarr -o p.zarr", "chunk c/1/0/0 is corrupt"),
    ],
)
def test_bad_input_changes_nothing(run, arguments, message):
    np.save("x.npy", X)
    np.save("rgb.npy", noise((8, 8, 3), "float32"))
    zarr.open_group("group.zarr", mode="w")
    zarr.create_array("broken.zarr", data=X, chunks=(8, 32, 32))
    Path("broken.zarr/c/1/0/0").write_text("broken")
    run(None, "x.npy -o p.zarr")
    assert message in run.refused(None, arguments)


def test_a_pyramid_with_anything_else_in_it_is_never_replaced(run):
    np.save("x.npy", X)
    run(None, "x.npy -o p.zarr --levels 1")
    check_levels(X, 3)
    zarr.open_group("p.zarr").create_group("labels")
    assert "holds labels" in run.refused(None, "x.npy -o p.zarr")
    run(None, "x.npy -o q.zarr")
    Path("q.zarr/1/c/0/notes.txt").write_text("mine")
    assert "holds 1/c/0/notes.txt" in run.refused(None, "x.npy -o q.zarr")


def test_depth_waits_until_its_cell_is_under_twice_the_others(run):
    sizes = {"PhysicalSizeZ": 400, "PhysicalSizeZUnit": "nm", "PhysicalSizeY": 0.1}
    tifffile.imwrite("x.ome.tif", X, metadata={"axes": "ZYX", "PhysicalSizeX": 0.1, **sizes})
    run(None, "x.ome.tif -o p.zarr --levels 5")
    assert [image.scale["z"] for image in opened().images] == [400, 400, 400, 800, 1600]
    np.testing.assert_array_equal(opened().images[2].data, halved(X, 2, side=4))


@pytest.mark.usefixtures("small_blocks")
def test_factors_that_the_user_gives(run):
    np.save("x.npy", X[:12, :18])
    run(None, "x.npy -o p.zarr --factors z=1,y=3,x=3 --levels 3")
    last = opened().images[2]
    assert (last.scale["z"], last.scale["x"], last.translation["x"]) == (1, 9, 4)
    np.testing.assert_array_equal(last.data, halved(X[:12, :18], 2, side=9))


def image_at(group, cells, **notes):
    group.create_array("0", data=cells)
    axes = [{"name": name, "type": "space"} for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 2]}]}
    image = {"version": "0.4", "name": "field", "axes": axes, "datasets": [level]}
    group.attrs.update(multiscales=[image], **notes)


@pytest.mark.parametrize("version", [2, 3])
def test_a_plate_keeps_its_wells_labels_and_notes(run, version):
    plate = zarr.open_group("x.zarr", mode="w", zarr_format=2)
    wells = {"wells": [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}], "version": "0.4"}
    plate.attrs.update(plate=wells, owner="a\x01b")
    well = plate.create_group("A").create_group(
        "1", attributes={"well": {"images": [{"path": "0"}]}}
    )
    omero = {"channels": [{"label": "DAPI", "color": "0000FF", "active": False}]}
    image_at(field := well.create_group("0"), X[0], omero=omero)
    labels = field.create_group("labels", attributes={"labels": ["nuclei"]})
    colours = {"colors": [{"label-value": 2, "rgba": [255, 0, 0, 255]}]}
    image_at(labels.create_group("nuclei"), X[0] % 3, **{"image-label": colours})
    field.create_group("tables").create_array("areas", data=np.arange(3))
    for _ in range(2):
        printed = run(None, f"x.zarr -o p.zarr --levels 3 --method mean --zarr-format {version}")

    def notes(path):
        attributes = zarr.open_group(f"p.zarr/{path}", mode="r").attrs
        return attributes["ome"] if version == 3 else attributes

    assert notes("")["plate"]["wells"] == wells["wells"]
    assert zarr.open("p.zarr").attrs["owner"] == "a\ufffdb"
    assert notes("A/1/0")["omero"]["channels"] == omero["channels"]
    assert notes("A/1/0")["multiscales"][0]["name"] == "field"
    assert notes("A/1/0/labels")["labels"] == ["nuclei"]
    assert notes("A/1/0/labels/nuclei")["image-label"]["colors"] == colours["colors"]
    modes = halved(halved(X[0] % 3, 2, "mode"), 2, "mode")
    np.testing.assert_array_equal(zarr.open("p.zarr/A/1/0/labels/nuclei/2"), modes)
    np.testing.assert_array_equal(zarr.open("p.zarr/A/1/0/2"), halved(X[0], 2, side=4))
    assert Path("p.zarr/A/1/0/tables/areas").is_dir() == ("not copied" not in printed.err)


@pytest.mark.parametrize("source", ["x.nc", "x.zarr/cover"])
def test_coordinates_and_flags_are_carried_over(run, source):
    flags = {"flag_values": [1, 2, 5], "flag_meanings": "forest water city"}
    cover = ("lat", "lon"), np.uint8([[1, 1], [1, 5]]), flags
    data = xr.Dataset({"cover": cover}, {"lat": [47.5, 42.5], "lon": [2.5, 7.5]})
    data.to_netcdf("x.nc")
    data.to_zarr("x.zarr", consolidated=False)
    run(None, f"{source} -o p.zarr")
    level = ngff_zarr.from_ome_zarr("p.zarr").images[1]
    assert (level.scale, level.translation) == ({"y": -10, "x": 10}, {"y": 45, "x": 5})
    assert level.data[0, 0] == 1
    classes = zarr.open("p.zarr").attrs["ome"]["image-label"]["properties"]
    assert classes[2] == {"label-value": 5, "class": "city"}


@pytest.mark.usefixtures("small_blocks")
def test_a_stores_shards_and_codec_are_kept(run):
    codec = zarr.codecs.GzipCodec(level=2)
    zarr.create_array("x.zarr", data=X, chunks=(2, 4, 4), shards=(8, 8, 8), compressors=codec)
    run(None, "x.zarr -o p.zarr")
    check_levels(X, 3)
    for level in zarr.open("p.zarr").array_values():
        assert (level.shards is None, level.compressors) == (False, (codec,))


def test_bits_are_no_label_image_and_any_name_is_text(run):
    name = os.fsdecode(b"caf\xe9.npy")
    np.save(name, np.eye(8, dtype=bool))
    run(None, f"{name} -o p.zarr")
    assert opened().metadata.name == "caf\ufffd.npy"
    assert "image-label" not in zarr.open("p.zarr").attrs["ome"]


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
@pytest.mark.parametrize("shape", [(12, 44, 52), (13, 44, 54)])
def test_deep_means_are_rounded_once_in_whole_and_ragged_blocks(run, monkeypatch, dtype, shape):
    monkeypatch.setitem(grid.CHUNK_SIDES, 3, 8)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    x = (noise(shape) % 2).astype(dtype)  # so that there are many ties
    np.save("x.npy", x)
    run(None, "x.npy -o y.zarr --layout ZYX --levels 5")
    for level in range(1, 5):
        sides = [min(2**level, n) for n in shape]
        wanted = ps.avg_pool(x, sides, ceil_mode=True, count_include_pad=False)
        np.testing.assert_array_equal(zarr.open(f"y.zarr/{level}")[:], wanted)


def test_an_image_among_labels_gets_modes_without_saying_so(run):
    labels = zarr.open_group("x.zarr", mode="w", zarr_format=2).create_group("labels")
    image_at(labels.create_group("nuclei"), X[0] % 3)
    run(None, "x.zarr/labels/nuclei -o p.zarr")
    check_levels(X[0] % 3, 2, "mode")
    assert "nuclei/0" in run.refused("max_pool(2)", "x.zarr/labels/nuclei -o y.npy")
