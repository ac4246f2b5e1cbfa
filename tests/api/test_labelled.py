"""DataArrays, held to xarray's own `coarsen` and `rolling`."""

import cftime
import dask
import numpy as np
import pytest
import xarray as xr

import poolsmith as ps

DIMS = ("time", "y", "x")


def field(seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((7, 10, 13))
    values[rng.random(values.shape) < 0.4] = np.nan
    coordinates = {
        "time": np.datetime64("2001-02-03", "ns") + np.arange(7) * np.timedelta64(6, "h"),
        "y": ("y", np.arange(10) * 3, {"units": "m"}),
        "x": np.linspace(5, -5, 13, dtype="float32"),
        "lead": ("time", np.arange(7) * np.timedelta64(3600, "s")),
        "latitude": (("x", "y"), rng.uniform(40, 50, (13, 10))),
        "sensor": "a",
    }
    return xr.DataArray(values, coordinates, DIMS, "height", {"units": "cm"})


def assert_same(got, want):
    xr.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)
    assert (got.name, got.attrs, set(got.xindexes)) == (want.name, want.attrs, set(want.xindexes))
    for name, coordinate in want.coords.items():
        assert (got[name].attrs, got[name].dtype) == (coordinate.attrs, coordinate.dtype)


@pytest.mark.parametrize("chunks", [None, 4], ids=["in memory", "lazy"])
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("name", ["mean", "max", "min", "sum"])
def test_values_and_coordinates_are_those_of_coarsen(name, skipna, chunks):
    x = field() if chunks is None else field().chunk(chunks)
    pool = getattr(ps, f"{name.replace('mean', 'avg')}_pool")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        got = pool(x, (3, 2, 2), axis=("x", "time", "y"), skipna=skipna)
    assert (got.chunks is None) == (got.latitude.chunks is None) == (chunks is None)
    windows = field().coarsen(x=3, time=2, y=2, boundary="trim")
    want = getattr(windows, name)() if skipna else windows.reduce(getattr(np, name))
    assert_same(got.compute(), want.where(windows.count() > 0))  # xarray sums nothing to 0


def test_odd_edges_are_kept_and_a_regular_grid_stays_regular():
    got = ps.avg_pool(field(), (4, 3), axis=("y", "x"), ceil_mode=True, skipna=True)
    want = field().coarsen(y=4, x=3, boundary="pad").mean()
    np.testing.assert_allclose(got, want)
    np.testing.assert_allclose(got.latitude, want.latitude)
    assert got.y.values.tolist() == [4.5, 16.5, 28.5]
    np.testing.assert_allclose(np.diff(got.x), -2.5, rtol=1e-5)
    times = ps.max_pool(field(), 3, 2, 1, axis="time").time
    np.testing.assert_array_equal(times, field().time[::2])


def test_an_uneven_coordinate_never_counts_padding():
    got = ps.avg_pool(xr.DataArray(np.ones(4), {"y": [1, 2, 4, 9]}), 3, 2, 1)
    assert got.y.values.tolist() == [1.5, 5]


@pytest.mark.parametrize("padding", ["same", "causal", [(2, 1)]])
def test_a_window_that_keeps_the_length_keeps_the_labels(padding):
    x = field().assign_coords(name=("time", list("abcdefg")))
    assert ps.avg_pool(x, 4, 1, padding, axis="time").coords.identical(x.coords)


@pytest.mark.parametrize(
    ("degrees", "middles"),
    [
        ([178, 179.5, -179, -177.5], [178.75, -178.25]),
        ([357, 359, 1, 3], [358, 2]),
        ([179, -178, -177, -176], [-179.5, -176.5]),
        ([358.5, 0.5, 1, 2], [359.5, 1.5]),
    ],
)
def test_longitudes_are_averaged_on_the_circle(degrees, middles):
    east = {"units": "degrees_east"}
    labels = {"x": ("x", degrees, east), "swath": (("y", "x"), [degrees] * 2, east)}
    got = ps.avg_pool(xr.DataArray(np.ones((2, 4)), labels, ("y", "x")), 2)
    np.testing.assert_allclose([got.x, got.swath[0]], [middles] * 2)


def test_attributes_that_state_a_cell_size_follow_it():
    reference = (), 0, {"GeoTransform": "0.0 30.0 0.0 120.0 0.0 -30.0"}
    sizes = {"res": (30, 30), "geospatial_lon_resolution": "0.25 degree", "cellsize": 30}
    x = xr.DataArray(np.ones((4, 8)), {"spatial_ref": reference}, ("y", "x"), attrs=sizes)
    got = ps.avg_pool(x, (2, 4))
    assert got.attrs == {"res": (120, 60), "geospatial_lon_resolution": "1 degree"}
    assert got.spatial_ref.GeoTransform == "0.0 120.0 0.0 120.0 0.0 -60.0"
    assert (x.attrs, x.spatial_ref.attrs) == (sizes, reference[2])


@pytest.mark.parametrize("chunks", [None, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        {"_FillValue": -9},
        {"missing_value": [-9, 0]},
        {"valid_min": -5},
        {"_FillValue": -9, "scale_factor": -0.5, "add_offset": 3.0, "units": "m/s"},
    ],
)
def test_declared_missing_values_and_packing_hold(attributes, chunks):
    x = xr.DataArray(np.int16([-9, 4, -4, -5, -9, -9]), dims="x", attrs=attributes)
    x = x.chunk(chunks) if chunks else x
    scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    want = (xr.DataArray([np.nan, 4, -4, -5, np.nan, np.nan], dims="x") * scale + offset).coarsen(
        x=2
    )
    for name in ("max", "sum", "var"):
        got = xr.decode_cf(getattr(ps, f"{name}_pool")(x, 2).to_dataset(name="v")).v
        np.testing.assert_allclose(got, getattr(want, name)().where(want.count() > 0))
    assert got.attrs.get("units", "(m/s)^2") == "(m/s)^2"
    with pytest.raises(ps.PoolingError, match="missing cells"):
        ps.weighted_pool(x, [1, 1]).compute()


def test_a_fill_value_in_the_encoding_is_a_declared_one(tmp_path):
    x = xr.DataArray([-1, 1, np.nan, 3, 250, 7], dims="x", name="v", attrs={"valid_max": 200})
    x.encoding = {"_FillValue": 0, "dtype": "int16", "scale_factor": 0.5, "zlib": True}
    ps.avg_pool(x, 2).to_netcdf(tmp_path / "y.nc")
    with xr.open_dataarray(tmp_path / "y.nc") as y:
        assert (y.values.tolist(), y.encoding["zlib"]) == ([0, 3, 7], True)


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        ("time lat lon level", (4, 3, 4, 2)),
        ("band y x", (4, 3, 4)),
        ("z y x", (2, 3, 4)),
        ("p q", (2, 3)),
        ("time", (2,)),
    ],
)
def test_without_axis_the_names_say_what_to_pool(dims, shape):
    x = xr.DataArray(np.ones((4, 6, 8, 2)[: len(shape)]), dims=dims.split())
    assert ps.avg_pool(x, 2).sizes == dict(zip(x.dims, shape, strict=True))


@pytest.mark.parametrize("chunks", [None, 3])
def test_a_dataset_is_pooled_whole(chunks):
    lat, rng = 3.5 - np.arange(5), np.random.default_rng(0)
    flags = {"flag_values": [1, 5], "flag_meanings": "forest city"}
    data = xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), rng.random((2, 5, 6))),
            "zonal": ("lat", rng.random(5)),
            "cover": (
                ("lon", "lat"),
                np.tile([[1, 1, 1, 1, 5], [1, 5, np.nan, 1, 5]], (3, 1)),
                flags,
            ),
            "lat_bnds": (("lat", "bnds"), np.c_[lat + 0.5, lat - 0.5]),
            "co2": ("time", [410, 412]),
        },
        {"lat": ("lat", lat, {"bounds": "lat_bnds"}), "lon": np.arange(6.0)},
        {"title": "a run"},
    )
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        got = ps.avg_pool(data.chunk(chunks) if chunks else data, (2, 3), ceil_mode=True)
    want = data.coarsen(lat=2, lon=3, boundary="pad").mean()
    for name in ("tas", "zonal", "co2"):
        np.testing.assert_allclose(got[name], want[name])
    assert got.cover.values.tolist() == [[1, 1, 5]] * 2
    assert got.lat_bnds.values.tolist() == [[4, 2], [2, 0], [0, -2]]
    assert (list(got.data_vars), got.attrs) == (list(data.data_vars), data.attrs)


def test_a_curved_grid_keeps_its_outer_corners():
    corners = np.arange(16.0).reshape(2, 2, 4)
    lat = ("y", "x"), corners.mean(-1), {"bounds": "corners"}
    data = xr.Dataset({"v": lat[:2], "corners": (("y", "x", "n"), corners)}, {"lat": lat})
    assert ps.avg_pool(data, 2).corners.values.tolist() == [[[0, 5, 14, 11]]]


def test_other_calendars():
    days = [cftime.Datetime360Day(2000, 2, day) for day in (27, 28, 29, 30)]
    x = xr.DataArray(np.arange(4.0), {"time": days}, "time")
    assert_same(ps.avg_pool(x, 2, axis="time"), x.coarsen(time=2).mean())


def test_operators_indices_and_unpooling():
    x = field().fillna(0)
    values, indices = ps.parse("max_pool(2, axis=['y', 'x'])")(x, return_indices=True)
    plain = ps.max_pool(x.values, 2, axis=(1, 2), return_indices=True)
    assert indices.dims == DIMS
    np.testing.assert_array_equal(indices, plain[1])
    restored = ps.max_unpool(values, indices.T, (13, 10), axis=("x", "y"))
    assert set(restored.coords) == {"time", "lead", "sensor"}
    np.testing.assert_array_equal(restored, ps.max_unpool(*plain, (10, 13), axis=(1, 2)))


def test_the_reference_takes_names_too():
    op = ps.parse("avg_pool(2, axis='y', skipna=True)")
    assert_same(op.reference(field()), field().coarsen(y=2).mean())


def test_a_global_pool_keeps_its_dimension():
    got = ps.global_avg_pool(field(), axis="time", skipna=True)
    assert_same(got, field().coarsen(time=7).mean())


def test_any_call_gives_a_dataarray():
    x = field()[0].fillna(0)
    want = x.coarsen(y=2, x=2, boundary="trim").max()
    assert_same(ps.max_pool(x, 2, axis=(0, 1)), want)
    assert_same(ps.max_pool(x, 2, layout="HW"), want)
    assert_same(ps.parse("torch.max_pool2d(2)")(x.expand_dims("c"))[0], want)
    out = np.empty(want.shape)
    assert ps.max_pool(x, 2, out=out) is out
    np.testing.assert_array_equal(out, want)


def test_labels_that_have_no_mean_pass_only_through_windows_of_one_cell():
    x = field().assign_coords(time=list("abcdefg"))
    assert ps.max_pool(x, (1, 2, 2), axis=DIMS).time.values.tolist() == list("abcdefg")
    with pytest.raises(ps.PoolingError, match=r"coordinate 'time' .* x.drop_vars\('time'\)"):
        ps.max_pool(x, 2, axis=DIMS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ps.max_pool(x, 2, axis="tine"), "unknown axis 'tine'.*time"),
        (lambda x: ps.max_pool(x, 2, axis=("y", 1)), "twice"),
        (lambda x: ps.max_pool(x.values, 2, axis="y"), "names serve only .* DataArray"),
        (lambda x: ps.max_pool(x[:, 0].rename(x="station"), 2), "would mix .* times"),
        (lambda x: ps.max_pool(x.rename(y="p", x="q"), 2), "name some in axis"),
        (lambda x: ps.max_pool(x.to_dataset().assign(s=x.x.astype(str)), 2), "variable 's'"),
        (lambda x: ps.parse("max_pool(1)").backward(x[0], x[0]), "DataArray.* would lose"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ps.PoolingError, match=message):
        call(field())


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: ps.sum_pool(x, 3, 1, 1, pad_mode="edge"),
        lambda x: ps.sum_pool(x, [True, False, True], 1),
        lambda x: ps.avg_pool(x, [True, False, True], 1, 1),
        lambda x: ps.max_pool(x, 3, 2, 1, pad_mode="wrap"),
        lambda x: ps.weighted_pool(x, [0.25, 0.5, 0.25], 1, 1),
        lambda x: ps.weighted_pool(x, [0.25, 0.5, 0.25], 1, 1, pad_mode="reflect"),
        lambda x: ps.var_pool(x, 3, 1),
    ],
)
def test_packed_values_give_what_unpacked_ones_do(pool):
    packing = {"scale_factor": -0.5, "add_offset": 100.0}
    packed = xr.DataArray(np.int16([4, 12, 8, 40, 0, 28]), dims="x", attrs=packing, name="t")
    found = xr.decode_cf(pool(packed).to_dataset()).t
    np.testing.assert_allclose(found, pool(packed.values * -0.5 + 100))


def test_an_areas_coordinates_weigh_cells_as_its_values_do():
    edges, days = np.array([0.0, 1, 4, 10]), np.datetime64("2000-01-01", "s") + 86400 * np.arange(3)
    x = ("x", [0.5, 2.5, 7], {"bounds": "x_bnds"})
    data = xr.Dataset({"v": x[:2], "x_bnds": (("x", "n"), np.c_[edges[:-1], edges[1:]])}, {"x": x})
    found = ps.area_pool(data.assign_coords(day=("x", days)), 2)
    np.testing.assert_allclose(found.x, found.v)
    assert found.x_bnds.values.tolist() == [[0, 2.5], [2.5, 10]]
    assert (found.day - days[0]).values.astype("m8[h]").astype(int).tolist() == [6, 42]


def test_what_cannot_skip_declares_no_value_that_a_result_has():
    x = xr.DataArray(np.int8([-1, 1, 127, 127]), dims="x", attrs={"_FillValue": 0})
    assert ps.weighted_pool(x, [0.5, 0.5], 2).values.tolist() == [1, 127]
    slopes = ps.weighted_pool(x, [-1, 1], 2)
    assert (slopes.values.tolist(), slopes.attrs) == ([2, 0], {})
