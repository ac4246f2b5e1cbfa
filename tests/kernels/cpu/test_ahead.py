"""Objects built ahead of time link with no library and give the reference's results."""

import platform
import shutil
import subprocess

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import reference
from poolsmith.api.operator import describe
from poolsmith.cli.main import main
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine
from poolsmith.kernels.cpu.runtime import host, loader
from poolsmith.kernels.cpu.runtime.native import native
from tests.kernels.cases import SUPPORTED, assert_same, is_exact, random_pool, random_values

FAMILIES = ["x86_64", "aarch64", "riscv64"]
CASES = [
    ("max_pool(3, 2, 1)", (1, 3, 21, 70)),
    ("avg_pool(3, 1, 1, count_include_pad=False, layout='NHWC')", (1, 9, 11, 19)),
    ("avg_pool(13, 1, 6)", (1, 2, 30, 41)),
    ("adaptive_avg_pool([5, 23])", (1, 2, 17, 40)),
    ("global_max_pool()", (2, 3, 13, 13)),
    ("lp_pool(2.5, 2, layout='HWC')", (10, 44, 3)),
]
DRIVER = """
    {{
        static _Alignas(64) char x[sizeof(TYPE) * {upper}_INPUT_ELEMENTS];
        static _Alignas(64) char y[sizeof(RESULT) * {upper}_OUTPUT_ELEMENTS];
        static _Alignas(64) char scratch[{upper}_SCRATCH_BYTES];
        if (fread(x, sizeof x, 1, stdin) != 1) return 1;
        {name}((const TYPE *)x, (RESULT *)y, scratch);
        fwrite(y, sizeof y, 1, stdout);
    }}
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def command_line(*args):
    with pytest.raises(SystemExit) as stop:
        main(["compile", *map(str, args)])
    return stop.value.code


def run_in_c(family, folder, names, c_type, inputs, result_type=None):
    native = family == platform.machine()
    compiler = tool("gcc" if native else f"{family}-linux-gnu-gcc")
    runner = [] if native else [tool(f"qemu-{family}")]
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    calls = "".join(DRIVER.format(name=name, upper=name.upper()) for name in names)
    (folder / "main.c").write_text(f"#include <stdio.h>\n{includes}int main(void) {{{calls}}}\n")
    types = [f"-DTYPE={c_type}", f"-DRESULT={result_type or c_type}"]
    flags = ["-static", "-Wall", "-Werror", *types, "-o", "main"]
    subprocess.run([compiler, *flags, "main.c", *(f"{n}.o" for n in names)], cwd=folder, check=True)
    data = b"".join(x.tobytes() for x in inputs)
    return subprocess.run([*runner, folder / "main"], input=data, capture_output=True, check=True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "c_type"), [("float32", "float"), ("float16", "uint16_t"), ("int8", "int8_t")]
)
def test_objects_run(family, dtype, c_type, tmp_path):
    rng, names = np.random.default_rng(1), [f"pool{n}" for n in range(len(CASES))]
    inputs = [random_values(rng, shape, np.dtype(dtype), False) for _, shape in CASES]
    for x in inputs if dtype != "int8" else ():
        x.flat[[3, 200]] = np.nan, -np.inf
    for name, (text, shape) in zip(names, CASES, strict=True):
        where = ["--triple", f"{family}-linux-gnu", "--name", name, "-o", tmp_path]
        assert (
            command_line(text, "--shape", ",".join(map(str, shape)), "--dtype", dtype, *where) == 0
        )
    results = np.frombuffer(run_in_c(family, tmp_path, names, c_type, inputs).stdout, dtype)
    for (text, shape), x in zip(CASES, inputs, strict=True):
        want = ps.parse(text).reference(x)
        got, results = results[: want.size].reshape(want.shape), results[want.size :]
        assert_same(got, want, is_exact(describe(ps.parse(text), shape, dtype)), text)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("text", "dtype", "c_types"),
    [
        ("min_pool(3, 2, 1)", "float32", ("float", "float")),
        ("min_pool(2, skipna=True, nodata=1)", "float16", ("uint16_t", "uint16_t")),
        ("max_pool(2, nodata=1)", "uint8", ("uint8_t", "uint8_t")),
        ("sum_pool(3, 1, 1)", "int8", ("int8_t", "int64_t")),
        ("sum_pool(2, nodata=1, dtype='int16')", "int64", ("int64_t", "int16_t")),
        ("avg_pool(3, 2, 1, nodata=1)", "uint64", ("uint64_t", "uint64_t")),
        ("avg_pool(2, skipna=True, dtype='float64')", "float32", ("float", "double")),
    ],
)
def test_minima_sums_and_missing_cells_run(family, text, dtype, c_types, tmp_path):
    rng, op = np.random.default_rng(2), ps.parse(text)
    x = random_values(rng, (9, 70), np.dtype(dtype), False)
    x[rng.random(x.shape) < 0.6] = 1
    if x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.2] = np.nan
    where = ["--triple", f"{family}-linux-gnu", "-o", tmp_path]
    assert command_line(text, "--shape", "9,70", "--dtype", dtype, *where) == 0
    want = op.reference(x)
    data = run_in_c(family, tmp_path, ["pool"], c_types[0], [x], c_types[1]).stdout
    got = np.frombuffer(data, want.dtype).reshape(want.shape)
    assert_same(got, want, is_exact(describe(op, x.shape, dtype)), text)


def test_windows_without_cells_are_filled(tmp_path):
    op = ps.operator("miopen", "Pooling", "average", [2, 2], [3, 3], [2, 2])
    x = np.arange(60, dtype="float32").reshape(1, 2, 5, 6)
    assert command_line(op, "--shape", "1,2,5,6", "-o", tmp_path) == 0
    got = run_in_c(platform.machine(), tmp_path, ["pool"], "float", [x]).stdout
    assert got == reference.run(describe(op, x.shape), x)[0].tobytes()


def undefined_symbols(code, tmp_path):
    (tmp_path / "kernel.o").write_bytes(code)
    listing = subprocess.check_output([tool("readelf"), "-sW", tmp_path / "kernel.o"], text=True)
    rows = [line.split() for line in listing.splitlines()]
    return [row[-1] for row in rows if "UND" in row[:-1]]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_no_object_needs_a_library(family, dtype, tmp_path):
    for text in ("max_pool(2)", "avg_pool(3, 1, 1, count_include_pad=False)", "lp_pool(2.5, 2)"):
        if dtype.kind != "b" or text.startswith("max"):
            pool = describe(ps.parse(text), (40,), dtype)
            function = CFunction(pool, cross_machine(f"{family}-linux-gnu", None), "pool")
            assert undefined_symbols(function.object_code(), tmp_path) == [], text


def test_nor_does_any_kernel_for_this_machine(monkeypatch, tmp_path):
    found = []

    def check(code, _):
        found.append(undefined_symbols(code, tmp_path))

    native()  # the one piece of code that calls Python and the C library
    monkeypatch.setattr(loader, "require_resolved", check)
    for seed in range(9000, 9030):
        rng = np.random.default_rng(seed)
        pool = random_pool(rng)
        ps.kernels.run(pool, random_values(rng, *pool.inputs[0]))
    assert len(found) > 20
    assert not any(found)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--triple", "aarch64-linux-gnu", "--emit", "asm"], ".4s"),
        (["--triple", "x86_64-linux-gnu", "--cpu", "x86-64-v3", "--emit", "asm"], "ymm"),
        (["--triple", "x86_64-linux-gnu", "--cpu", "x86-64-v4", "--emit", "asm"], "zmm"),
        (["--triple", "riscv64-none-elf", "--emit", "llvm"], "define void @pool"),
    ],
)
def test_emit_shows_the_code(options, expected, capsys):
    assert command_line("max_pool(2)", "--shape", "64,64", *options) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("max_pool(2)", ["--triple", "mips-linux-gnu"], "unknown triple"),
        (
            "max_pool(2)",
            ["--triple", "x86_64-linux-gnu", "--cpu", "haswel"],
            "did you mean haswell",
        ),
        ("max_pool(2)", ["--name", "2fast"], "C identifier"),
        ("max_pool(2)", ["--name", "../pool"], "C identifier"),
        ("max_pool(2)", ["--name", "int"], "C identifier"),
        ("max_pool(2)", ["--emit", "c"], "unknown --emit"),
        ("max_pool(2, return_indices=True)", [], "one output"),
    ],
)
def test_refusals(text, options, message, tmp_path, capsys):
    assert command_line(text, "--shape", "8,8", "-o", tmp_path / "out", *options) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("triple", "start"),
    [
        ("x86_64-pc-windows-msvc", b"\x64\x86"),
        ("x86_64-w64-mingw32", b"\x64\x86"),
        ("aarch64-windows", b"\x64\xaa"),
        ("arm64-apple-darwin24.0.0", b"\xcf\xfa\xed\xfe\x0c"),
        ("x86_64-apple-macos", b"\xcf\xfa\xed\xfe\x07"),
        ("x86_64-conda-linux-gnu", b"\x7fELF"),
    ],
)
def test_each_host_builds_for_itself_by_default(triple, start, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "DETECTED", host.DETECTED._replace(triple=triple))
    assert not command_line("avg_pool(3, 2)", "--shape", "1,2,9,40", "-o", tmp_path)
    assert (tmp_path / "pool.o").read_bytes().startswith(start)
