"""TIFFs as tifffile and Pillow write them, and as those read the results."""

import itertools
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import poolsmith as ps
from poolsmith.core.boxes import subscript
from poolsmith.files import blocks
from poolsmith.files.formats.sources import open_source
from poolsmith.files.formats.tiff import writing as tiff_writing
from poolsmith.files.run import job
from tests.files.support import noise

COPY = "max_pool(1)"
GREY = {"photometric": "minisblack"}
TYPES = [f"{kind}{size}" for kind in "uif" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)]
CODECS = ["zlib", "lzw", "packbits", "zstd", "lzma", "png", "jpeg", "jpeg2000", "jpegxl", "lerc"]
PALETTE = noise((3, 256), "uint16")


def axes(letters, **options):
    return {"metadata": {"axes": letters}, **options}


FORMS = [
    *(((20, 30), dtype, {"byteorder": order}) for dtype in TYPES for order in "<>"),
    *(((2, 20, 30), "u1", {"compression": codec}) for codec in CODECS),
    *(((20, 30, 3), "u1", {"compression": codec}) for codec in ("jpeg", "webp")),
    *(((20, 30), "u1" if n < 8 else "u2", {"bitspersample": n}) for n in (2, 4, 12)),
    *(((20, 30), dtype, {"compression": "zlib", "predictor": True}) for dtype in ("i2", "f4")),
    *(((20, 30), dtype, {"photometric": "miniswhite"}) for dtype in ("u1", "u2", "f4")),
    *(
        (shape, "u2", {"planarconfig": planes, **colour, **storage})
        for colour, n in [
            (GREY, 2),
            (GREY, 11),
            ({"photometric": "rgb"}, 3),
            ({"photometric": "rgb", "extrasamples": ["assocalpha"]}, 4),
            ({"photometric": "rgb", "extrasamples": ["unspecified"] * 2}, 5),
            ({"photometric": "separated"}, 4),
            ({"photometric": "cielab"}, 3),
            ({"photometric": "ycbcr"}, 3),
        ]
        for planes, shape in [("contig", (2, 20, 35, n)), ("separate", (2, n, 20, 35))]
        for storage in [{"metadata": None}, {"tile": (16, 16), "compression": "zlib"}]
    ),
    ((20, 30), "?", {}),
    ((2, 20, 30), "?", {"compression": "zlib", **GREY}),
    ((20, 30), "u1", {"colormap": PALETTE}),
    ((20, 30), "u1", {"photometric": "cfa"}),
    ((20, 1), "u1", {}),
    ((5, 20, 1), "u1", axes("ZYX")),
    ((20, 30, 1), "u1", {}),
    ((1, 20, 30), "u1", {}),
    ((2, 5, 20, 30), "u1", {}),
    ((6, 20, 30), "u2", {"truncate": True}),
    ((6, 20, 30), "u2", {"truncate": True, "imagej": True}),
    ((6, 20, 30), "u2", {"bigtiff": True, "rowsperstrip": 7, "compression": "zlib"}),
    ((6, 20, 30), "u2", {"volumetric": True}),
    ((20, 20, 30), "u2", {"tile": (16, 16, 16)}),
    ((3, 6, 20, 30), "u2", {"volumetric": True, "photometric": "rgb", "planarconfig": "separate"}),
    ((3, 20, 30), "u2", axes("ZYX", photometric="rgb", planarconfig="separate")),
    ((3, 20, 30), "u2", axes("CYX", photometric="rgb", planarconfig="separate")),
    ((20, 30, 5), "u2", axes("YXC")),
    ((20, 30, 5), "u2", axes("XYZ")),
    ((2, 5, 6, 20, 30), "f4", axes("TZCYX", imagej=True)),
    ((2, 20, 30, 3), "u1", axes("ZYXS", imagej=True)),
    ((2, 5, 6, 20, 30), "i4", axes("CTZYX", ome=True, compression="zlib")),
    ((2, 2, 3, 20, 30), "u1", axes("TCSYX", ome=True, photometric="rgb")),
    ((2, 5, 20, 30), "u1", axes("ZHYX", ome=True)),
]


def described(name):
    with tifffile.TiffFile(name) as tiff:
        (series,) = tiff.series
        return series.asarray(), series.axes, series.kind, series.keyframe


@pytest.mark.parametrize(("shape", "dtype", "options"), FORMS, ids=range(len(FORMS)))
def test_every_form_is_copied_unchanged(run, shape, dtype, options):
    x = noise(shape) > 127 if dtype == "?" else noise(shape, dtype)
    x = x % 2 ** options["bitspersample"] if "bitspersample" in options else x
    tifffile.imwrite("x.tif", x, **options)
    run(COPY, "x.tif -o y.tif")
    (x, letters, kind, page), (y, new_letters, new_kind, new_page) = map(
        described, ("x.tif", "y.tif")
    )
    np.testing.assert_array_equal(y, x, strict=True)
    if kind in ("imagej", "ome") or "axes" in (options.get("metadata") or ()):
        assert (new_letters, new_kind) == (letters, kind)
    if "extrasamples" in options:
        assert new_page.extrasamples == page.extrasamples
    if options.get("photometric") not in (None, "cfa") and letters != "ZYX":
        assert new_page.photometric == page.photometric
    np.testing.assert_array_equal(new_page.colormap, page.colormap)
    if (codec := options.get("compression")) in CODECS[:5]:
        assert (new_page.compression, new_page.predictor) == (page.compression, page.predictor)
    elif codec:
        assert new_page.compression == tifffile.COMPRESSION.ADOBE_DEFLATE
    if len(options.get("tile", ())) == 2:
        assert new_page.tile == page.tile
    # Any box of it reads alike, with the bands last.
    stored, rng = open_source(Path("x.tif")), np.random.default_rng(0)
    x = np.moveaxis(x, letters.index("S"), -1) if "S" in letters else x
    for _ in range(5):
        box = tuple(range(*sorted(rng.choice(n + 1, 2, replace=False))) for n in x.shape)
        np.testing.assert_array_equal(stored.read(box), x[subscript(box)])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((4, 4), "complex64"), "complex64 is not supported"),
        (np.zeros((0, 4), "uint8"), "it has no cells"),
        (np.zeros(9, "uint8"), "not an image"),
    ],
)
def test_other_forms_are_refused_with_the_cause(run, x, message):
    with warnings.catch_warnings(action="ignore"):
        tifffile.imwrite("x.tif", x)
    assert message in run.refused(COPY, "x.tif -o y.tif")


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *itertools.product(["1"], ["group3", "group4", "tiff_ccitt", "raw"]),
        *itertools.product(["L", "RGB", "P", "PA", "RGBA", "YCbCr"], ["tiff_lzw", "packbits"]),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
    ],
)
def test_a_png_shows_what_pillow_shows_of_its_own_tiffs(run, mode, compression):
    Image.fromarray(noise((20, 30, 3))).convert(mode).save("x.tif", compression=compression)
    run(COPY, "x.tif -o y.png")
    result = Image.open("y.png")
    np.testing.assert_array_equal(result, Image.open("x.tif").convert(result.mode))


def test_subsampled_colour_is_read_as_rgb(run):
    strip = zlib.compress(noise(4 * 4 * 6).tobytes())  # four of luma, then blue and red
    options = {"photometric": "ycbcr", "compression": "zlib", "shape": (8, 8, 3), "dtype": "u1"}
    tifffile.imwrite("x.tif", iter([strip]), **options)
    with tifffile.TiffFile("x.tif", mode="r+") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    run(COPY, "x.tif -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), Image.open("x.tif").convert("RGB"))


@pytest.mark.parametrize("flavour", [{"imagej": True}, {"ome": True}])
def test_a_result_past_the_limit_of_classic_tiff(run, monkeypatch, flavour):
    monkeypatch.setattr(tiff_writing, "_MOST_CLASSIC_BYTES", 100)
    tifffile.imwrite("x.tif", noise((6, 8, 8)), **axes("ZYX", **flavour))
    run(COPY, "x.tif -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        assert (tiff.is_bigtiff, len(tiff.pages)) == ((True, 6) if "ome" in flavour else (False, 1))
        np.testing.assert_array_equal(tiff.asarray(), noise((6, 8, 8)))


def test_labels_and_bits_are_kept_unless_they_are_averaged(run):
    x = noise((8, 8))
    tifffile.imwrite("labels.tif", x, colormap=PALETTE)
    assert "does not keep the input's palette" in run("mode_pool(2)", "labels.tif -o y.npy").err
    np.testing.assert_array_equal(np.load("y.npy"), ps.mode_pool(x, 2))
    run("avg_pool(2)", "labels.tif -o y.tif")
    colours = np.asarray(Image.open("labels.tif").convert("RGB"))
    np.testing.assert_array_equal(tifffile.imread("y.tif"), ps.avg_pool(colours, 2, layout="HWC"))
    run("avg_pool(2)", "labels.tif -o y.npy --raw")
    np.testing.assert_array_equal(np.load("y.npy"), ps.avg_pool(x, 2))
    tifffile.imwrite("mask.tif", np.array([[1, 0], [0, 0]], bool), **GREY)
    for operator, wanted in [("avg_pool(2)", 64), ("avg_pool(2, dtype='float32')", 0.25)]:
        run(operator, "mask.tif -o y.tif")
        assert tifffile.imread("y.tif").item() == wanted
    tifffile.imwrite("negative.tif", x, photometric="miniswhite")
    run(COPY, "negative.tif -o y.png")
    np.testing.assert_array_equal(Image.open("y.png"), 255 - x)


@pytest.mark.parametrize("flavour", [{"imagej": True}, {"ome": True}, {}])
def test_channels_and_times_stay_apart_through_two_runs(run, flavour):
    x = noise((2, 4, 2, 16, 16), "uint16")
    tifffile.imwrite("0.tif", x, **axes("TZCYX", **flavour))
    run("avg_pool(2)", "0.tif -o 1.tif")
    run("torch.max_pool3d(2)", "1.tif -o 2.tif")
    wanted = ps.max_pool(ps.avg_pool(x, 2, layout="TZCYX"), 2, layout="TZCYX")
    np.testing.assert_array_equal(tifffile.imread("2.tif").squeeze(), wanted.squeeze())
    run("max_pool([2, 4], axis=['t', 'z'])", "0.tif -o 3.tif")
    np.testing.assert_array_equal(tifffile.imread("3.tif").squeeze(), x.max((0, 1)))


def test_axes_without_names_need_a_layout_and_then_keep_it(run):
    x = noise((2, 6, 8, 10))
    tifffile.imwrite("x.tif", x)
    assert "name them with --layout" in run.refused("max_pool(2)", "x.tif -o y.tif")
    for operator, layout in [("max_pool(2)", "--layout CZYX"), ("max_pool(2, layout='CZYX')", "")]:
        run(operator, f"x.tif -o y.tif {layout}")
        y, letters, *_ = described("y.tif")
        assert (y.shape, letters) == ((2, 3, 4, 5), "CZYX")
    run("max_pool([2, 2])", "x.tif -o y.tif")
    assert run("max_pool(2)", "y.tif -o z.tif").out == "z.tif: 2x6x2x2 uint8 (NCHW)\n"


def test_a_files_axes_are_decided_once(run):
    x = noise((4, 8, 10))
    with tifffile.TiffWriter("x.ome.tif") as file:
        for page in x:
            file.write(page)
    assert "--series" in run.refused("max_pool(2)", "x.ome.tif -o y.npy --layout DHW")
    tifffile.imwrite("x.tif", x.reshape(2, 2, 8, 10), **axes("ZCYX", imagej=True))
    assert "layout is DCHW" in run.refused("max_pool(2)", "x.tif -o y.npy --layout NHW")
    run("max_pool([2, 2])", "x.tif -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ps.max_pool(x.reshape(2, 2, 8, 10), 2))


@pytest.mark.parametrize("unit", ["°C", "m\x1b"])
def test_any_unit_is_written_as_valid_text(run, unit):
    tifffile.imwrite("x.tif", noise((2, 8, 8)), imagej=True, metadata={"vunit": "QQ"})
    tifffile.tiffcomment("x.tif", tifffile.tiffcomment("x.tif").replace("QQ", unit).encode())
    run("avg_pool(2)", "x.tif -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        assert tiff.imagej_metadata["vunit"].encode().decode("unicode_escape") == unit


def test_a_layout_takes_planes_of_samples_where_they_are(run):
    x = noise((4, 8, 10))
    tifffile.imwrite("x.tif", x, photometric="rgb", planarconfig="separate")
    assert "would mix the channels" in run.refused("max_pool([2, 2, 2])", "x.tif -o y.tif")
    run("max_pool(2, layout='CYX')", "x.tif -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ps.max_pool(x, 2, layout="CYX"))
    run("max_pool(2)", "x.tif -o y.tif --layout ZYX")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), ps.max_pool(x, 2, layout="DHW"))


def test_separate_images_need_a_choice_and_reduced_copies_do_not(run):
    x = noise((3, 8, 10))
    for name, options, parts in [
        ("thumbnail", {}, [(x[0], {}), (x[1, :2, :2], {"subfiletype": 1})]),
        ("levels.ome", {}, [(x[0], {"subifds": 1}), (x[1, :4, :5], {"subfiletype": 1})]),
        ("by_page", {}, [(page, {}) for page in x]),
        ("codecs", {"shaped": False}, [(p, {"compression": i % 2 * 8}) for i, p in enumerate(x)]),
        ("half", {"shaped": False}, [(x[0], {}), (x[1, :4, :5], {})]),
        ("wells.ome", {}, [(page, {}) for page in x]),
    ]:
        with tifffile.TiffWriter(f"{name}.tif", **options) as file:
            for part, more in parts:
                file.write(part, **more)
    for arguments, wanted in [
        ("thumbnail.tif", x[0]),
        ("levels.ome.tif", x[0]),
        ("by_page.tif", x),
        ("codecs.tif", x),
        ("half.tif --series 1", x[1, :4, :5]),
        ("wells.ome.tif --series 2", x[2]),
    ]:
        run(COPY, f"{arguments} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), wanted)
    for arguments in ("half.tif", "wells.ome.tif", "wells.ome.tif --series 3"):
        assert "--series: 0 is 8x10 uint8, 1 is" in run.refused(COPY, f"{arguments} -o y.npy")


@pytest.mark.parametrize("flavour", [{"imagej": True}, {"truncate": True}, {"ome": True}])
def test_a_stack_that_is_cut_short_is_refused(run, flavour):
    tifffile.imwrite("x.tif", noise((6, 40, 40)), **flavour)
    Path("x.tif").write_bytes(Path("x.tif").read_bytes()[:5000])
    assert "truncated" in run.refused(COPY, "x.tif -o y.npy")


def test_planes_that_the_description_promises_are_never_zeros(run):
    tifffile.imwrite("x.tif", noise((2, 8, 8)), **axes("ZYX", ome=True))
    tifffile.tiffcomment("x.tif", tifffile.tiffcomment("x.tif").replace('SizeZ="2"', 'SizeZ="3"'))
    assert "describes 3 pages, and 2 can be found" in run.refused(COPY, "x.tif -o y.npy")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_ome_tiff_in_several_files(run, compression):
    x = noise((2, 8, 8))
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.tif">id{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'DimensionOrder="XYZCT" SizeX="8" SizeY="8" SizeZ="2" SizeC="1" SizeT="1"'
    for z, plane in enumerate(x):
        xml = f'<OME UUID="id{z}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(f"{z}.tif", plane, description=xml, metadata=None, compression=compression)
    run(COPY, "1.tif -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), x)
    Path("0.tif").unlink()
    assert "describes 2 pages, and 1 can be found" in run.refused(COPY, "1.tif -o y.npy")


def test_imagejs_calibration_is_scaled(run):
    notes = {"axes": "TZYX", "spacing": 3.0, "unit": "um", "finterval": 7.0, "xorigin": 8.0}
    tifffile.imwrite("x.tif", noise((2, 4, 8, 12)), imagej=True, resolution=(4, 2), metadata=notes)
    for operator, kind in [("avg_pool([2, 4, 2])", "imagej"), ("sum_pool([2, 4, 2])", "shaped")]:
        run(operator, "x.tif -o y.tif")
        with tifffile.TiffFile("y.tif") as tiff:
            found = tiff.imagej_metadata if kind == "imagej" else tiff.shaped_metadata[0]
            assert tiff.pages[0].resolution == (2, 0.5)
        assert [found[key] for key in ("spacing", "unit", "finterval", "xorigin")] == [
            6,
            "um",
            7,
            4,
        ]
    assert "does not keep the input's cell sizes" in run(COPY, "x.tif -o y.npy").err


def test_omes_sizes_positions_and_channels_are_carried(run):
    notes = {
        "axes": "CZYX",
        **{"PhysicalSizeX": 0.5, "PhysicalSizeZ": 300, "PhysicalSizeZUnit": "nm"},
        "Channel": {"Name": ["DAPI", "<λ & β>"]},
        "Plane": {"PositionX": [2] * 8, "PositionXUnit": ["mm"] * 8},
    }
    tifffile.imwrite("x.ome.tif", noise((2, 4, 8, 8)), metadata=notes)
    run("avg_pool(2)", "x.ome.tif -o y.tif")
    pixels = tifffile.xml2dict(tifffile.tiffcomment("y.tif"))["OME"]["Image"]["Pixels"]
    sizes = [pixels.get(f"PhysicalSize{key}") for key in ("X", "XUnit", "Y", "Z", "ZUnit")]
    assert sizes == [1, "µm", None, 600, "nm"]
    assert [channel["Name"] for channel in pixels["Channel"]] == notes["Channel"]["Name"]
    assert pixels["Plane"][3]["PositionX"] == pytest.approx(2000.25)


def test_a_scans_resolution_is_scaled(run):
    Image.new("L", (8, 8)).save("x.tif", dpi=(300, 600))
    run("max_pool(2)", "x.tif -o y.tif")
    assert Image.open("y.tif").info["dpi"] == (150, 300)


@pytest.mark.parametrize("storage", [{}, {"tile": (16, 16), "compression": "zlib"}])
def test_a_large_tiff_is_read_and_written_in_blocks(run, monkeypatch, storage):
    monkeypatch.setattr(job, "STREAMING_BYTES", 100)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    x = noise((9, 3, 40, 50), "uint16")
    tifffile.imwrite("x.tif", x, photometric="rgb", planarconfig="separate", **storage)
    assert "100%" in run("avg_pool(3, 2)", "x.tif -o x.tif").err
    np.testing.assert_array_equal(tifffile.imread("x.tif"), ps.avg_pool(x, 3, 2, layout="ZCYX"))
