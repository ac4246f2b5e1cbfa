"""Forms of maps and datasets that few files have, each as GDAL or xarray writes it."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from PIL import Image

import poolsmith as ps
from tests.files.test_maps import NORTH_UP, raster

RAMP = np.arange(2 * 32 * 48).reshape(2, 32, 48) % 199 + 1
UNPLACED = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def read(name, **options):
    with rasterio.open(name, **options) as file:
        return file.read(masked=True)


def assert_is(found, wanted):
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(wanted))
    np.testing.assert_array_equal(np.ma.filled(found, 0), np.ma.filled(wanted, 0))


def declare_nodata(name, values):
    bands = (
        f'<PAMRasterBand band="{band}"><NoDataValue>{value}</NoDataValue></PAMRasterBand>'
        for band, value in values.items()
    )
    Path(f"{name}.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")


def with_own_masks():
    x = np.ma.array(RAMP.astype("u1"), mask=False)
    x[0, :4, :5] = x[1, 9:, :8] = np.ma.masked
    raster(x.data).close()
    with raster(~x.mask * np.uint8(255), "x.tif.msk") as file:
        file.update_tags(INTERNAL_MASK_FLAGS_1=0, INTERNAL_MASK_FLAGS_2=0)
    assert_is(read("x.tif"), x)
    return x


def test_a_mask_for_each_band(run):
    x = with_own_masks()
    run("max_pool(2)", "x.tif -o y.tif")
    assert_is(read("y.tif"), ps.max_pool(x, 2, layout="CHW"))


@pytest.mark.parametrize("name", ["x.tif", "x.png"])
def test_a_masked_pyramid_in_a_store(run, name):
    gaps = np.arange(48) < np.full((32, 1), 5)
    with raster(RAMP[:1].astype("u1")) as file:
        file.write_mask(~gaps)
    run("max_pool(1)", f"x.tif -o {name}")
    run(None, f"{name} -o y.zarr --levels 2 --method max")
    level = zarr.open_group("y.zarr")["1"]
    wanted = ps.max_pool(np.ma.array(RAMP[0], mask=gaps), 2)
    assert_is(np.ma.masked_equal(level[:], level.fill_value), wanted)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_largest_integer_as_nodata(run, dtype):
    x, top = RAMP.astype(dtype), np.iinfo(dtype).max
    x[:, :3] = top
    raster(x).close()
    declare_nodata("x.tif", {1: top, 2: top})
    run("max_pool(2)", "x.tif -o y.tif")
    assert_is(read("y.tif"), ps.max_pool(np.ma.array(x, mask=x == top), 2, layout="CHW"))


@pytest.mark.parametrize("bands", [1, 2])
@pytest.mark.parametrize("options", [{"compress": "lerc"}, {"sparse_ok": True}])
def test_cells_that_a_plain_tiff_leaves_out(run, bands, options):
    x = RAMP[:bands].astype("f4")
    x[:, :16, :16] = np.nan if "compress" in options else 0
    x[0, 20, 20] = np.nan
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning):
        raster(x, crs=None, transform=None, **tiles, **options).close()
    run("max_pool(1)", "x.tif -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.moveaxis(x, 0, -1).squeeze())


def test_a_maps_bands_in_a_dataset(run):
    with raster(RAMP[:1].astype("u1")) as file:
        file.descriptions = ("height",)
    run("max_pool(2)", "x.tif -o y.nc")
    with xr.open_dataset("y.nc", decode_coords="all") as y:
        assert [v.attrs["long_name"] for v in y.data_vars.values()] == ["height"]
    raster(RAMP.astype("u1")).close()
    run("max_pool(2)", "x.tif -o y.zarr --chunks 8,12,1")
    (y,) = xr.open_zarr("y.zarr", decode_coords="all", consolidated=False).data_vars.values()
    assert y.encoding["chunks"] == (1, 8, 12)
    np.testing.assert_array_equal(y, ps.max_pool(RAMP, 2, layout="CHW"))


def test_a_palette_as_colours(run):
    entries = RAMP[:1].astype("u1") % 2
    with raster(entries) as file:
        file.write_colormap(1, {0: (0, 40, 200, 255), 1: (100, 60, 0, 255)})
    run(None, "x.tif -o y.tif --levels 2 --method mean")
    wanted = ps.avg_pool(np.uint8([[0, 40, 200], [100, 60, 0]])[entries[0]], 2, layout="HWC")
    assert_is(read("y.tif", overview_level=0), np.moveaxis(wanted, -1, 0))
    with raster(entries * 0) as file:
        file.write_colormap(1, {0: (0, 40, 200, 255)})
    run("mode_pool(2)", "x.tif -o y.jpg")
    assert abs(np.asarray(Image.open("y.jpg")) - [0, 40, 200]).max() <= 2


@pytest.mark.parametrize("output", ["y.png", "y.jpg"])
def test_a_palettes_missing_entry_in_a_picture(run, output):
    gaps = np.arange(48) < np.full((32, 1), 16)
    with raster(np.uint8([~gaps]), nodata=0) as file:
        file.write_colormap(1, {0: (255, 255, 255, 255), 1: (0, 128, 0, 255)})
    run("mode_pool(2)", f"x.tif -o {output}")
    assert (read(output).mask == gaps[::2, ::2]).all()
    run("max_pool(2)", f"{output} -o z.tif")
    z = read("z.tif")
    assert (z.dtype, len(z)) == ("uint8", 3)
    assert (z.mask == gaps[::4, ::4]).all()
    assert abs(z[:, 0, -1].astype(int) - [0, 128, 0]).max() <= 2


@pytest.mark.parametrize("output", ["y.png", "y.jpg"])
def test_gaps_in_one_band_of_a_picture(run, output):
    x = np.full((3, 16, 24), 100, "u1")
    x[1, :8, :4] = 0
    raster(x, nodata=0).close()
    run("max_pool(2)", f"x.tif -o {output}")
    run("max_pool(2)", f"{output} -o z.tif")
    for name, step in ((output, 2), ("z.tif", 4)):
        np.testing.assert_array_equal(read(name).mask, x[:, ::step, ::step] == 0)


@UNPLACED
@pytest.mark.parametrize("output", ["y.png", "y.jpg", "y.tif"])
@pytest.mark.parametrize("values", [{1: 7, 2: 9, 3: 11}, {2: 9}, {1: 7}])
def test_a_picture_whose_bands_declare_their_own_nodata(run, values, output):
    x = (np.arange(3 * 16 * 24).reshape(3, 16, 24) // 8 % 3 * 2 + 7).astype("u1")
    x[:, 1::2, 1] = 200
    Image.fromarray(np.moveaxis(x, 0, -1)).save("x.png")
    declare_nodata("x.png", values)
    wanted = ps.avg_pool(read("x.png"), 2, layout="CHW")
    assert wanted.mask.any()
    run("avg_pool(2)", f"x.png -o {output}")
    np.testing.assert_array_equal(read(output).mask, wanted.mask)
    if output != "y.jpg":
        assert_is(read(output), wanted)
    run("max_pool(2)", f"{output} -o {'z.tif' if output == 'y.tif' else 'z.png'}")
    z = read("z.tif" if output == "y.tif" else "z.png")
    np.testing.assert_array_equal(z.mask, ps.max_pool(wanted, 2, layout="CHW").mask)


@UNPLACED
def test_nodata_beside_a_picture_with_an_alpha(run):
    x = np.full((4, 4, 4), 255, "u1")
    x[:, ::2, :3], x[:, 1::2, :3] = 9, 100
    Image.fromarray(x).save("x.png")
    declare_nodata("x.png", dict.fromkeys(range(1, 5), 9))
    run("avg_pool(2)", "x.png -o y.png")
    assert (np.asarray(Image.open("y.png")) == [100, 100, 100, 255]).all()


@UNPLACED
def test_a_mask_beside_an_alpha_in_every_level(run):
    gaps = np.arange(48) < np.full((32, 1), 8)
    Image.new("RGBA", (48, 32), (10, 20, 30, 255)).save("x.png")
    with raster(~gaps[None] * np.uint8(255), "x.png.msk", crs=None, transform=None) as file:
        file.update_tags(**{f"INTERNAL_MASK_FLAGS_{n}": 2 for n in "1234"})
    run(None, "x.png -o y.tif --levels 2")
    np.testing.assert_array_equal(read("y.tif").mask[0], gaps)
    np.testing.assert_array_equal(read("y.tif", overview_level=0).mask[0], gaps[::2, ::2])


def test_masks_for_each_band_in_a_pyramid_and_raw(run):
    x = with_own_masks()
    run(None, "x.tif -o y.tif --levels 2 --method max")
    assert_is(read("y.tif", overview_level=0), ps.max_pool(x, 2, layout="CHW"))
    run("max_pool(2)", "x.tif -o z.tif --raw")
    assert_is(read("z.tif"), ps.max_pool(x.data, 2, layout="CHW"))


@UNPLACED
def test_a_masked_picture_with_no_place_keeps_its_type(run):
    x = np.ma.array(RAMP[:1].astype("u1"), mask=RAMP[:1] < 90)
    Image.fromarray(x.data[0]).save("x.png")
    with raster(~x.mask * np.uint8(255), "x.png.msk", crs=None, transform=None) as file:
        file.update_tags(INTERNAL_MASK_FLAGS_1=2)
    run("max_pool(2)", "x.png -o y.tif")
    assert read("y.tif").dtype == "uint8"
    assert_is(read("y.tif"), ps.max_pool(x, 2, layout="CHW"))


def test_a_dataset_by_layout_keeps_its_codec(run):
    x = xr.Dataset({"v": (("a", "b", "c"), RAMP.astype("f4"))})
    x.to_netcdf("x.nc", encoding={"v": {"compression": "zstd"}})
    run("max_pool(2)", "x.nc -o y.nc --layout HWC")
    with xr.open_dataset("y.nc") as y:
        assert y.v.encoding["zstd"]
        np.testing.assert_array_equal(y.v, ps.max_pool(RAMP, 2, layout="HWC"))


def test_coordinates_that_a_tiff_cannot_hold_are_named(run):
    labels = {"y": np.arange(32.0) ** 2, "x": np.arange(48.0)}
    xr.Dataset({"v": (("y", "x"), RAMP[0].astype("f4"))}, labels).to_netcdf("x.nc")
    assert "no regular grid, and are not copied: y" in run("max_pool(2)", "x.nc -o y.tif").err
    np.testing.assert_array_equal(tifffile.imread("y.tif"), ps.max_pool(RAMP[0], 2))


def test_the_second_version_of_npy(run):
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array(file, RAMP[0], (2, 0))
    run("max_pool(2)", "x.npy -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ps.max_pool(RAMP[0], 2))


def test_times_as_values_and_as_bounds():
    days = np.arange("2000-01-01", "2000-01-07", dtype="M8[D]").astype("M8[ns]")
    day, seen = np.timedelta64(1, "D"), np.where(np.arange(6) == 1, np.datetime64("NaT"), days)
    x = xr.Dataset(
        {"seen": ("time", seen), "ends": (("time", "n"), np.stack([days, days + day], 1))},
        {"time": ("time", days, {"bounds": "ends"})},
    )
    y = ps.max_pool(x, 2, axis="time")
    np.testing.assert_array_equal(y.seen, days[[0, 3, 5]])
    np.testing.assert_array_equal(y.ends, np.stack([days[::2], days[::2] + 2 * day], 1))
    means = ps.avg_pool(x.seen, 3, axis="time")
    np.testing.assert_array_equal(means, days[[1, 4]])


@pytest.mark.parametrize("spelt", [lambda t: t, lambda t: tuple(t)[:6], list])
def test_attributes_that_place_a_map(spelt):
    labels = {"x": ("x", np.arange(48.0), {"step": 1.0})}
    x = xr.DataArray(RAMP[0], labels, ("y", "x"), attrs={"transform": spelt(NORTH_UP)})
    y = ps.max_pool(x, [2, 4])
    assert tuple(y.attrs["transform"]) == tuple(spelt(NORTH_UP @ rasterio.Affine.scale(4, 2)))
    assert y.x.attrs["step"] == 4


def test_a_footprint_over_a_variable_with_one_of_its_dimensions():
    x = xr.Dataset({"v": (("y", "x"), RAMP[0]), "edge": ("x", RAMP[1, 0])})
    y = ps.max_pool(x, np.array([[1, 0, 0], [0, 0, 1]], bool), 1, axis=("y", "x"))
    np.testing.assert_array_equal(y.edge, np.maximum(RAMP[1, 0, :-2], RAMP[1, 0, 2:]))


def test_nodata_beside_a_declared_missing_value():
    x = xr.DataArray(np.int16([9, 1, 7, 2, 9, 7]), dims="x", attrs={"_FillValue": 9})
    y = ps.max_pool(x, 2, axis="x", nodata=7)
    assert (y.values.tolist(), y.attrs["_FillValue"]) == ([1, 2, 7], 7)


@UNPLACED
@pytest.mark.parametrize("output", ["y.png", "y.tif"])
@pytest.mark.parametrize("name", ["x.png", "x.tif"])
@pytest.mark.parametrize("bands", ["1234", "123"])
def test_transparent_pixels_beside_nodata_do_not_bleed(run, bands, name, output):
    block = [[[9, 9, 9, 255], [250, 0, 0, 0]], [[100, 100, 100, 255], [100, 100, 100, 255]]]
    Image.fromarray(np.tile(np.uint8(block), (2, 2, 1))).save(name)
    declare_nodata(name, dict.fromkeys(bands, 9))
    run("avg_pool(2)", f"{name} -o {output}")
    assert (np.moveaxis(read(output).filled(0), 0, -1) == [100, 100, 100, 255]).all()
