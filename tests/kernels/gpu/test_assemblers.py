"""The vendors' own tools take what is emitted."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.bench.layers import read_layers
from poolsmith.core.operations import Gradient, Unpool
from poolsmith.core.pool import Numbering
from poolsmith.kernels.gpu import machines
from poolsmith.kernels.gpu.ahead import GpuKernels
from tests.kernels.gpu.model import LAYERS, Built, assemble, find_ptxas

needs_ptxas = pytest.mark.skipif(not find_ptxas(), reason="nvidia-cuda-nvcc is not installed")
needs_lld = pytest.mark.skipif(not shutil.which("ld.lld"), reason="ld.lld is not installed")

# What the benchmark's layers leave out: other types, long loops, pieces, masks and powers.
OTHERS = [
    ("global_max_pool()", (1, 2, 300, 301), "float64", {"return_indices": True}),
    ("lp_pool(2.5, 3, 2, layout='NHWC')", (2, 9, 9, 3), "bfloat16", {}),
    ("miopen.Pooling('max', [3, 3], [1, 1], [2, 2])", (2, 3, 8, 8), "float16", {}),
    (
        "avg_pool(3)",
        (1, 2, 9, 9),
        "uint8",
        {"input_quant": ps.Quant(2), "output_quant": ps.Quant(3)},
    ),
]


def others(machine):
    for text, shape, dtype, options in OTHERS:
        pool = describe(ps.parse(text), shape, dtype, **options)
        for operation in [pool] if pool.dtype.kind == "u" else [pool, Gradient(pool)]:
            arrays = "abcd"[: len(operation.inputs) + len(operation.outputs)]
            yield GpuKernels(operation, machine, "pool", arrays)


def link(code, folder):
    """Refuses any call of a library. The notes of a kernel are MessagePack."""
    assert code[8] == 2  # ELF's ABI version for code objects of version 4, which old linkers know
    (folder / "pool.o").write_bytes(code)
    command = ["ld.lld", "-shared", "--no-undefined", "pool.o", "-o", "pool.hsaco"]
    subprocess.run(command, cwd=folder, check=True)
    linked = (folder / "pool.hsaco").read_bytes()
    assert set(re.findall(rb"\.private_segment_fixed_size(.)", linked, re.DOTALL)) == {b"\0"}


@needs_ptxas
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_no_spills_and_fewer_instructions_than_memory_takes(name):
    built = Built(LAYERS[name])
    on_a100, on_h100 = assemble(built.ptx, "sm_80"), assemble(built.ptx, "sm_90")
    assert on_a100.spilt_bytes == on_h100.spilt_bytes == 0
    assert built.instruction_seconds(on_h100) < built.memory_seconds


@needs_lld
@pytest.mark.parametrize("name", read_layers("layers.csv"))
def test_a_layer_links_for_amd(name, tmp_path):
    machine = machines.gpu_machine(machines.AMD, "gfx942")
    link(
        machines.object_code(machine, Built(LAYERS[name]).program.module(machine, "pool")), tmp_path
    )


@needs_ptxas
def test_other_operations_assemble():
    for kernels in others(machines.gpu_machine(machines.NVIDIA, "sm_75")):
        assert assemble(kernels.assembly(), "sm_75").spilt_bytes == 0


@needs_lld
def test_other_operations_link(tmp_path):
    for kernels in others(machines.gpu_machine(machines.AMD, "gfx1100")):
        link(kernels.object_code(), tmp_path)


@needs_ptxas
@needs_lld
@pytest.mark.parametrize("triple", machines.GPUS)
def test_every_named_gpu_can_be_built_for(triple, tmp_path):
    pool = describe(ps.parse("global_max_pool()"), (2, 1, 3, 3), "float16")
    for gpu in machines.GPUS[triple]:
        kernels = GpuKernels(pool, machines.gpu_machine(triple, gpu), "pool", "xy")
        if triple == machines.AMD:
            link(kernels.object_code(), tmp_path)
        else:  # ptxas 13 takes the PTX of sm_70, but only for a later card
            assemble(kernels.assembly(), gpu.replace("sm_70", "sm_75"))


@pytest.mark.parametrize("gpu", machines.GPUS[machines.AMD])
def test_amds_atomic_maximum_is_one_instruction(gpu):
    unpool = Unpool((4,), np.dtype("float32"), (0,), (9,), Numbering())
    kernels = GpuKernels(unpool, machines.gpu_machine(machines.AMD, gpu), "pool", "xiy")
    assert re.search("atomic_(umax|max_u)", text := kernels.assembly())
    assert "cmpswap" not in text
