"""`poolsmith compile` for GPUs, and `poolsmith bench --device cuda`."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import poolsmith as ps
from poolsmith.bench import cuda as cuda_bench
from poolsmith.bench.layers import Layer
from poolsmith.cli.main import main
from tests.kernels.gpu.conftest import HAS_DRIVER
from tests.kernels.gpu.support import placed, run_ptx

NVIDIA, AMD = ("--triple", "nvptx64-nvidia-cuda"), ("--triple", "amdgcn-amd-amdhsa")
LINE = "MIOpenDriver poolfp16 -n 2 -c 3 -H 9 -W 12 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -m max"
PRINT_GEOMETRY = r"""
#include <stdio.h>
#include "pool.h"
int main(void) {
    printf("%d %d %d\n", POOL_ARGUMENTS, POOL_BLOCK_THREADS, POOL_SCRATCH_BYTES);
    for (int i = 0; i < POOL_KERNELS; i++)
        printf("%s %u\n", POOL_KERNEL_NAMES[i], POOL_GRID_BLOCKS[i]);
}
"""


def command(*args):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, args)))
    return stop.value.code


def launched(folder, inputs, like):
    """The outputs of the PTX in a folder, launched as a C program reads its header."""
    build = ["cc", "-Wall", "-Werror", "-I.", "-xc", "-", "-o", "geometry"]
    subprocess.run(build, input=PRINT_GEOMETRY, text=True, cwd=folder, check=True)
    first, *rest = map(str.split, subprocess.getoutput(str(folder / "geometry")).splitlines())
    arguments, threads, scratch = map(int, first)
    assert (arguments, threads) == (len(inputs) + len(like) + 1, 128)
    out, launches = [placed(np.ones_like(y)) for y in like], [(name, int(n)) for name, n in rest]
    run_ptx((folder / "pool.ptx").read_text(), launches, list(map(placed, inputs)), out, scratch)
    return out


def test_a_driver_line_with_its_mask_and_its_gradient(tmp_path):
    op = ps.parse("miopen.Pooling('max', [3, 3], [1, 1], [2, 2])")
    x = np.random.default_rng(0).integers(-9, 9, (2, 3, 9, 12)).astype(np.float16)
    y, mask = op.reference(x, return_indices=True)
    for flags, inputs, wanted in [
        (["--indices"], [x], [y, mask]),
        (["--indices", "--backward"], [x, y, mask], [op.backward(y, x)]),
        (["--backward"], [x, y], [op.backward(y, x)]),
    ]:
        assert command("compile", LINE, *flags, *NVIDIA, "--cpu", "sm_90", "-o", tmp_path) == 0
        for got, want in zip(launched(tmp_path, inputs, wanted), wanted, strict=True):
            np.testing.assert_array_equal(got, want)
    assert ".target sm_90" in (tmp_path / "pool.ptx").read_text()


def test_an_unpooling_drops_bad_indices(tmp_path):
    assert command("compile", "max_unpool(5)", "--shape", 4, *NVIDIA, "-o", tmp_path) == 0
    values, indices = np.float32([1, 2, 3, 4]), np.array([2, 5, 2, -1])
    assert launched(tmp_path, [values, indices], [np.float32([0] * 5)])[0].tolist() == [
        0,
        0,
        3,
        0,
        0,
    ]


def test_an_amd_object(tmp_path, capsys):
    assert command("compile", LINE, *AMD, "--name", "k", "-o", tmp_path, "--emit", "asm") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["k.h", "k.o", "k.s"]
    assert (tmp_path / "k.o").read_bytes().startswith(b"\x7fELF")
    assert "gfx942" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["max_pool(2)", *NVIDIA, "--cpu", "H100"], "'H100': name its architecture, one of sm_"),
        (["max_pool(2)", *AMD, "--cpu", "native"], "unknown amdgcn-amd-amdhsa GPU 'native'"),
        (["max_pool(2)", "--triple", "nvptx64"], "valid: nvptx64-nvidia-cuda"),
        (["max_pool(2)", *NVIDIA, "--name", "a-b"], "C identifier"),
        (["max_pool(2)", *NVIDIA, "--name", "_"], "PTX reserves"),
        (["max_pool(2)", *NVIDIA, "--name", "function_name"], "PTX reserves"),
        (["max_pool(2)", *NVIDIA, "--name", "A7"], "PTX reserves"),
        (["max_pool(2)", *NVIDIA, "--shape", "0,1,4,4"], "at least one cell"),
        (["max_pool(2)", *NVIDIA, "--shape", "999999,999999,99,99"], "too many for one launch"),
        (["max_pool(2)", *AMD, "--shape", "9999,9999,99,99"], "one launch on AMD"),
        (["max_pool(2)", *NVIDIA, "--backward", "--dtype", "int8"], "has no gradient"),
        (["max_pool(2)", "--backward"], "not indices, masks, unpooling or gradients"),
        (["avg_pool(2)", *NVIDIA, "--indices"], "indices"),
        (["max_unpool(8)", *NVIDIA, "--backward"], "--backward"),
        (["mode_pool(2)", *NVIDIA, "--dtype", "int8"], "mode reduction is not offered"),
    ],
)
def test_refusals(args, message, tmp_path, capsys):
    shape = [] if "--shape" in args else ["--shape", "1,1,4,4"]
    assert command("compile", *args, *shape, "-o", tmp_path) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(HAS_DRIVER, reason="there is a GPU")
def test_the_benchmark_needs_a_gpu(capsys):
    assert command("bench", "--device", "cuda") == 2
    assert "finds no GPU" in capsys.readouterr().err
    assert (
        command("bench", "--device", "gpu") == command("bench", "--device=cuda", "--suite=x") == 2
    )


@pytest.fixture
def small_benchmark(cuda, nothing_prepared, monkeypatch):
    """Two tiny layers. With the stand-in, the events have no clock and the times mean nothing."""
    layers = [
        Layer("stem", "max", "last", "float32", 1, 4, (8, 8), 3, 2, 1),
        Layer("back", "avg_backward", "first", "float32", 1, 2, (7, 7), 3, 1, 1),
    ]
    monkeypatch.setattr(cuda_bench, "read_layers", lambda _: {one.name: one for one in layers})
    monkeypatch.setattr(cuda_bench, "BATCH", 4)
    if HAS_DRIVER:
        return
    cuda(torch.zeros(1))
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda stop: 2.0)
    for name, stand_in in {
        "is_available": lambda: True,
        "Event": lambda enable_timing: event,
        "synchronize": lambda: None,
        "get_device_name": lambda: "Stand-in",
        "get_device_properties": lambda: SimpleNamespace(L2_cache_size=64),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)


def test_the_benchmark_times_every_contestant(small_benchmark, launches, tmp_path):
    saved = tmp_path / "b.json"
    assert command("bench", "--device", "cuda", "--rounds", 1, "--json", saved) == 0
    table = json.loads(saved.read_text())["tables"]["cuda-layers"]
    assert [row["name"] for row in table["rows"]] == ["stem", "back"]
    for row in table["rows"]:
        assert all(row[key] > 0 for key in ("poolsmith", "eager", "compiled", "copy", "host"))
        assert row["over_eager"] == row["eager"] / row["poolsmith"]
    assert len(launches) == 2 * 11


def test_the_benchmark_checks_values_first(small_benchmark, monkeypatch, capsys):
    monkeypatch.setattr(ps, "max_pool", ps.min_pool)
    assert command("bench", "stem", "--device", "cuda") == 1
    assert "poolsmith gives wrong values" in capsys.readouterr().err
