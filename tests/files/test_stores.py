"""What a Zarr store says of itself, as xarray writes it and reads the result."""

from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr

import poolsmith as ps
from tests.files.support import noise

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")


def store(names, x, **options):
    zarr.create_array("x.zarr", data=x, dimension_names=names.split(), overwrite=True, **options)


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        ("z y x", "ZYX"),
        ("z y x c", "ZYXC"),
        ("X Y Z", "XYZ"),
        ("t c z y x", "TCZYX"),
        ("time level lat lon", "TNYX"),
        ("band y x", "CYX"),
        ("time x", "TX"),
        ("p q r s", "NCHW"),
    ],
)
def test_names_say_what_to_pool(run, names, layout):
    x = noise((4, 6, 8, 10, 12)[: len(layout)])
    store(names, x)
    run("avg_pool(2)", "x.zarr -o y.zarr")
    y = zarr.open_array("y.zarr")
    np.testing.assert_array_equal(y[...], ps.avg_pool(x, 2, layout=layout))
    assert y.metadata.dimension_names == tuple(names.split())


def test_the_operator_or_a_layout_overrules_the_names(run):
    x = noise((4, 6, 8))
    store("time lat lon", x)
    for operator, option, wanted in [
        ("max_pool(2, axis='time')", "", ps.max_pool(x, 2, axis=0)),
        ("max_pool([4, 2, 2])", "", ps.max_pool(x, (4, 2, 2))),
        ("max_pool(2)", "--layout HWC", ps.max_pool(x, 2, layout="HWC")),
        ("max_pool(2, layout='HWC')", "", ps.max_pool(x, 2, layout="HWC")),
    ]:
        run(operator, f"x.zarr -o y.npy {option}")
        np.testing.assert_array_equal(np.load("y.npy"), wanted)
    assert "valid: time, lat, lon" in run.refused("max_pool(2, axis='day')", "x.zarr -o y.npy")
    store("time station", x[0])
    assert "--layout" in run.refused("max_pool(2)", "x.zarr -o y.npy")


@pytest.mark.parametrize(
    ("names", "kernel"),
    [("n c d h w", [2, 2, 2]), ("batch channel time freq", 2)],
)
def test_a_tensors_names_do_not_stand_in_the_way(run, names, kernel):
    x = noise((2, 3, 4, 6, 8)[: len(names.split())])
    store(names, x)
    run(f"max_pool({kernel})", "x.zarr -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ps.max_pool(x, kernel))


def test_netcdfs_unsigned_bytes(run):
    x = np.uint8([[200, 100], [255, 90]])
    store("y x", x.view("int8"), attributes={"_Unsigned": "true", "_FillValue": -1})
    run("avg_pool(2)", "x.zarr -o y.zarr")
    y = zarr.open_array("y.zarr")
    assert (y[0, 0], y.attrs["_FillValue"]) == (130, 255)


@pytest.mark.parametrize("version", [2, 3])
def test_a_missing_value_keeps_a_spelling_that_its_readers_know(run, version):
    attributes = {"_FillValue": -9999}
    zarr.create_array(
        "f.zarr", data=noise((4, 4), "f4"), attributes=attributes, zarr_format=version
    )
    run("avg_pool(2)", "f.zarr -o g.zarr")
    assert zarr.open_array("g.zarr").attrs["_FillValue"] == -9999
    save_dataset(np.full((1, 2, 2), np.nan), version, dtype="int16", _FillValue=-1)
    zarr.open_group("y.zarr", mode="w")
    run("avg_pool(2, dtype='float32')", "x.zarr/rain -o y.zarr/rain")
    assert np.isnan(xr.open_zarr("y.zarr", consolidated=False, chunks=None).rain.values.item())


def save_dataset(values, version, **encoding):
    rain = xr.DataArray(values, dims=("time", "lat", "lon"), attrs={"units": "mm", "dx": 5})
    options = {"zarr_format": version, "consolidated": False, "encoding": {"rain": encoding}}
    rain.to_dataset(name="rain").to_zarr("x.zarr", **options)
    return xr.open_zarr("x.zarr", consolidated=False, chunks=None).rain.load()


@pytest.mark.parametrize(("version", "written"), [(2, 2), (3, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.0},
        {"missing_value": -1.0, "_FillValue": None},
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768},
    ],
)
def test_xarray_reads_the_result_as_its_own_mean(run, version, written, encoding):
    values = noise((2, 6, 8)) / 4
    values[:, :3, :5] = np.nan
    rain = save_dataset(values, version, **encoding)
    zarr.open_group("y.zarr", mode="w", zarr_format=written)
    notes = run("avg_pool(2)", "x.zarr/rain -o y.zarr/rain").err
    assert "are left out" in notes
    assert "not copied: dx" in notes
    found = xr.open_zarr("y.zarr", consolidated=False, chunks=None).rain
    xr.testing.assert_allclose(found, rain.coarsen(lat=2, lon=2).mean(), atol=0.0051)
    assert found.attrs == {"units": "mm"}


@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_fill_value_is_not_missing_and_does_not_become_so(run, version):
    x = np.uint8([[0, 0, 0, 0], [0, 0, 0, 8]] * 2)
    labels = {"dimension_names": ["y", "x"]} if version == 3 else {}
    zarr.create_array("x.zarr", data=x, fill_value=0, zarr_format=version, **labels)
    assert "missing" not in run("avg_pool(2)", "x.zarr -o y.zarr --zarr-format 2").err
    run("avg_pool(2)", "y.zarr -o z.npy")
    assert np.load("z.npy").tolist() == [[1]]


@pytest.mark.parametrize(
    ("operator", "scale"), [("sum_pool(2)", 1), ("avg_pool(3, 2, 1)", 1), ("max_pool(2)", -1)]
)
def test_packing_that_a_pool_would_make_untrue(run, operator, scale):
    store("y x", noise((4, 4)), attributes={"scale_factor": scale, "add_offset": 273})
    assert "--raw" in run.refused(operator, "x.zarr -o y.zarr")
    assert "does not keep the input's packing" in run(operator, "x.zarr -o y.zarr --raw").err
    assert "add_offset" not in zarr.open_array("y.zarr").attrs


def test_missing_values_that_are_unclear_or_impossible(run):
    two = {"_FillValue": 1, "missing_value": 2}
    store("y x", np.uint8([[1, 4], [1, 6]]), attributes=two)
    run("avg_pool(2)", "x.zarr -o y.npy")
    assert np.load("y.npy").item() == 5
    store("y x", np.uint8([[1, 4], [2, 6]]), attributes=two)
    run("avg_pool(2)", "x.zarr -o y.npy")
    assert np.load("y.npy").item() == 5
    store("y x", noise((4, 4)), attributes={"_FillValue": -9999})
    assert "no uint8 cell can be" in run("avg_pool(2)", "x.zarr -o y.zarr").err
    store("y x", noise((4, 4)), attributes={"_FillValue": "none"})
    assert "attributes are damaged" in run.refused("avg_pool(2)", "x.zarr -o y.zarr")


def test_a_stores_last_channel_does_not_become_alpha(run):
    store("y x c", noise((4, 4, 4)))
    run("avg_pool(2)", "x.zarr -o y.tif")
    with rasterio.open("y.tif") as y:
        assert "alpha" not in [meaning.name for meaning in y.colorinterp]


def test_a_store_and_a_tiff_tell_each_other_what_cells_mean(run):
    attributes = {"_FillValue": -1, "scale_factor": 0.5, "add_offset": 3, "units": "K"}
    store("band y x", noise((3, 4, 4), "int16"), attributes=attributes)
    run("avg_pool(2)", "x.zarr -o y.tif")
    with rasterio.open("y.tif") as y:
        assert (y.count, y.nodata, y.scales[2], y.offsets[2], y.units[2]) == (3, -1, 0.5, 3, "K")
    run("avg_pool(2)", "y.tif -o z.zarr")
    assert zarr.open_array("z.zarr").attrs.asdict() == attributes


@pytest.mark.parametrize(
    ("version", "name", "separator", "key"),
    [(2, "v2", "/", "0/0"), (2, "v2", ".", "0.0"), (3, "default", ".", "c.0.0")],
)
def test_the_chunk_separator_is_kept(run, tmp_path, version, name, separator, key):
    keys = {"name": name, "separator": separator}
    zarr.create_array("x.zarr", data=noise((8, 8)), zarr_format=version, chunk_key_encoding=keys)
    run("avg_pool(2)", "x.zarr -o y.zarr")
    assert (tmp_path / "y.zarr" / key).is_file()


def test_a_stores_names_are_never_passed_over(run):
    store("n c time x", noise((2, 3, 4, 6)))
    assert "kernel" in run.refused("max_pool([2, 2])", "x.zarr -o y.npy")


@pytest.mark.parametrize(
    "limits",
    [
        {"valid_range": [0, 100]},
        {"valid_max": 100, "_FillValue": 255},
        {"valid_range": [0.0, 1.0], "scale_factor": 0.01},
    ],
)
def test_cells_outside_the_valid_range_are_missing(run, limits):
    store("lat lon", np.uint8([[40, 40, 250, 254], [250, 254, 255, 101]]), attributes=limits)
    run("avg_pool(2)", "x.zarr -o y.zarr")
    y = zarr.open_array("y.zarr")
    assert y[...].tolist() == [[40, y.attrs["_FillValue"]]]


@pytest.mark.parametrize("version", [2, 3])
def test_compression_and_shards_are_kept(run, version):
    x, codec = noise((32, 32)), zarr.codecs.BloscCodec(cname="zlib", clevel=3, shuffle="bitshuffle")
    store("y x", x, chunks=(4, 4), shards=(16, 32), compressors=codec)
    run("max_pool(3, 1, 1)", f"x.zarr -o y.zarr --zarr-format {version}")
    y = zarr.open_array("y.zarr")
    np.testing.assert_array_equal(y, ps.max_pool(x, 3, 1, 1))
    assert (y.chunks, y.shards) == ((4, 4), (16, 32) if version == 3 else None)
    assert (y.compressors[0].clevel, "zlib" in repr(y.compressors)) == (3, True)


def test_a_control_character_never_makes_a_tiffs_xml_unreadable(run):
    group = zarr.open_group("x.zarr", mode="w")
    cells, units = noise((2, 4, 4)), {"units": "m\x1b"}
    group.create_array("0", data=cells, dimension_names=list("cyx"), attributes=units)
    image = {"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "0"}]}
    channels = [{"label": "a\x01b"}, {"label": "b"}]
    group.attrs["ome"] = {"multiscales": [image], "omero": {"channels": channels}}
    run("avg_pool(2)", "x.zarr/0 -o y.ome.tif")
    with tifffile.TiffFile("y.ome.tif") as tiff:
        for code in (270, 42112):
            assert "\ufffd" in ElementTree.canonicalize(tiff.pages[0].tags[code].value)
