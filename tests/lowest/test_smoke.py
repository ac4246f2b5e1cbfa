"""Each dependency's main use. `make lowest` runs this with all of them at their lower bounds."""

import dask.array as da
import ml_dtypes
import numpy as np
import onnx
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from PIL import Image

import poolsmith as ps
from poolsmith.cli.main import main
from tests.models.tflite import tflite_tools

X = (np.arange(32 * 48) * 37 % 251).reshape(32, 48).astype("uint8")
HALVED = X.reshape(16, 2, 24, 2).max((1, 3))
NET = """<ir_version: 9, opset_import: ["" : 19, "local" : 1]>
g (float[1,2,9,9] x) => (float[?,?,?,?] y) { s = Shape(x) r = Reshape(x, s) y = local.f(r) }
<domain: "local", opset_import: ["" : 19]>
f (x) => (y) { y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x) }"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return printed.out + printed.err

    return call


def test_kernels():
    for dtype in ("uint8", "float16", ml_dtypes.bfloat16, "float32"):
        np.testing.assert_array_equal(ps.max_pool(X.astype(dtype), 2), HALVED.astype(dtype))
    values, indices = ps.max_pool(X, 2, return_indices=True)
    assert ps.max_unpool(values, indices, X.shape).sum() == HALVED.sum()
    lazy = ps.avg_pool(da.from_array(X.astype("f"), 10), 5, 1)
    np.testing.assert_allclose(lazy, ps.parse("avg_pool(5, 1)").reference(X.astype("f")), 1e-6)


def test_help_and_usage_errors(cli):
    assert "legalize" in cli("--help")
    assert "--target" in cli("legalize --help")
    assert "target" in cli("check model.onnx", 2)


def test_files(cli):
    Image.fromarray(X).save("x.png")
    tifffile.imwrite("x.tif", X, compression="lzw")
    cli("run max_pool(2) x.png -o y.tif")
    cli("run max_pool(2) x.tif -o y.zarr")
    cli("pyramid x.tif -o p.zarr --levels 2 --method max")
    for y in (tifffile.imread("y.tif"), zarr.open("y.zarr")[:], zarr.open("p.zarr")["1"][:]):
        np.testing.assert_array_equal(y, HALVED)


def test_maps(cli):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine.scale(30, -30)}
    with rasterio.open("x.tif", "w", "GTiff", 48, 32, 1, dtype="uint8", **place) as file:
        file.write(X, 1)
        file.write_mask(X > 0)
    cli("run max_pool(2) x.tif -o y.tif")
    cli("pyramid x.tif -o p.tif --levels 2 --method max")
    for file in (rasterio.open("y.tif"), rasterio.open("p.tif", overview_level=0)):
        with file:
            assert file.res == (60, 60)
            np.testing.assert_array_equal(file.read(1), HALVED)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_datasets(cli, zarr_format):
    data = xr.Dataset({"tas": (("lat", "lon"), X.astype("f"))}, {"lat": np.arange(32.0)})
    data.to_netcdf("x.nc")
    cli(f"run max_pool(1) x.nc -o x.zarr --zarr-format {zarr_format}")
    cli("run max_pool(2) x.zarr -o y.nc")
    xr.testing.assert_equal(xr.load_dataset("y.nc"), data.coarsen(lat=2, lon=2).max())


def test_models(cli, tmp_path):
    onnx.save(onnx.parser.parse_model(NET), "net.onnx")
    case = tflite_tools.Case(tflite_tools.MAX, (1, 14, 14, 4), (5, 5), (4, 4), "SAME")
    tflite_tools.write(tflite_tools.build([case]), tmp_path / "net.tflite")
    assert "1 rewritten" in cli("legalize net.onnx --target portable -o out.onnx --verify")
    assert "1 rewritten" in cli("legalize net.tflite --target ethos-u55 -o out.tflite --verify")


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("explain max_pool(3,2) --shape 8,8 --plot w.png", "w.png"),
        ("tile max_pool(2) --shape 1,8,20,20 -o p.cvimodel", "p.cvimodel"),
        ("compile max_pool(2) --shape 8,8 --triple aarch64-linux-gnu -o c", "c/pool.o"),
        (
            "compile max_pool(2) --shape 8,8 --triple nvptx64-nvidia-cuda --cpu sm_90 -o c",
            "c/pool.ptx",
        ),
    ],
)
def test_commands_that_write(line, file, cli, tmp_path):
    cli(line)
    assert (tmp_path / file).stat().st_size > 100
