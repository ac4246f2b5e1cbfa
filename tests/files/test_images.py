"""Images in and out. tifffile and a PNG writer of the test's own stand in for other programs."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image, ImageCms, ImageOps

import poolsmith as ps
from poolsmith.files import blocks
from poolsmith.files.run import job
from tests.files.support import noise

COPY = "max_pool(1)"


def read(run, name):
    run(COPY, f"{name} -o read.npy")
    return np.load("read.npy")


def save_deep_png(name, pixels, extra=()):
    height, width, channels = np.atleast_3d(pixels).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    save_png(name, header, rows, extra)


def save_png(name, header, rows, extra):
    data = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, *extra, b"IDAT" + zlib.compress(rows), b"IEND"):
        data += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path(name).write_bytes(data)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_each_channel_is_pooled_on_its_own(run, suffix, channels):
    x = noise((9, 13, *channels))
    Image.fromarray(x).save(f"in.{suffix}")
    run("avg_pool(3, stride=2)", f"in.{suffix} -o out.{suffix}")
    wanted = ps.avg_pool(x, 3, 2, layout="HWC"[: x.ndim])
    np.testing.assert_array_equal(np.asarray(Image.open(f"out.{suffix}")), wanted, strict=True)


def weighed(x):
    """The mean of each 2x2 block, with colours weighed by the last channel."""
    blocks = x.reshape(len(x) // 2, 2, -1, 2, x.shape[-1]).astype(float)
    alpha = blocks[..., -1:].sum((1, 3))
    colours = (blocks[..., :-1] * blocks[..., -1:]).sum((1, 3)) / np.maximum(alpha, 1)
    return np.concatenate([colours, alpha / 4], -1).round().astype(x.dtype)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [2, 4])
def test_an_average_weighs_colour_by_alpha(run, monkeypatch, suffix, channels):
    x = noise((8, 12, channels))
    x[:3, :5, -1] = 0
    Image.fromarray(x).save(f"in.{suffix}")
    for large in (job.STREAMING_BYTES, 0):
        monkeypatch.setattr(job, "STREAMING_BYTES", large)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
        run("avg_pool(2)", f"in.{suffix} -o out.{suffix}")
        np.testing.assert_array_equal(Image.open(f"out.{suffix}"), weighed(x), strict=True)
    for operator, option in [("avg_pool(2", "--raw"), ("max_pool(2", "")]:
        run(f"{operator})", f"in.{suffix} -o out.npy {option}")
        np.testing.assert_array_equal(np.load("out.npy"), ps.parse(f"{operator}, layout='HWC')")(x))
    run(None, f"in.{suffix} -o p.zarr")
    np.testing.assert_array_equal(zarr.open("p.zarr/1"), np.moveaxis(weighed(x), 2, 0))


def test_an_alpha_that_is_already_applied_is_not_applied_twice(run):
    x = noise((4, 4, 4))
    tifffile.imwrite("in.tif", x, photometric="rgb", extrasamples=["assocalpha"])
    run("avg_pool(2)", "in.tif -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), ps.avg_pool(x, 2, layout="HWC"))


@pytest.mark.parametrize("options", [{}, {"transparency": 2}, {"transparency": b"\xff\x80\0"}])
def test_a_mode_of_a_palette_elects_one_of_its_entries(run, options):
    entries = noise((8, 8)) % 4
    picture = Image.frombytes("P", (8, 8), entries.tobytes())
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128])
    picture.save("in.png", **options)
    run("mode_pool(2)", "in.png -o out.png")
    wanted = ps.mode_pool(entries, 2)
    np.testing.assert_array_equal(Image.open("out.png"), wanted)
    colours = np.asarray(Image.open("in.png").convert("RGBA"))
    table = {entry: colours[entries == entry][0] for entry in range(4)}
    shown = np.asarray(Image.open("out.png").convert("RGBA"))
    np.testing.assert_array_equal(shown, [[table[entry] for entry in row] for row in wanted])
    assert "by mode" in run(None, "in.png -o p.zarr").out


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
def test_a_16_bit_png_keeps_every_bit(run, channels):
    x = noise((5, 7, *channels), "uint16")
    save_deep_png("in.png", x)
    np.testing.assert_array_equal(read(run, "in.png"), x, strict=True)
    run(COPY, "in.png -o out.png")
    np.testing.assert_array_equal(read(run, "out.png"), x, strict=True)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        *((dtype, ()) for dtype in ("uint16", "int8", "int16", "int32", "float32")),
        ("uint16", (3,)),
        ("uint16", (4,)),
    ],
)
def test_a_tiff_stack_keeps_its_type_and_values(run, dtype, channels, order, compression):
    x = noise((2, 5, 7, *channels), dtype)
    colour = "rgb" if channels else "minisblack"
    tifffile.imwrite("in.tif", x, byteorder=order, compression=compression, photometric=colour)
    run(COPY, "in.tif -o out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), x, strict=True)


@pytest.mark.parametrize(("options", "mode"), [({}, "RGB"), ({"transparency": 2}, "RGBA")])
def test_a_palette_is_pooled_as_its_colours(run, options, mode):
    Image.fromarray(noise((8, 8, 3))).quantize(5).save("in.png", **options)
    run("avg_pool(2)", "in.png -o out.png")
    colours = np.asarray(Image.open("in.png").convert(mode))
    wanted = weighed(colours) if options else ps.avg_pool(colours, 2, layout="HWC")
    np.testing.assert_array_equal(np.asarray(Image.open("out.png")), wanted)


def test_a_transparent_colour_becomes_alpha(run):
    Image.fromarray(np.uint8([[[1, 2, 3], [1, 2, 4]]])).save("rgb.png", transparency=(1, 2, 3))
    assert read(run, "rgb.png").tolist() == [[[1, 2, 3, 0], [1, 2, 4, 255]]]
    save_deep_png("deep.png", np.uint16([[300, 301]]), [b"tRNS" + struct.pack(">H", 300)])
    assert read(run, "deep.png").tolist() == [[[300, 0], [301, 65535]]]


def test_a_transparent_grey_of_four_bits(run):
    header = struct.pack(">IIBBBBB", 4, 1, 4, 0, 0, 0, 0)
    save_png("in.png", header, b"\0\xff\x10", [b"tRNS\0\x0f"])
    assert read(run, "in.png").tolist() == [[[255, 0], [255, 0], [17, 255], [0, 255]]]


def test_black_and_white_is_grey(run):
    Image.fromarray(np.eye(2, dtype=bool)).save("in.png")
    run("avg_pool(2)", "in.png -o out.npy")
    assert np.load("out.npy").tolist() == [[128]]
    np.save("mask.npy", np.eye(2, dtype=bool))
    run(COPY, "mask.npy -o mask.png")
    assert np.asarray(Image.open("mask.png")).tolist() == [[255, 0], [0, 255]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_honoured(run, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("in.jpg", "in.png"):
        Image.fromarray(noise((6, 10, 3))).save(name, exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(name)))
        np.testing.assert_array_equal(read(run, name), upright)
    deep = np.stack([noise((6, 10, 3))] * 2).astype("uint16") * 257
    tifffile.imwrite("in.tif", deep, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(read(run, "in.tif"), [upright.astype("uint16") * 257] * 2)
    run(COPY, "in.jpg -o out.jpg")
    assert Image.open("out.jpg").size == upright.shape[1::-1]
    assert 274 not in Image.open("out.jpg").getexif()


def test_the_colour_profile_is_kept(run):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(noise((8, 8, 3))).save("in.jpg", icc_profile=profile)
    tifffile.imwrite("deep.tif", noise((8, 8, 3), "uint16"), iccprofile=profile)
    for files in ("in.jpg -o a.png", "in.jpg -o a.jpg", "in.jpg -o a.tif", "deep.tif -o b.png"):
        run("max_pool(2)", files)
        assert Image.open(files.split()[-1]).info["icc_profile"] == profile


def test_a_flawed_colour_profile_gets_no_warning(run):
    Image.new("L", (4, 4)).save("in.png", icc_profile=b"flawed")
    command = [sys.executable, "-m", "poolsmith", "run", COPY, "in.png", "-o", "out.npy"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_cmyk_stays_cmyk(run):
    Image.new("CMYK", (8, 8), (10, 200, 90, 40)).save("in.jpg", quality=100)
    for name in ("out.jpg", "out.tif"):
        run("avg_pool(2)", f"in.jpg -o {name}")
        assert Image.open(name).mode == "CMYK"
        np.testing.assert_allclose(Image.open(name).getpixel((1, 1)), (10, 200, 90, 40), atol=1)
    assert "cannot hold CMYK; use .tif" in run.refused(COPY, "in.jpg -o out.png")


@pytest.mark.parametrize(
    ("operator", "options", "layout"),
    [
        ("max_pool(2)", "", "DHW"),
        ("torch.max_pool3d(2)", "", "DHW"),
        ("max_pool(2)", "--layout NHW", "NHW"),
        ("max_pool([2, 2])", "", "NHW"),
        ("torch.max_pool2d(2)", "", "NHW"),
    ],
)
def test_pages_are_a_volume_or_a_batch(run, operator, options, layout):
    x = noise((6, 8, 10), "float32")
    tifffile.imwrite("in.tif", x)
    assert f"({layout})" in run(operator, f"in.tif -o out.tif {options}").out
    np.testing.assert_array_equal(tifffile.imread("out.tif"), ps.max_pool(x, 2, layout=layout))


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
@pytest.mark.parametrize(("axes", "layout"), [("ZYX", "DHW"), ("CYX", "CHW"), ("TYX", "NHW")])
def test_pages_of_channels_or_times_are_not_mixed(run, flavour, axes, layout):
    tifffile.imwrite("in.tif", noise((6, 8, 10)), metadata={"axes": axes}, **{flavour: True})
    assert f"({layout})" in run("max_pool(2)", "in.tif -o out.tif").out


def test_an_animation_is_refused(run):
    Image.new("L", (4, 4)).save("a.png", save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    assert "animation" in run.refused(COPY, "a.png -o out.npy")


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "output", "message"),
    [
        ((4, 4), "float32", "HW", "png", "the result is float32; use .tif or .npy"),
        ((4, 4), "float64", "HW", "png", "the result is float64; use .tif"),
        ((4, 4), "uint16", "HW", "jpg", "the result is uint16; use .png or .tif"),
        ((4, 4, 4), "uint8", "HWC", "jpg", "has 4, one of them alpha; use .png"),
        ((4, 4, 5), "uint8", "HWC", "png", "the result has 5"),
        ((2, 4, 4), "uint8", "DHW", "png", "one picture, and the result has 2; use .tif"),
        ((4,), "uint8", "W", "png", "not an image"),
        ((0, 4, 4), "uint8", "NHW", "tif", "not an image"),
        ((1, 70000), "uint8", "HW", "jpg", "too large for JPEG"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(run, shape, dtype, layout, output, message):
    np.save("in.npy", np.zeros(shape, dtype))
    assert message in run.refused(COPY, f"in.npy --layout {layout} -o out.{output}")


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "raw.tif", "zlib.tif", "lzw.tif"])
def test_a_truncated_image_is_refused_wherever_it_ends(run, name):
    pages = [Image.fromarray(page) for page in noise((3, 40, 40, 3))]
    if name in ("raw.tif", "zlib.tif"):
        tifffile.imwrite(name, np.stack(pages), compression=name == "zlib.tif", photometric="rgb")
    elif name == "lzw.tif":
        pages[0].save(name, save_all=True, append_images=pages[1:], compression="tiff_lzw")
    else:
        pages[0].save(name)
    data = Path(name).read_bytes()
    for length in range(0, len(data) - 60, len(data) // 12):
        Path(name).write_bytes(data[:length])
        assert f"cannot read {name}" in run.refused(COPY, f"{name} -o out.npy")


def test_a_blur_takes_no_colour_from_transparent_pixels(run):
    Image.fromarray(np.uint8([[(255, 0, 0, 200), (0, 0, 255, 0)]] * 2)).save("x.png")
    run("weighted_pool([0.75, 0.25])", "x.png -o y.png")
    assert Image.open("y.png").getpixel((0, 0)) == (255, 0, 0, 150)
