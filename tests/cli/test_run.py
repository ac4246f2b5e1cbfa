"""`poolsmith run` on arrays: operators of every dialect, layouts, and bad input."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import poolsmith as ps
from tests.files.support import noise, run

__all__ = ["run"]


@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_an_array_is_pooled_as_pytorch_pools_it(run, stored):
    x = noise((2, 3, 9, 11), "float32")
    np.save("x.npy", stored(x))
    printed = run("max_pool(3, 2, 1)", "x.npy -o y.npy --indices i.npy")
    assert printed.out == "y.npy: 2x3x5x6 float32 (NCHW)\ni.npy: 2x3x5x6 int64 (NCHW)\n"
    wanted = torch.nn.functional.max_pool2d(torch.from_numpy(x), 3, 2, 1, return_indices=True)
    for name, tensor in zip(("y.npy", "i.npy"), wanted, strict=True):
        np.testing.assert_array_equal(np.load(name), tensor.numpy(), strict=True)


TWO_BY_THREE = [
    "max_pool([2, 3])",
    "max_pool([2, 3], layout='CHW')",
    "torch.max_pool2d([2, 3])",
    "onnx.MaxPool(kernel_shape=[2, 3], strides=[2, 3])",
    "tensorflow.max_pool([2, 3], [2, 3], 'VALID')",
    "tensorflow.max_pool([2, 3], [2, 3], 'VALID', data_format='NCHW')",
    "tflite.MAX_POOL_2D(filter_height=2, filter_width=3, stride_h=2, stride_w=3, padding='VALID')",
    "miopen.Pooling('max', [2, 3], [0, 0], [2, 3], layout='NHWC')",
]


@pytest.mark.parametrize("operator", TWO_BY_THREE)
@pytest.mark.parametrize("shape", [(8, 9, 3), (8, 9), (3, 3, 3)])
def test_an_image_is_arranged_for_any_dialect(run, operator, shape):
    x = noise(shape)
    Image.fromarray(x).save("x.png")
    run(operator, "x.png -o y.png")
    wanted = ps.max_pool(x, (2, 3), layout="HWC"[: x.ndim])
    np.testing.assert_array_equal(np.asarray(Image.open("y.png")), wanted, strict=True)


@pytest.mark.parametrize("operator", TWO_BY_THREE[2:5])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "HWCN"])
def test_a_named_layout_is_arranged_and_the_result_keeps_it(run, operator, layout):
    x = noise((4, 5, 6, 7), "float32")
    np.save("x.npy", x)
    run(operator, f"x.npy --layout {layout} -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ps.max_pool(x, (2, 3), layout=layout))


def test_a_tensor_can_be_written_as_a_picture(run):
    x = noise((1, 3, 8, 9))
    np.save("x.npy", x)
    run("torch.max_pool2d(2)", "x.npy -o y.png")
    wanted = ps.max_pool(x, 2)[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(np.asarray(Image.open("y.png")), wanted)


def test_pooling_and_unpooling_an_image(run):
    x = noise((8, 10, 3))
    Image.fromarray(x).save("x.png")
    run("torch.max_pool2d(2)", "x.png -o y.png --indices i.npy")
    run("torch.max_unpool2d(2)", "y.png i.npy -o z.png")
    pooled = ps.max_pool(x, 2, layout="HWC", return_indices=True)
    wanted = ps.max_unpool(*pooled, (8, 10), layout="HWC")
    np.testing.assert_array_equal(np.asarray(Image.open("z.png")), wanted)


def test_inputs_that_are_attributes_and_windows_that_are_drawn(run):
    np.save("y.npy", np.float32([[[[7]]]]))
    np.save("i.npy", np.int64([[[[3]]]]))
    np.save("shape.npy", np.int64([1, 1, 2, 2]))
    run("onnx.MaxUnpool(kernel_shape=[2, 2])", "y.npy i.npy shape.npy -o z.npy")
    assert np.load("z.npy").ravel().tolist() == [0, 0, 0, 7]
    Image.new("RGB", (9, 9), (1, 2, 3)).save("x.png")
    run("torch.fractional_max_pool2d(2, output_size=[4, 5])", "x.png -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.tile([1, 2, 3], (4, 5, 1)))


def test_quantisation(run):
    np.save("x.npy", np.int8([10, 20, 30, 50]))
    run("avg_pool(2)", "x.npy -o y.npy --input-quant 0.5,-4 --output-quant 0.25,1")
    assert np.load("y.npy").tolist() == [39, 89]


def test_an_empty_batch_and_an_output_that_replaces_its_input(run):
    np.save("x.npy", np.zeros((0, 3, 4, 4), np.float32))
    run("max_pool(2)", "x.npy -o x.npy")
    assert np.load("x.npy").shape == (0, 3, 2, 2)


def test_a_result_without_cells(run):
    np.save("x.npy", noise((1, 8, 8, 3)))
    run("tensorflow.max_pool(9, 1, 'VALID')", "x.npy -o y.npy")
    assert np.load("y.npy").shape == (1, 0, 0, 3)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture
def files(run):
    np.save("x.npy", noise((1, 2, 8, 8), "float32"))
    np.save("cube.npy", noise((4, 4, 4)))
    np.save("complex.npy", np.zeros((4, 4), complex))
    np.save("objects.npy", np.array([Trap()]), allow_pickle=True)
    np.savez("many.npz", x=np.zeros(3))
    Image.fromarray(noise((8, 8, 3))).save("x.png")
    whole = Path("x.npy").read_bytes()
    for name, data in {
        "pickle.npy": pickle.dumps(Trap()),
        "pickle.pkl": pickle.dumps(Trap()),
        "short.npy": whole[:-1],
        "header.npy": whole[:40],
        "garbled.npy": whole.replace(b"}", b"("),
        "negative.npy": whole.replace(b"(1, 2", b"(-1,2"),
        "empty.npy": b"",
        "y.npy": b"an earlier result",
    }.items():
        Path(name).write_bytes(data)
    Path("folder.npy").mkdir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy -o y.npy", "missing.npy: no such file"),
        ("short.npy -o y.npy", "truncated, with 511 of 512 bytes"),
        ("header.npy -o y.npy", "header is truncated"),
        ("garbled.npy -o y.npy", "header is truncated or damaged"),
        ("negative.npy -o y.npy", "must be at least 0"),
        ("empty.npy -o y.npy", "not a .npy file"),
        ("pickle.npy -o y.npy", "pickle"),
        ("pickle.pkl -o y.npy", "not a .npy file"),
        ("objects.npy -o y.npy", "pickled Python objects"),
        ("many.npz -o y.npy", "not a .npy file"),
        ("folder.npy -o y.npy", "not a Zarr store"),
        ("complex.npy -o y.npy", "complex128 is not supported"),
        ("cube.npy -o y.npy", "name the file's axes with --layout"),
        ("cube.npy -o y.npy --layout HW", "names 2 axes"),
        ("cube.npy -o y.npy --layout UVW", "layout='UVW'"),
        ("x.png -o y.npy --layout CHW", "this image's layout is HWC"),
        ("x.npy x.npy -o y.npy", "takes 1 input"),
        ("x.npy -o y.txt", "must end in one of .npy"),
        ("x.npy -o nowhere/y.npy", "does not exist"),
        ("x.npy -o folder.npy", "not a plain file"),
        ("x.npy -o y.npy --indices nowhere/i.npy", "does not exist"),
        ("x.npy -o y.npy --indices ./y.npy", "same file"),
        ("x.npy -o y.zarr --indices y.zarr/i.npy", "neither may lie inside the other"),
        ("x.png -o y.png --indices i.png", "the result is int64"),
        ("x.npy -o y.npy --input-quant 0.5", "8- or 16-bit"),
        ("x.npy -o y.npy --chunks 4", "for a .zarr output"),
        ("x.npy -o y.zarr --chunks four", "--chunks 'four'"),
        ("x.npy -o y.zarr --chunks 4,4", "--chunks=(4, 4)"),
        ("x.npy -o y.zarr --chunks 1000", "would take 4,000,000,000,000 bytes"),
        ("x.npy -o y.zarr --zarr-format 1", "must be 2 or 3"),
    ],
)
def test_bad_files_and_options_get_one_line_and_change_nothing(run, files, arguments, message):
    assert message in run.refused("max_pool(2)", arguments)


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("max_pool(9)", "x.png", "kernel=9 does not fit an axis of 8"),
        ("torch.max_pool2d(9)", "x.png", "an axis of 8"),
        ("max_pool(2, layout='HW')", "x.png", "does not match the image"),
        ("max_pool(2, layout='HWC')", "cube.npy --layout DHW", "contradicts"),
        ("torch.max_pool1d(2)", "x.png", "rank"),
        ("torch.max_pool3d(2)", "x.png", "max_pool3d"),
        ("avg_pool(2)", "x.npy --indices i.npy", "only a max pool has indices"),
        ("max_pool(2, return_indices=True)", "x.npy", "--indices"),
        ("max_unpool(8)", "x.npy", "takes 2 input"),
        ("max_pool(0)", "x.npy", "kernel=0"),
    ],
)
def test_operators_that_do_not_suit_the_files(run, files, operator, arguments, message):
    assert message in run.refused(operator, f"{arguments} -o y.npy")


def test_without_the_dask_extra_images_work_and_zarr_names_it(run):
    Image.fromarray(noise((8, 8))).save("x.tif", compression="tiff_lzw")
    script = (
        "import sys; sys.modules.update(dask=None, zarr=None);"
        "import poolsmith.files.run.job as job;"
        "job.STREAMING_BYTES = 0; from poolsmith.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "run", "max_pool(2)", "x.tif", "-o"]
    assert subprocess.run([*command, "y.npy"], capture_output=True).returncode == 0
    refused = subprocess.run([*command, "y.zarr"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "'dask' extra" in refused.stderr
