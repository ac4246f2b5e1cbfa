"""Rasters as GDAL writes them, and as it reads and averages the results."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray as xr
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.rpc import RPC
from rasterio.transform import Affine, RPCTransformer
from scipy import ndimage

import poolsmith as ps
from poolsmith.files import blocks
from poolsmith.files.pyramid import grid
from poolsmith.files.run import job
from tests.files.support import noise

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
COPY = "max_pool(1)"
NORTH_UP = Affine(30, 0, 500000, 0, -20, 4000000)


def raster(x, name="x.tif", **options):
    count, height, width = x.shape
    options = {"crs": "EPSG:32633", "transform": NORTH_UP, "dtype": x.dtype} | options
    file = rasterio.open(name, "w", "GTiff", width, height, count, **options)
    file.write(x)
    return file


@pytest.mark.parametrize("anchor", ["Area", "Point"])
@pytest.mark.parametrize("transform", [NORTH_UP, NORTH_UP @ Affine.rotation(20)])
@pytest.mark.parametrize(
    ("operator", "second"),
    [
        ("avg_pool([2, 4])", (2.5, 5.5)),
        ("max_pool(3, 2, 1)", (2, 2)),
        ("adaptive_max_pool(8)", (1.75, 3.25)),
    ],
)
def test_gdal_finds_each_result_at_its_windows_centre(run, anchor, transform, operator, second):
    with raster(noise((5, 12, 20), "float32"), transform=transform, interleave="band") as file:
        file.update_tags(AREA_OR_POINT=anchor)
    run(operator, "x.tif -o y.tif")
    with rasterio.open("x.tif") as x, rasterio.open("y.tif") as y:
        assert (y.crs, y.count, y.tags()["AREA_OR_POINT"]) == (x.crs, 5, anchor)
        row, column = second
        wanted = x.transform @ (column + 0.5, row + 0.5)
        assert y.transform @ (1.5, 1.5) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("gaps", "options"),
    [
        (np.s_[:0], {"endianness": "big", "crs": "+proj=aea +lat_1=29.5 +lat_2=45.5 +datum=WGS84"}),
        (np.s_[:, :5], {"compress": "lerc", "interleave": "band"}),
        (
            np.s_[:, :5],
            {"compress": "lerc_deflate", "tiled": True, "blockxsize": 16, "blockysize": 16},
        ),
        (np.s_[1, :5], {"compress": "lerc_zstd"}),
        (np.s_[:], {"compress": "lerc"}),
        (np.s_[:], {"sparse_ok": True}),
    ],
)
def test_gdal_reads_a_copy_as_it_reads_its_own_file(run, gaps, options):
    cells = noise((3, 20, 30), "float32")
    cells[gaps] = np.nan
    raster(cells, nodata=np.nan, **options).close()
    run(COPY, "x.tif -o y.tif")
    with rasterio.open("x.tif") as x, rasterio.open("y.tif") as y:
        assert (y.crs, y.transform) == (x.crs, x.transform)
        np.testing.assert_array_equal(y.read(), cells)


def test_a_map_that_got_its_palette_after_its_cells_holds_labels(run):
    with raster(np.uint8([[[1, 1], [9, 5]]])) as file:
        file.write_colormap(1, {1: (0, 99, 0, 255)})
    assert "by mode" in run(None, "x.tif -o p.zarr").out
    run("mode_pool(2)", "x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert (y.read().item(), y.colormap(1)[1]) == (1, (0, 99, 0, 255))


def test_control_points_and_a_satellites_model_follow_the_pixels(run):
    points = [GroundControlPoint(r, c, 10 + c, 50 - r) for r, c in [(0, 0), (8, 0), (4, 12)]]
    one, by_longitude, by_latitude = np.eye(20)[:3].tolist()
    model = RPC(0, 1, 50, 1, one, by_latitude, 4, 4, 10, 1, one, by_longitude, 6, 6)
    raster(noise((1, 8, 12)), transform=None, gcps=points, rpcs=model).close()
    run("max_pool([2, 4])", "x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert [(p.row, p.col, p.x) for p in y.gcps[0]] == [(0, 0, 10), (4, 0, 10), (2, 3, 22)]
        assert y.gcps[1] == "EPSG:32633"
        with RPCTransformer(model) as before, RPCTransformer(y.rpcs) as after:
            assert after.xy(2, 1, offset="ul") == pytest.approx(before.xy(4, 4, offset="ul"))


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("f4", -9999), ("f4", np.nan), ("f4", np.finfo("f4").min), ("i2", 32767), ("u1", 0)],
)
def test_missing_cells_are_left_out_kept_and_mentioned(run, dtype, nodata):
    x = np.full((2, 32, 32), 100, dtype)
    x[:, 0] = x[:, 16:] = nodata
    options = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
    with raster(x, nodata=nodata, compress="deflate", **options) as file:
        file.build_overviews([2])
    assert "are left out" in run("avg_pool(2)", "x.tif -o y.tif").err
    with rasterio.open("y.tif") as y:
        assert y.read(masked=True).tolist() == [[[100] * 16] * 8 + [[None] * 16] * 8] * 2


def test_an_operator_that_cannot_skip_is_refused_unless_raw(run):
    raster(np.int16([[[-9999, 1], [1, 1]]]), nodata=-9999).close()
    assert "--raw" in run.refused("torch.avg_pool2d(2)", "x.tif -o y.npy")
    run("avg_pool(2)", "x.tif -o y.npy --raw")
    assert np.load("y.npy").item() == -2499
    assert "overrules -9999" in run("max_pool(2, nodata=1)", "x.tif -o y.tif").err
    with rasterio.open("y.tif") as y:
        assert (y.nodata, y.read().item()) == (1, -9999)


def test_an_operator_that_cannot_skip_runs_where_it_need_not(run, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2)
    x = np.int8([[[9, 9], [3, 4]]])
    raster(x, nodata=5).close()
    for operator, option, wanted in [
        ("torch.max_pool2d(2)", "", 9),
        ("mode_pool(2)", "", 9),
        ("avg_pool(2)", "--input-quant 1 --output-quant 0.25", 25),
    ]:
        run(operator, f"x.tif -o y.npy {option}")
        assert np.load("y.npy").item() == wanted
    raster(x, nodata=3).close()
    run("torch.max_pool2d(2)", "x.tif -o y.npy")
    assert np.load("y.npy").item() == 9
    raster(x, nodata=9).close()  # it would displace cells of other blocks
    assert "--raw" in run.refused("torch.max_pool2d(2)", "x.tif -o y.npy")


def test_bands_keep_their_names_and_packing_and_lose_their_statistics(run):
    with raster(noise((2, 8, 8), "int16")) as file:
        file.descriptions, file.scales, file.offsets = ("red", "près"), (0.1, 2), (5, 0)
        file.update_tags(1, STATISTICS_MEAN=3)
    run("avg_pool(2)", "x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert (y.descriptions, y.scales, y.offsets) == (("red", "près"), (0.1, 2), (5, 0))
        assert y.tags(1) == {}
    assert "packed with scale 0.1 and offset 5" in run.refused("sum_pool(2)", "x.tif -o y.tif")
    assert "packing by band" in run(COPY, "x.tif -o y.zarr").err


GAPS = noise((24, 32), "uint16") % 5 < 2
GAPS[:8, :8] = True
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 16}


def with_gaps(form, dtype):
    """x.tif, whose missing cells are declared in one of GDAL's ways."""
    x = (noise((3, 24, 32)) % 100 + 10).astype(dtype)
    x[:, GAPS] = 0
    if form == "alpha":
        x = np.concatenate([x, [~GAPS * np.iinfo(dtype).max]]).astype(dtype)
    options = {
        "nodata": {"nodata": 0, "compress": "lzw", "predictor": 2},
        "alpha": {"photometric": "rgb", "alpha": "yes"},
        "mask inside": {"compress": "zstd", **TILES},
        "mask beside": {"interleave": "band"},
    }.get(form, {})
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=form == "mask inside"), raster(x, **options) as file:
        if form.startswith("mask"):
            file.write_mask(~GAPS)
        if form == "colour":
            file.update_tags(NODATA_VALUES="0 0 0")
    if form == "aux.xml":
        band = '<PAMRasterBand band="{}"><NoDataValue>0</NoDataValue></PAMRasterBand>'
        bands = "".join(map(band.format, (1, 2, 3)))
        Path("x.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    return np.ma.array(x[:3], mask=[GAPS] * 3)


FORMS = [
    *((form, "u1") for form in ("nodata", "alpha", "mask inside", "mask beside", "colour")),
    *[("aux.xml", "i2"), ("alpha", "u2"), ("mask inside", "f4"), ("nodata", "i8")],
]


def colours(name, **options):
    with rasterio.open(name, **options) as file:
        return file.read((1, 2, 3), masked=True)


def assert_near(found, wanted, tolerance=0.5):
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(wanted))
    assert abs(found * 1.0 - wanted).max() <= tolerance + 1e-4


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("form", "dtype"), FORMS)
def test_every_form_of_gap_gives_gdals_average(run, monkeypatch, form, dtype, streamed):
    if streamed:
        monkeypatch.setattr(job, "STREAMING_BYTES", 0)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    windows = with_gaps(form, dtype).reshape(3, 12, 2, 16, 2)
    run("avg_pool(2)", "x.tif -o y.tif")
    with rasterio.open("x.tif") as x, rasterio.open("y.tif") as y:
        gdals = x.read((1, 2, 3), out_shape=(12, 16), resampling=Resampling.average)
        kept = ("compress", "interleave", "dtype", "nodata")
        assert [y.profile.get(key) for key in kept] == [x.profile.get(key) for key in kept]
        assert y.colorinterp == x.colorinterp
        assert not x.profile["tiled"] or y.block_shapes == x.block_shapes
    assert abs(colours("y.tif") * 1.0 - gdals).max() <= 1  # it rounds ties up
    assert_near(colours("y.tif"), windows.mean((2, 4)))
    run("min_pool(2)", "x.tif -o y.tif")
    assert_near(colours("y.tif"), windows.min((2, 4)), 0)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(("form", "dtype"), FORMS)
def test_a_cloud_optimised_files_levels_are_means_of_level_0(run, monkeypatch, form, dtype):
    monkeypatch.setitem(grid.CHUNK_SIDES, 2, 2)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    x = with_gaps(form, dtype)
    run(None, "x.tif -o y.tif --levels 4")
    with rasterio.open("x.tif") as before, rasterio.open("y.tif") as y:
        assert (y.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], y.overviews(1)) == ("COG", [2, 4, 8])
        assert (y.crs, y.transform, y.nodata) == (before.crs, before.transform, before.nodata)
        assert y.compression == before.compression
    assert_near(colours("y.tif"), x, 0)
    for level, side in enumerate((2, 4, 8)):
        wanted = x.reshape(3, -1, side, 32 // side, side).mean((2, 4))
        found = colours("y.tif", overview_level=level)
        # Opened on its own, an overview of 64-bit integers is not told its file's nodata.
        assert_near(np.ma.masked_equal(found, 0) if dtype == "i8" else found, wanted)


def test_an_odd_sizes_levels_cover_the_whole_extent(run):
    x = noise((1, 37, 51), "float32")
    raster(x).close()
    run(None, "x.tif -o y.tif --levels 3")
    for level, shape in enumerate([(19, 26), (10, 13)]):
        with rasterio.open("x.tif") as before, rasterio.open("y.tif", overview_level=level) as y:
            wanted = before.read(out_shape=shape, resampling=Resampling.average)
            np.testing.assert_allclose(y.read(), wanted, atol=1e-5)
    columns = np.tile(np.arange(51, dtype="u1"), (1, 37, 1))
    raster(columns).close()
    run(None, "x.tif -o y.tif --levels 2 --method max")
    with rasterio.open("y.tif", overview_level=0) as y:
        assert abs(y.read()[0, 0] + 1 - np.arange(1, 27) * 51 / 26).max() <= 0.5


def test_classes_with_gaps_get_their_mode_and_keep_their_colours(run):
    with raster(np.uint8([[[0, 0, 3, 3], [0, 11, 5, 0]]]), nodata=0) as file:
        file.write_colormap(1, {3: (9, 9, 9, 255), 11: (0, 99, 0, 255)})
    run("mode_pool(2)", "x.tif -o y.tif")
    run(None, "x.tif -o z.tif")
    with rasterio.open("y.tif") as y, rasterio.open("z.tif", overview_level=0) as z:
        assert y.read().tolist() == z.read().tolist() == [[[11, 3]]]
        assert y.colormap(1)[11] == z.colormap(1)[11] == (0, 99, 0, 255)
    run("avg_pool(2)", "x.tif -o y.tif")
    assert colours("y.tif")[:, 0, 0].tolist() == [0, 99, 0]


@pytest.mark.parametrize("text", ["-3.4e+38", "-3.40282e+38", "-3.4028234663852886e+38"])
def test_nodata_as_other_programs_spell_it(run, text):
    x = np.float32([[10, np.finfo("f").min]] * 2)
    tifffile.imwrite("x.tif", x, extratags=[(42113, "s", 0, text)], metadata=None)
    run("avg_pool(2)", "x.tif -o y.npy")
    assert np.load("y.npy").item() == 10


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", 0), ("u1", 255), ("f4", 0), ("i4", -9999)])
def test_no_sum_spread_or_mean_of_present_cells_reads_as_missing(run, dtype, nodata):
    pair = {0: (-1, 1), 255: (250, 5), -9999: (-9998, -1)}[nodata]
    raster(np.array([[[*pair, nodata, nodata, 7, 7]]], dtype), nodata=nodata).close()
    for operator, wanted in [
        ("sum_pool([1, 2])", [sum(pair), None, 14]),
        ("var_pool([1, 2])", [np.var(pair), None, 0]),
    ]:
        run(operator, "x.tif -o y.tif")
        with rasterio.open("y.tif") as y:
            assert y.read(masked=True).ravel().tolist() == wanted
    run("avg_pool([1, 2])", "x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.read_masks(1).tolist() == [[255, 0, 255]]


def test_a_spread_has_units_and_packing_of_its_own(run):
    with raster(np.int16([[[0, 4]]])) as file:
        file.scales, file.offsets, file.units = (-0.5,), (273,), ("K",)
    for name, value, unit in [("std_pool", 1, "K"), ("var_pool", 1, "K^2")]:
        run(f"{name}([1, 2])", "x.tif -o y.tif")
        with rasterio.open("y.tif") as y:
            assert (y.read().item() * y.scales[0] + y.offsets[0], y.units[0]) == (value, unit)


def test_a_mask_stops_what_cannot_leave_cells_out(run):
    x = with_gaps("mask beside", "u1")
    for operator in ("torch.max_pool2d(2)", "weighted_pool([0.5, 0.5])"):
        assert "has a mask" in run.refused(operator, "x.tif -o y.tif")
    assert "does not keep the input's mask" in run("avg_pool(2)", "x.tif -o y.tif --raw").err
    np.testing.assert_array_equal(colours("y.tif"), ps.avg_pool(x.data, 2, layout="CHW"))
    run("avg_pool(2, min_count=3)", "x.tif -o y.tif")
    assert_near(colours("y.tif"), ps.avg_pool(x, 2, layout="CHW", min_count=3), 0)


@pytest.mark.parametrize(
    ("name", "world"), [("x.tif", "x.tfw"), ("x.png", "x.pgw"), ("x.jpg", "x.wld")]
)
def test_a_world_file_follows_the_result(run, name, world):
    Image.new("L", (6, 6)).save(name)
    Path(world).write_text("30\n0\n0\n-20\n500015\n3999990\n")
    run("area_pool(4)", f"{name} -o y.tif")
    run("avg_pool(2)", f"{name} -o {name}")
    with rasterio.open(name) as x, rasterio.open("y.tif") as y:
        assert (x.transform, y.transform) == (
            NORTH_UP @ Affine.scale(2),
            NORTH_UP @ Affine.scale(1.5),
        )


@pytest.mark.parametrize("output", ["y.png", "y.jpg"])
@pytest.mark.parametrize("form", ["nodata", "mask"])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_picture_keeps_its_gaps(run, output, form, bands):
    x, gaps = np.full((bands, 8, 12), 200, "u1"), np.zeros((8, 12), bool)
    gaps[:4, :5] = True
    x[:, gaps] = 7
    with raster(x, nodata=7 if form == "nodata" else None) as file:
        if form == "mask":
            file.write_mask(~gaps)
    assert "does not keep" not in run("avg_pool(2)", f"x.tif -o {output}").err
    run("avg_pool(2)", f"{output} -o z.tif")
    for name, side in ((output, 2), ("z.tif", 1)):
        with rasterio.open(name) as y:
            assert y.crs == "EPSG:32633"
            cells = y.read(masked=True)
        assert cells.mask[:, :side, :side].all()
        assert cells.mask.sum() == bands * side**2
        assert abs(cells.astype(int) - 200).max() <= (8 if output == "y.jpg" else 0)


def test_only_the_old_outputs_own_sidecars_are_removed(run):
    raster(noise((1, 8, 8))).close()
    stale = ["y.tif.ovr", "y.tif.msk", "y.tif.aux.xml", "y.tfw"]
    others = ["y.png", "y.wld", "y.txt", "y.tif.bak"]
    for name in ("y.tif", *stale, *others):
        Path(name).write_text("old")
    run.refused("max_pool(99)", "x.tif -o y.tif")
    run("avg_pool(2)", "x.tif -o y.tif")
    assert {path.name for path in Path().iterdir()} == {"x.tif", "y.tif", *others}


@pytest.mark.parametrize("output", ["y.zarr", "y.zarr --zarr-format 2", "y.nc"])
@pytest.mark.parametrize("form", ["nodata", "mask inside"])
def test_a_map_becomes_a_dataset_and_a_map_again(run, form, output):
    x = with_gaps(form, "u1")
    for _ in range(2):
        run("avg_pool(2)", f"x.tif -o {output}")
    name = output.split()[0]
    with xr.open_dataset(name, engine="zarr" if "zarr" in name else None) as y:
        assert (y.x[1], y.y[1], y.band_data.dims) == (500090, 3999940, ("band", "y", "x"))
        assert_near(y.band_data.to_masked_array(), x.reshape(3, 12, 2, 16, 2).mean((2, 4)))
    run(COPY, f"{name} -o z.tif")
    with rasterio.open("z.tif") as z:
        assert (z.crs.to_epsg(), z.transform) == (32633, NORTH_UP @ Affine.scale(2))


def test_a_stack_that_names_its_axes_keeps_them_and_its_place(run):
    raster(noise((1, 8, 8))).close()
    with tifffile.TiffFile("x.tif") as tiff:
        tags = [tag.astuple() for tag in tiff.pages[0].tags if 33550 <= tag.code <= 34737]
    x = noise((5, 8, 8))
    tifffile.imwrite("s.tif", x, metadata={"axes": "TYX"}, extratags=tags)
    run("max_pool(2)", "s.tif -o y.tif")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), ps.max_pool(x, 2, layout="TYX"))
    with rasterio.open("y.tif") as y:
        assert (y.crs.to_epsg(), y.transform) == (32633, NORTH_UP @ Affine.scale(2))


def test_a_map_that_is_cut_short_is_refused(run):
    raster(noise((1, 200, 200)), compress="deflate").close()
    Path("x.tif").write_bytes(Path("x.tif").read_bytes()[:20000])
    assert "cannot read x.tif" in run.refused(COPY, "x.tif -o y.tif")


def test_without_its_extra_a_map_is_not_read_another_way(run):
    raster(noise((1, 8, 8))).close()
    script = (
        "import sys; sys.modules['rasterio'] = None; from poolsmith.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "run", COPY, "x.tif", "-o", "y.npy"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "'geo' extra" in refused.stderr


def test_no_weighted_result_reads_as_missing(run):
    raster(np.int16([[[-1, 1, 7, 7]]]), nodata=0).close()
    for weights, wanted in [([0.5, 0.5], [1, 7]), ([-1, 1], [2, 0])]:
        run(f"weighted_pool([[1], {weights}], 2)", "x.tif -o y.tif")
        with rasterio.open("y.tif") as y:
            assert y.read(1, masked=True).tolist() == [wanted]


@pytest.mark.parametrize("masked", [False, True])
def test_stretched_means_are_exact_across_blocks(run, monkeypatch, masked):
    monkeypatch.setitem(grid.CHUNK_SIDES, 2, 2)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    x = noise((2, 49, 37), "uint16") % 5
    with raster(x, "é&x.tif", nodata=None if masked else 0, **TILES) as file:
        if masked:
            x[1] = x[0]
            file.write(x)
            file.write_mask(x[0] > 0)
    run(None, "é&x.tif -o y.tif --levels 7")
    for level in range(-1, 6):
        with rasterio.open("y.tif", **({"overview_level": level} if level >= 0 else {})) as y:
            wanted = ps.area_pool(np.ma.masked_equal(x, 0) * 1.0, y.shape, axis=(1, 2))
            assert_near(y.read(masked=True), wanted)


@pytest.mark.parametrize(("operator", "output"), [(COPY, "y.png"), (None, "y.tif")])
def test_control_points_keep_their_coordinate_system(run, operator, output):
    points = [GroundControlPoint(r, c, 10 + c, 50 - r) for r, c in [(0, 0), (8, 0), (4, 12)]]
    raster(noise((1, 8, 12)), transform=None, gcps=points, crs="EPSG:4326").close()
    run(operator, f"x.tif -o {output}")
    with rasterio.open(output) as y:
        assert (len(y.gcps[0]), y.gcps[1].to_epsg()) == (3, 4326)


def test_a_rotated_map_comes_back_from_netcdf(run):
    turned = NORTH_UP @ Affine.rotation(20)
    raster(noise((2, 8, 12)), transform=turned).close()
    run("max_pool(2)", "x.tif -o y.nc")
    run("max_pool(2)", "y.nc -o z.tif")
    with rasterio.open("z.tif") as z:
        assert z.crs == "EPSG:32633" and z.transform.almost_equals(turned @ Affine.scale(4))


@pytest.mark.parametrize("operator", ["max_pool(2)", None])
def test_no_output_replaces_a_file_that_holds_more_than_the_input(run, operator):
    raster(noise((1, 8, 8))).close()
    rasterio.shutil.copy("x.tif", "inner.vrt", driver="VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("x.tif", "inner.vrt"))
    for side in (8, 6):
        tifffile.imwrite("two.tif", noise((side, side)), append=True)
    for arguments in ("inner.vrt -o x.tif", "outer.vrt -o x.tif", "two.tif --series 0 -o two.tif"):
        assert "would be lost" in run.refused(operator, arguments)
    assert "would be lost" in run.refused(None, "x.tif -o x.tif")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("median_filter(size=3)", lambda x: ndimage.median_filter(x, (1, 3, 3))),
        ("maximum_filter(size=(3, 5))", lambda x: ndimage.maximum_filter(x, (1, 3, 5))),
        ("minimum_filter(size=(3, 2, 1))", lambda x: ndimage.minimum_filter(x, (1, 3, 2))),
        ("gaussian_filter(sigma=1)", lambda x: ndimage.gaussian_filter(x, (0, 1, 1))),
        ("correlate1d(weights=[-1, 1], axis=0)", lambda x: ndimage.correlate1d(x, [-1, 1], 1)),
    ],
)
def test_scipys_filters_keep_bands_apart_and_the_grid(run, text, wanted):
    x = noise((3, 8, 12), "float32")
    raster(x).close()
    run(f"ndimage.{text}", "x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.transform == NORTH_UP
        np.testing.assert_allclose(y.read(), wanted(x), atol=1e-6)


def test_an_old_table_of_classes_goes_with_its_raster(run):
    raster(noise((1, 4, 4))).close()
    Path("x.tif.vat.dbf").touch()
    run("max_pool(2)", "x.tif -o x.tif")
    assert not Path("x.tif.vat.dbf").exists()
