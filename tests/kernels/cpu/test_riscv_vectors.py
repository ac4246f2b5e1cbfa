"""Objects for RISC-V's vector extension, run under qemu."""

import subprocess

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine
from tests.kernels.cases import assert_same, is_exact, random_values
from tests.kernels.cpu.test_ahead import CASES, DRIVER, tool

LONG = [("avg_pool(300, 1, 7)", (900,)), ("max_pool(3, 1, 1)", (9, 37))]


def built(text, shape, dtype, cpu, name="pool"):
    return CFunction(
        describe(ps.parse(text), shape, dtype), cross_machine("riscv64-linux-gnu", cpu), name
    )


def test_only_a_named_cpu_gets_vectors():
    assert "vfadd" in built("avg_pool(2)", (64, 64), "float32", "rv64gcv").assembly()
    assert "vset" not in built("avg_pool(2)", (64, 64), "float32", None).assembly()


@pytest.mark.parametrize(
    ("cpu", "register_bits", "dtype", "c_type"),
    [
        ("rv64gcv", (128, 512), "float32", "float"),
        ("rv64gcv", (128,), "float16", "uint16_t"),
        ("rv64gcv_zvl256b", (256,), "int8", "int8_t"),
    ],
)
def test_objects_run(cpu, register_bits, dtype, c_type, tmp_path):
    compiler, emulator = tool("riscv64-linux-gnu-gcc"), tool("qemu-riscv64")
    rng, cases = np.random.default_rng(1), {f"pool{n}": c for n, c in enumerate(CASES + LONG)}
    inputs = [random_values(rng, shape, np.dtype(dtype), False) for _, shape in cases.values()]
    for x in inputs if dtype != "int8" else ():
        x.flat[[3, 200]] = np.nan, -np.inf
    for name, (text, shape) in cases.items():
        function = built(text, shape, dtype, cpu, name)
        (tmp_path / f"{name}.o").write_bytes(function.object_code())
        (tmp_path / f"{name}.h").write_text(function.header(text))
    includes = "".join(f'#include "{name}.h"\n' for name in cases)
    calls = "".join(DRIVER.format(name=name, upper=name.upper()) for name in cases)
    (tmp_path / "main.c").write_text(f"#include <stdio.h>\n{includes}int main(void) {{{calls}}}\n")
    sources = ["main.c", *(f"{name}.o" for name in cases)]
    types = [f"-DTYPE={c_type}", f"-DRESULT={c_type}"]
    command = [compiler, "-static", *types, "-o", "main", *sources]
    subprocess.run(command, cwd=tmp_path, check=True)
    for bits in register_bits:
        command = [emulator, "-cpu", f"rv64,v=true,vlen={bits}", tmp_path / "main"]
        data = b"".join(x.tobytes() for x in inputs)
        results = np.frombuffer(subprocess.check_output(command, input=data), dtype)
        for (text, shape), x in zip(cases.values(), inputs, strict=True):
            want = ps.parse(text).reference(x)
            got, results = results[: want.size].reshape(want.shape), results[want.size :]
            assert_same(got, want, is_exact(describe(ps.parse(text), shape, dtype)), text)
