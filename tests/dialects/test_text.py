"""Operators as text, MIOpenDriver lines, and refusals."""

import enum
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.cli.options import read_operator


class Mode(enum.StrEnum):
    MAX = "max"


@pytest.mark.parametrize(
    "op",
    [
        ps.operator("array", "lp_pool", 2.5, (3, 1), padding=[(1, 0), 2]),
        ps.operator("torch", "adaptive_max_pool2d_with_indices", [None, np.int64(3)]),
        ps.operator("onnx", "MaxPool", kernel_shape=np.array([3]), auto_pad=b"SAME_UPPER"),
        ps.operator("miopen", "Pooling", Mode.MAX, 3, index_type=np.uint16),
        ps.operator("tensorflow", "max_pool_with_argmax", 2, 2, "SAME", None, np.dtype("int32")),
        ps.operator("timvx", "Pool1d", type="L2", input_size=4),
        ps.operator("torch", "fractional_max_pool2d", 2, 2, float("inf")),
    ],
    ids=str,
)
def test_printing_and_pickling_keep_an_operator(op):
    assert ps.parse(str(op)) == op == pickle.loads(pickle.dumps(op))


@pytest.mark.parametrize(
    ("line", "attributes", "shape", "dtype"),
    [
        (
            "MIOpenDriver poolfp16 -M 0 -n 32 -c 192 -H 27 -W 28 -y 3 -x 2 -p 0 -q 1 -v 2 -u 4 "
            "-m max -F 1 -t 1",
            "'max', [3, 2], [0, 1], [2, 4]",
            (32, 192, 27, 28),
            "float16",
        ),
        (
            "MIOpen(HIP): Command [Pooling_logging_cmd] ./bin/MIOpenDriver pool -M 1 "
            "--input 2x3x4x5,60x1x15x3 -m avg_in -z same -I miopenIndexUint32\r\n",
            "'average_inclusive', [3, 3], [0, 0], [1, 1], 'same', 'uint32', 'image', 'NHWC'",
            (2, 4, 5, 3),
            "float32",
        ),
        (
            "MIOpenDriver pool -d 3 -M 1 -n 1 -c 2 -D 5 -H 6 -W 7 -Z 2 -o 1 -s 2 -m avg",
            "'average', [2, 3, 3], [1, 0, 0], [2, 1, 1]",
            (1, 2, 5, 6, 7),
            "float32",
        ),
        (
            "MIOpenDriver pool -M 0 --input 1x2x8x8x8",
            "'max', [3, 3, 3], [0, 0, 0], [1, 1, 1], index_mode='mask'",
            (1, 2, 8, 8, 8),
            "float32",
        ),
        (
            "poolbfp16 -W 1x2x5x6x7,NDHWC --win_w 1",
            "'max', [3, 3, 1], [0, 0, 0], [1, 1, 1], layout='NDHWC'",
            (1, 5, 6, 7, 2),
            "bfloat16",
        ),
        (
            "MIOpenDriver pool --input 1x1x9x9,81x81x9x1",
            "'max', [3, 3], [0, 0], [1, 1]",
            (1, 1, 9, 9),
            "float32",
        ),
    ],
)
def test_driver_lines(line, attributes, shape, dtype):
    op = ps.parse(f"miopen.Pooling({attributes})")
    assert ps.parse(line) == op
    assert read_operator(line, None, None, "int8") == (op, shape, dtype)
    assert read_operator(line, "1,1,8,8", "int8") == (op, (1, 1, 8, 8), "int8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onx.MaxPool()", "did you mean onnx"),
        ("onnx.Maxpool()", "did you mean MaxPool"),
        ("onnx.MaxPool(kernel_shape=[2], stride=[2])", "did you mean strides"),
        ("onnx.MaxPool()", "needs the attribute kernel_shape"),
        ("onnx.MaxPool(kernel_shape=[2, 2], pads=[1, 1])", "has 2 entries, needs 4"),
        ("onnx.MaxPool(kernel_shape=[2], pads=[1, 1], auto_pad='VALID')", "give only one"),
        ("max_pool(len('ab'))", "not a literal"),
        ("torch.max_pool2d(3, padding=2)", "at most half"),
        ("torch.avg_pool2d(2, divisor_override=0)", "must not be zero"),
        ("torch.lp_pool1d(0, 2)", "must not be zero"),
        ("tensorflow.avg_pool(2, 2, 'same')", "did you mean SAME"),
        ("tosa.MAX_POOL2D(2, 1, [2, 0, 0, 0])", "smaller than the kernel"),
        ("acl.Pooling3dLayer('MAX', 2, padding=2)", "smaller than the kernel"),
        ("paddle.pool2d('max', 2, paddings=[1, 1, 1])", "needs 2 entries, or 4"),
        ("miopen.Pooling('max', [2])", "2-D and 3-D"),
        ("timvx.MaxpoolWithArgmax(ksize=3, stride=2)", r"only \[2, 2\]"),
        ("timvx.Pool2d(type='MAX', ksize=2)", "ksize and stride"),
        ("cvitek.PoolAvg2D(3, 3, padding_t=1, count_include_pad=False)", "one divisor"),
        ("MIOpenDriver conv -n 1", "unknown MIOpenDriver command 'conv'"),
        ("MIOpenDriver pool -y", "-y needs a value"),
        ("MIOpenDriver pool -y three", "'three' is not a whole number"),
        ("MIOpenDriver pool --inptu 1x1x4x4", "did you mean --input"),
        ("MIOpenDriver pool --input 4x4", "4 or 5 lengths"),
        ("MIOpenDriver pool --input 2x3x4x5,1x2x6x24", "--input layout"),
        ("MIOpenDriver pool -y 2\nMIOpenDriver pool -y 3", "several"),
    ],
)
def test_bad_operators(text, message):
    with pytest.raises(ps.PoolingError, match=message):
        ps.parse(text)


CODES, FLOATS = np.zeros((1, 4, 4, 4), np.int8), np.zeros((1, 1, 2, 2), np.float32)
RESCALED = {"input_quant": ps.Quant(1), "output_quant": ps.Quant(2)}
TFLITE = "(filter_height=2, filter_width=2, stride_h=1, stride_w=1)"


@pytest.mark.parametrize(
    ("text", "inputs", "options", "message"),
    [
        ("tflite.AVERAGE_POOL_2D" + TFLITE, [CODES], RESCALED, "does not rescale"),
        ("tflite.L2_POOL_2D" + TFLITE, [CODES], {}, "only floats"),
        ("tflite.MAX_POOL_2D" + TFLITE, [CODES], {"return_indices": True}, "no indices"),
        ("tflite.MAX_POOL_2D" + TFLITE, [CODES[0]], {}, "needs rank 4"),
        ("tosa.AVG_POOL2D(3, 2)", [CODES], {}, "must divide"),
        ("tosa.AVG_POOL2D(2, 2)", [CODES], RESCALED, "does not rescale"),
        ("tensorflow.avg_pool([1, 2, 2, 2], 1, 'SAME')", [CODES], {}, "batch and the channels"),
        ("paddle.pool2d('max', 2)", [CODES], {"input_quant": ps.Quant(1, 3)}, "symmetric"),
        ("acl.PoolingLayer('AVG', 3, padding=1)", [CODES.astype("B")], {}, "counts padding"),
        ("torch.avg_pool2d(2)", [CODES.astype(int)], {}, "truncates"),
        ("cvitek.UnPooling(2, 4, 4)", [FLOATS, FLOATS], {}, "mask has shape"),
        ("cvitek.UnPooling(1, 3, 2)", [FLOATS, FLOATS], {}, "only crop"),
        ("cvitek.UnPooling(1, 4, 4)", [CODES, CODES], RESCALED, "does not rescale"),
        ("timvx.MaxpoolGrad(ksize=2, stride=2)", [FLOATS, FLOATS], {}, "dy has shape"),
        ("timvx.MaxUnpool2d(ksize=2, stride=2)", [CODES, CODES + 4], {}, "out of range"),
        ("torch.max_unpool2d(2)", [CODES, CODES - 1], {}, "out of range"),
        ("torch.max_unpool2d(2)", [FLOATS, FLOATS], {}, "integer type"),
    ],
)
def test_bad_calls(text, inputs, options, message, engine):
    with pytest.raises(ps.PoolingError, match=message):
        engine(ps.parse(text))(*inputs, **options)


LINE = "./bin/MIOpenDriver pool -n 2 -c 4 -H 13 -W 13 -y 3 -x 3 -v 2 -u 2 -m max -F 2 -t 1"


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}  # it's here that MIOpenDriver pool -y 9 fails",
        f"$ {LINE}\n{LINE[6:]}\nGPU Kernel Time: 0.1 ms",
        f"root@gpu:/MIOpen/build# {LINE}\r\n{LINE[6:]} \r\n",
        f"# {LINE}",
        f"# MIOpenDriver pool -y 5\n{LINE}",
        f"Running MIOpenDriver with pooling:\n```\nMIOPEN_LOG_LEVEL=6 {LINE}\n```",
        f"`{LINE}`",
        f"\ufeff{LINE.replace(' -y', chr(160) + '-y')}",
        LINE + " -j 'my input.bin' -k out.bin --dump_root /tmp -V 0",
        LINE + " > log.txt 2>&1",
        LINE + " 2>&1 | tee log",
        LINE + "; echo done",
        LINE.replace(" -y", " \\\n    -y").replace(" -m", " \\\r\n> -m"),
        LINE.replace("max", '"max"'),
        LINE + " -U 1 --mt 0",
        LINE.replace(" -v", " `\n>> -v"),
        LINE.replace(" -v", " ^\r\n -v"),
        LINE + " \\",
        f'docker run rocm bash -c "{LINE}"',
        f"'{LINE}'",
        f'"/opt/my rocm/MIOpenDriver"{LINE[18:]} -j "a b"',
        f"\x1b[32m{LINE} -m max\x1b[0m",
    ],
)
def test_a_driver_line_as_people_paste_it(text):
    assert read_operator(text, None, None) == read_operator(LINE, None, None)


def test_a_logged_line_takes_an_index_type_that_fits():
    line = "MIOpenDriver pool -M 1 --input 1x1x16x16,256x256x16x1 -y 2 -x 2 -v 2 -u 2 -m max -F 1"
    x = np.arange(256, dtype="f").reshape(1, 1, 16, 16)
    indices = ps.parse(line)(x, return_indices=True)[1]
    np.testing.assert_array_equal(indices, x[..., 1::2, 1::2].astype("uint16"), strict=True)
    with pytest.raises(ps.PoolingError, match="too narrow"):
        ps.parse(f"{line} -I miopenIndexUint8")(x, return_indices=True)


ABSURD = [
    "+".join("1" * 900), "-" * 5000 + "1", "0x" + "f" * 5000, "9" * 5000, "[" * 150 + "]" * 150,
    "[" * 5000, "[" + "1," * 60000 + "]", "{1: 0x" + "f" * 5000 + "}", "a" + ".b" * 3000,
    "1" + "0" * 400 + "+1j", "'\\0'", "\0", "2, **{}", "*[2]", "MIOpenDriver pool " * 10**5,
]  # fmt: skip
CAPPED = """
import resource, sys, poolsmith as ps
from tests.dialects.test_text import ABSURD
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for kernel in ABSURD:
    try:
        ps.parse(f"max_pool({kernel})").output_shape((8, 8))
    except ps.PoolingError as refusal:
        print(len(str(refusal)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_absurd_text_gets_a_short_refusal_quickly():
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    lengths = list(map(int, done.stdout.split()))
    assert len(lengths) == len(ABSURD), done.stderr[-500:]
    assert max(lengths) < 400
