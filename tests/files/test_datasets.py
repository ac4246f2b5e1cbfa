"""NetCDF files and Zarr groups, as xarray writes them and reads the results."""

from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage

import poolsmith as ps
from poolsmith.files import blocks
from tests.files.support import noise

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768}


def climate():
    cells = noise((4, 6, 8), "float64") + 40
    cells[:, :3, :5] = np.nan
    lat, dims = 2.5 - np.arange(6), ("time", "lat", "lon")
    days = xr.date_range("2000-01-01", periods=4, calendar="noleap")
    flags = {"flag_values": np.int8([1, 5]), "flag_meanings": "land sea"}
    return xr.Dataset(
        {
            "tas": (dims, cells, {"units": "K", "grid_mapping": "crs"}),
            "pr": (dims, cells * 2),
            "kind": (dims[1:], np.tile(np.int8([[1, 5], [5, 5]]), (3, 4)), flags),
            "lat_bnds": (("lat", "bnds"), np.c_[lat + 0.5, lat - 0.5]),
            "crs": ((), 0, {"GeoTransform": "-0.5 1.0 0.0 3.0 0.0 -1.0"}),
            "member": ("time", np.array(list("abcd"), object)),
        },
        {"time": days, "lat": ("lat", lat, {"bounds": "lat_bnds"}), "lon": np.arange(8.0)},
        {"title": "a run"},
    )


def save(data, name, **options):
    if name.endswith(".zarr"):
        data.to_zarr(name, mode="w", **options)
    else:
        data.to_netcdf(name, **options)
    return load(name)


def load(name):
    return xr.load_dataset(name, engine="zarr" if name.endswith(".zarr") else None)


@pytest.mark.parametrize("output", ["y.nc", "y.zarr", "y.zarr --zarr-format 2"])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("x.nc", {"encoding": {"tas": {**PACKED, "zlib": True, "chunksizes": (1, 3, 4)}}}),
        ("x.nc", {"format": "NETCDF3_CLASSIC", "encoding": {"tas": {"_FillValue": 1e20}}}),
        ("x.zarr", {"zarr_format": 2, "encoding": {"tas": PACKED}}),
        ("x.zarr", {"encoding": {"tas": {"_FillValue": -9999.0, "chunks": (1, 3, 4)}}}),
    ],
)
def test_every_variable_is_xarrays_own_mean(run, monkeypatch, source, options, output):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 400)
    x = save(climate(), source, **options)
    run("avg_pool(2)", f"{source} -o {output}")
    y = load(output.split()[0])
    wanted = x[["tas", "pr"]].coarsen(lat=2, lon=2).mean()
    xr.testing.assert_allclose(y[["tas", "pr"]], wanted, atol=0.0051)
    assert (y.attrs, y.tas.attrs, y.member.values.tolist()) == (x.attrs, x.tas.attrs, list("abcd"))
    assert (y.kind == 5).all()
    assert y.lat_bnds.values.tolist() == [[3, 1], [1, -1], [-1, -3]]
    assert y.crs.GeoTransform == "-0.5 2.0 0.0 3.0 0.0 -2.0"
    assert y.tas.encoding["dtype"] == x.tas.encoding["dtype"]
    if output == "y.nc" == f"y{Path(source).suffix}":
        assert y.tas.encoding["zlib"] == x.tas.encoding.get("zlib", False)


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
def test_sums_over_time_replace_their_input(run, name):
    x = save(climate().drop_vars("member"), name, encoding={"tas": PACKED})
    run("sum_pool(2, axis='time')", f"{name} -o {name}")
    windows = x.tas.coarsen(time=2)
    xr.testing.assert_allclose(load(name).tas, windows.sum().where(windows.count() > 0))


def test_valid_ranges_and_unsigned_bytes_as_netcdf4_reads_them(run):
    with netCDF4.Dataset("x.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("y", 2), file.createDimension("x", 4)
        snow = file.createVariable("snow", "i1", ("y", "x"))
        snow[:] = np.uint8([[200, 100, 250, 254], [250, 90, 255, 251]]).view("i1")
        snow.setncatts({"_Unsigned": "true", "valid_range": np.uint8([0, 200]).view("i1")})
    for operator, wanted in [("avg_pool(2)", 130), ("sum_pool(2)", 390)]:
        run(operator, "x.nc -o y.nc")
        with netCDF4.Dataset("y.nc") as file:
            assert file["snow"][:].tolist() == [[wanted, None]]


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
def test_one_variable_takes_its_coordinates_along(run, name):
    x = save(climate(), name)
    for _ in range(2):
        run("max_pool(2)", f"{name}/tas -o y.zarr")
    assert set(load("y.zarr").variables) == {"tas", "time", "lat", "lon", "lat_bnds", "crs"}
    run("max_pool(2)", f"{name}/tas -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), x.tas.coarsen(lat=2, lon=2).max())
    run("avg_pool(2)", f"{name}/kind -o y.npy")
    assert (np.load("y.npy") == 5).all()
    assert f"name the one variable to pool: {name}/" in run.refused(
        "max_pool(2)", f"{name} -o y.npy"
    )
    save(climate(), "y.zarr")
    assert "would not write again" in run.refused("max_pool(2)", f"{name}/tas -o y.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_that_gains_an_array_still_opens(run, version):
    x = save(climate(), "x.zarr", zarr_format=version)
    run("max_pool(2)", "x.zarr/tas -o x.zarr/half")
    assert isinstance(zarr.open("x.zarr/half"), zarr.Array)
    assert load("x.zarr").half.sizes == {"time": 4, "lat_3": 3, "lon_4": 4}
    run("max_pool(3, 1, 1)", "x.zarr/tas -o x.zarr/tas")
    smooth = x.tas.rolling(lat=3, lon=3, center=True, min_periods=1).max()
    np.testing.assert_array_equal(load("x.zarr").tas, smooth)
    for arguments, message in [
        ("x.zarr/tas -o x.zarr/tas", "pool the whole group"),
        ("x.zarr/tas -o x.zarr/lat", "a coordinate"),
        ("x.zarr -o x.zarr/all", "inside the input"),
    ]:
        assert message in run.refused("max_pool(2)", arguments)


def test_files_that_are_unclear_or_damaged(run):
    save(climate(), "x.nc", format="NETCDF3_CLASSIC")
    Path("short.nc").write_bytes(Path("x.nc").read_bytes()[:2500])
    assert "truncated" in run.refused("max_pool(2)", "short.nc -o y.nc")
    assert "variable 'member'" in run.refused("max_pool(2, axis='time')", "x.nc -o y.nc")
    assert "cannot read x.nc/rain" in run.refused("max_pool(2)", "x.nc/rain -o y.nc")
    climate().to_netcdf("deep.nc", group="a/b")
    assert "name one of them, or a variable: deep.nc/a" in run.refused(
        "max_pool(2)", "deep.nc -o y.nc"
    )
    run("max_pool(2)", "deep.nc/a/b -o y.nc")
    assert load("y.nc").tas.shape == (4, 3, 4)


def test_each_cell_is_read_once_and_in_blocks(run, monkeypatch):
    climate()[["tas"]].to_netcdf("x.nc")
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 400)
    arrays, sizes = xr.backends.netCDF4_.NetCDF4ArrayWrapper, []
    read = arrays.__getitem__

    def counting(array, key):
        cells = read(array, key)
        sizes.extend([cells.size] * (array.variable_name == "tas"))
        return cells

    monkeypatch.setattr(arrays, "__getitem__", counting)
    run("avg_pool(2)", "x.nc -o y.nc")
    assert sizes == [48] * 4


@pytest.mark.parametrize("output", ["y.nc", "y.zarr"])
def test_integers_whose_fill_value_is_nan_have_no_missing_cell(run, output):
    grid, packed = (("lat", "lon"), np.zeros((2, 2), "i2")), {"_FillValue": np.nan}
    xr.Dataset({"u": (*grid, packed), "w": ("level", grid[1][0], packed)}).to_netcdf(
        "x.nc", engine="scipy"
    )
    run("avg_pool(2)", f"x.nc -o {output}")
    found = xr.load_dataset(output)
    assert (found.u.item(), found.w.values.tolist()) == (0, [0, 0])


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_cells_with_netcdfs_default_fill_are_missing(run, form):
    cells = np.ma.masked_equal([[0, 2, 0, 0], [4, 6, 0, 0]], 0)
    with netCDF4.Dataset("x.nc", "w", format=form) as file:
        file.createDimension("y", 2), file.createDimension("x", 4)
        for dtype in ("f4", "f8", "i2", "i4"):
            file.createVariable(dtype, dtype, ("y", "x"))[:] = cells
        file.createVariable("whole", "i2", ("y", "x"))[:] = 7
    run("avg_pool(2)", "x.nc -o y.nc")
    y = load("y.nc")
    for dtype in ("f4", "f8", "i2", "i4"):
        np.testing.assert_array_equal(y[dtype], [[4, np.nan]])
    assert y.whole.dtype == "int16"
    run("avg_pool(2)", "x.nc/i2 -o y.npy")
    assert np.load("y.npy")[0, 0] == 4


@pytest.mark.parametrize("option", ["", "--raw"])
def test_one_variable_never_replaces_its_whole_file(run, option):
    climate().to_netcdf("x.nc")
    assert "would be lost" in run.refused("max_pool(2)", f"x.nc/tas -o x.nc {option}")


def test_other_dialects_keep_a_datasets_times_apart(run):
    cells = noise((6, 8, 4), "float32")
    xr.Dataset({"tas": (("lat", "lon", "time"), cells)}).to_netcdf("x.nc")
    run("ndimage.median_filter(size=3)", "x.nc -o y.nc")
    np.testing.assert_array_equal(load("y.nc").tas, ndimage.median_filter(cells, (3, 3, 1)))
    assert "would mix" in run.refused("torch.max_pool2d(2)", "x.nc -o y.nc")


def test_a_curved_grid_is_known_by_its_latitudes(run):
    plane = ("j", "i"), np.tile([179.0, -179.0], (4, 3))
    labels = {"nav_lat": (plane[0], np.ones((4, 6)), {"units": "degrees_north"}), "nav_lon": plane}
    xr.Dataset({"tos": (("time", "j", "i"), np.ones((2, 4, 6)))}, labels).to_netcdf("x.nc")
    run("avg_pool(2)", "x.nc -o y.nc")
    assert load("y.nc").tos.shape == (2, 2, 3) and (abs(load("y.nc").nav_lon) == 180).all()


def test_an_enum_holds_classes(run):
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("y", 2), file.createDimension("x", 2)
        kinds = file.createEnumType("u1", "kinds", {"clear": 0, "ice cloud": 8})
        file.createVariable("sky", kinds, ("y", "x"))[:] = np.uint8([[0, 8], [8, 8]])
    run("avg_pool(2)", "x.nc -o y.nc")
    for y in (load("y.nc"), ps.avg_pool(load("x.nc"), 2)):
        assert (y.sky.item(), y.sky.flag_meanings) == (8, "clear ice_cloud")
    assert "by mode" in run(None, "x.nc -o y.tif").out


@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize(
    ("name", "key"), [("uniform", "size"), ("gaussian", "sigma"), ("median", "size")]
)
def test_scipys_filters_see_unpacked_values(run, name, key, mode):
    stored = xr.DataArray(noise((6, 8), "float32"), dims=("y", "x"), attrs={"add_offset": 40.0})
    stored.to_dataset(name="tas").to_netcdf("x.nc")
    run(f"ndimage.{name}_filter({key}=3, mode='{mode}')", "x.nc -o y.nc")
    wanted = getattr(ndimage, f"{name}_filter")(load("x.nc").tas.values, 3, mode=mode)
    np.testing.assert_allclose(load("y.nc").tas, wanted, rtol=1e-5)
    assert ("add_offset" in load("y.nc").tas.encoding) == (mode == "reflect")
