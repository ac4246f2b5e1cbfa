"""Masked arrays, tables and quantities, held to NumPy, pandas, astropy and pint."""

import astropy.units
import netCDF4
import numpy as np
import pandas as pd
import pint
import polars
import pytest
import xarray as xr
from astropy.nddata import CCDData
from astropy.utils.masked import Masked

import poolsmith as ps
from tests.files.support import noise

MASK = noise((8, 12), "uint16") % 2 == 0
MASK[:2, :2] = True
ORACLES = {"max": np.ma.max, "min": np.ma.min, "sum": np.ma.sum, "avg": np.ma.mean}
ORACLES |= {"median": np.ma.median, "var": np.ma.var}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f2", "f4"])
def test_masked_cells_are_left_out(name, dtype):
    cells = noise((8, 12), dtype)
    pool = getattr(ps, f"{name}_pool")
    got = pool(np.ma.array(cells, mask=MASK), 2)
    windows = np.ma.array(cells, float, mask=MASK).reshape(4, 2, 6, 2).swapaxes(1, 2)
    want = ORACLES[name](windows.reshape(4, 6, 4), axis=2)
    assert (got.dtype, got.mask.tolist()) == (pool(cells, 2).dtype, want.mask.tolist())
    want = want if got.dtype.kind == "f" else want.round()
    np.testing.assert_allclose(got.compressed(), want.compressed(), 2e-3 * (dtype[0] == "f") + 1e-9)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8", "f4"])
def test_every_value_of_a_type_can_be_present(dtype):
    limits = np.finfo(dtype) if dtype == "f4" else np.iinfo(dtype)
    x = np.ma.array([limits.min, 1, limits.max, 1, 1, 1], dtype, mask=[0, 1, 0, 1, 1, 1])
    for pool in (ps.max_pool, ps.avg_pool, *([] if dtype == "f4" else [ps.mode_pool])):
        assert pool(x, 2).tolist() == [limits.min, limits.max, None]


def test_a_masked_arrays_other_options():
    x = np.ma.array([1, 2, 3, 9, 5, 9], "u1", mask=[0, 0, 0, 1, 0, 1], fill_value=7)
    assert ps.avg_pool(x, 3, min_count=2).filled().tolist() == [2, 7]
    assert ps.avg_pool(x, 2, dtype="float32", nodata=5).tolist() == [1.5, 3, None]
    assert ps.max_pool(x, 2, return_indices=True)[1].tolist() == [1, 2, 4]
    assert ps.max_pool(x > 2, 2).tolist() == [False, True, True]
    assert ps.area_pool(x, 2).tolist() == [2, 5]
    gappy = np.ma.array([np.nan, 1, 2, 3], mask=[0, 0, 1, 0])
    np.testing.assert_array_equal(ps.avg_pool(gappy, 2), [np.nan, 3])
    assert ps.avg_pool(gappy, 2, skipna=True).tolist() == [1, 3]
    assert ps.weighted_pool(x[:3], [1, 1]).tolist() == [3, 5]
    for call in (lambda: ps.weighted_pool(x, [1, 1]), lambda: ps.lp_pool(x, 2, 2)):
        with pytest.raises(ps.PoolingError, match="masked or missing cells"):
            call()


def test_a_netcdf_variable_gives_a_masked_array(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("x", 4)
        x = file.createVariable("sst", "f4", ("x",), fill_value=-32768)
        x[0] = 3
        assert ps.avg_pool(x, 2).tolist() == [3, None]


def test_a_table_is_pooled_along_its_rows():
    days = pd.date_range("2020-03-28", periods=8, tz="Europe/Paris", freq="12h", name="day")
    table = pd.DataFrame({"t": noise(8, "f8"), "n": np.arange(8) * 2}, days)
    table.iloc[3, 0] = np.nan
    got = ps.avg_pool(table.astype(float), 3, 1, "causal", skipna=True, min_count=2)
    pd.testing.assert_frame_equal(got, table.rolling(3, min_periods=2).mean())
    got = ps.max_pool(table, 2, skipna=True)
    assert got.index.equals(days[::2] + pd.Timedelta("6h"))
    assert (got.index.name, got.dtypes.tolist()) == ("day", table.dtypes.tolist())
    np.testing.assert_array_equal(got, table.groupby(np.arange(8) // 2).max())


def test_a_series_keeps_its_name_its_gaps_and_labels_that_have_no_mean():
    series = pd.Series([1, None, None, None], list("abcd"), "Int16", "count")
    want = pd.Series([1, None], list("ac"), "Int16", "count")
    pd.testing.assert_series_equal(ps.avg_pool(series, 2), want)
    pd.testing.assert_frame_equal(ps.avg_pool(series.to_frame(), 2), want.to_frame())
    with pytest.raises(ps.PoolingError, match="column 'town'"):
        ps.avg_pool(pd.DataFrame({"n": [1, 2], "town": ["a", "b"]}), 2)


def test_units_hold():
    registry = pint.UnitRegistry()
    for km in (astropy.units.km, registry.km):
        x = np.array([1.0, 5.0]) * km
        assert (ps.avg_pool(x, 2)[0], ps.var_pool(x, 2)[0]) == (3 * km, 4 * km**2)
    assert ps.avg_pool(xr.DataArray(x, dims="x"), 2).data[0] == 3 * registry.km
    warm = registry.Quantity(np.array([1.0, 5.0]), "degC")
    assert ps.std_pool(warm, 2).units == registry.delta_degC
    with pytest.raises(ps.PoolingError, match="cannot add up"):
        ps.sum_pool(warm, 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([np.ma.array([1.0, 2], mask=[0, 1])], "an entry of x is a masked array"),
        ([1 * astropy.units.km] * 2, "Quantity.* units"),
        (Masked(np.ones(2), mask=[0, 1]), "MaskedNDArray.* a mask"),
        (Masked(np.ones(2) * astropy.units.km, mask=[0, 1]), "MaskedQuantity.* a mask and units"),
        (CCDData(np.ones((2, 2)), unit="adu"), "CCDData.* units"),
        (polars.Series([1, None]), "Series.* missing values"),
        (xr.Variable("x", [1, 2]), "Variable.* named dimensions"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(x, message):
    with pytest.raises(ps.PoolingError, match=message):
        ps.avg_pool(x, 2, axis=-1)


def test_a_spread_of_too_few_cells_is_masked():
    x = np.ma.array([1, 3, 5, 99], mask=[0, 0, 0, 1])
    assert ps.var_pool(x, 2, ddof=1).tolist() == x.reshape(2, 2).var(1, ddof=1).tolist()
