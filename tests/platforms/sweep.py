"""A seeded sweep of the installed package, on whatever platform runs it.

`python tests/platforms/sweep.py` needs only poolsmith with its `dask` extra: no pytest, no make.
"""

import hashlib
import io
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

import poolsmith as ps
from poolsmith.core.dtypes import element_type, is_float
from poolsmith.kernels import store, threading_as
from poolsmith.kernels.cpu.runtime import launch, loader
from poolsmith.kernels.cpu.runtime.background import background
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.objects import undefined_symbols

ROOT = Path(__file__).resolve().parents[2]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class Case(NamedTuple):
    """A float input holds NaN and infinities, once it has been pooled without them."""

    text: str
    dtype: str = "float32"
    shape: tuple[int, ...] = (2, 3, 18, 42)
    indices: bool = False
    gradient: bool = False
    inverse: str = ""
    """An operator that takes this one's values and indices."""


# A new reduction, or a new kind of kernel, adds a line.
CASES = [
    Case("max_pool(3, 2, 1)", gradient=True),
    Case("max_pool(2)", indices=True, inverse="max_unpool([18, 42])"),
    Case("max_pool(3, 1, 1, layout='NHWC')", "float16"),
    Case("min_pool(3, 2, 1, ceil_mode=True)", "float16"),
    Case("max_pool(3, 2)", "bfloat16"),
    Case("min_pool(13, 1, 6)", "uint8"),
    Case("max_pool(3, 2, dilation=2, skipna=True)", "float64"),
    Case("max_pool(301, 1, axis=1)", "int16", (2, 900)),
    Case("avg_pool(3, 1, 'same')", gradient=True),
    Case("avg_pool(2, layout='NHWC')", "int8"),
    Case("avg_pool(3, 2, nodata=7)", "uint16"),
    Case("avg_pool(2, skipna=True, layout='CDHW')", "float16"),
    Case("avg_pool(2)", "int64"),
    Case("sum_pool(25, 1, axis=0)", "float64", (70, 20)),
    Case("mode_pool(2)", "uint32"),
    Case("avg_pool(5, 1, 'same', pad_mode='reflect')", gradient=True),
    Case("median_pool(3, 1, 1, pad_mode='edge')"),
    Case("median_pool(13, 1, 'same')", "uint8"),
    Case("median_pool([17, 19], 1, 'same', pad_mode='wrap')", "int8"),
    Case("avg_pool(9, 1, 'same', pad_mode='edge')", "uint16"),
    Case("quantile_pool(0.8, 150, 1, axis=1, skipna=True)", "float64", (2, 900)),
    Case("std_pool(5, 1, 'causal')"),
    Case("max_pool([[False, True], [True, True]], 1)", "uint16"),
    Case("weighted_pool([0.25, 0.5, 0.25], 2, 1)", gradient=True),
    Case("area_pool([7, 11])", gradient=True),
    Case("lp_pool(2.5, 3, 2)", gradient=True),
    Case("adaptive_max_pool([5, 9])", indices=True),
    Case("adaptive_avg_pool([7, 4])", gradient=True),
    Case("global_avg_pool()", ">f4"),
    Case("global_avg_pool()", gradient=True),
    Case("global_max_pool()", "bool"),
    Case("cvitek.PoolMask(2)", "int8"),
    Case(f"torch.fractional_max_pool2d(2, 5, _random_samples={[[[0.3, 0.6]] * 3] * 2})"),
]


def sample(case, rng, special):
    dtype = np.dtype(case.dtype) if case.dtype != "bfloat16" else element_type(case.dtype)
    if not is_float(dtype):
        return rng.integers(0 if dtype.kind in "ub" else -9, 10, case.shape).astype(dtype)
    x = rng.uniform(-1, 1, case.shape).astype(dtype)
    if special:
        x.flat[rng.choice(x.size, 6, replace=False)] = [np.nan, -np.nan, np.inf] * 2
    return x


def assert_close(found, wanted, context):
    assert (found.shape, found.dtype.name) == (wanted.shape, wanted.dtype.name), context
    if tolerance := TOLERANCES.get(wanted.dtype.name):
        found, wanted = found.astype(float), wanted.astype(float)
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(context))
    else:
        np.testing.assert_array_equal(found, wanted, err_msg=str(context))


def results_of(case, x, plainly=False):
    """Every array that a case asks for, from the kernels or from the NumPy reference."""

    def call(text, *inputs, **options):
        op = ps.parse(text)
        results = (op.reference if plainly else op)(*inputs, **options)
        return list(results) if isinstance(results, tuple) else [results]

    results = call(case.text, x, return_indices=case.indices)
    return results + (call(case.inverse, *results) if case.inverse else [])


def checked_gradient(case, x, rng):
    """Held to the slope of the reference along a random direction."""
    op, wide, step = ps.parse(case.text), x.astype(float), 1e-9 * rng.normal(size=x.shape)
    grad = rng.uniform(-1, 1, op.output_shape(x.shape)).astype(x.dtype)
    found = op.backward(grad, x)
    change = ((op.reference(wide + step) - op.reference(wide - step)) * grad).sum() / 2
    np.testing.assert_allclose((found * step).sum(), change, 1e-3, 1e-11, err_msg=str(case))
    return found


def run_case(case, seed):
    """The bytes of its results, which are right, and the same on one thread and on two."""
    rng, arrays = np.random.default_rng(seed), []
    for special in (False, True):
        x = sample(case, rng, special)
        with np.errstate(all="ignore"):
            wanted = results_of(case, x, plainly=True)
        with threading_as(1):
            alone = results_of(case, x)
        for found, first, right in zip(results_of(case, x), alone, wanted, strict=True):
            assert_close(found, right, case)
            assert found.tobytes() == first.tobytes(), case
        arrays += alone
        if case.gradient and not special:
            arrays.append(checked_gradient(case, x, rng))
    return b"".join(array.tobytes() for array in arrays)


def run_cases():
    """A digest of all the results. Kernels are generic and specialised by turns."""
    usual, digest = (launch.SPECIALISE, launch.BYTES_PER_THREAD), hashlib.sha256()
    launch.BYTES_PER_THREAD = 64  # so that small arrays are shared out too
    for seed, case in enumerate(CASES):
        launch.SPECIALISE = ("never", "always")[seed % 2]
        with threading_as(2):
            digest.update(run_case(case, seed))
    launch.SPECIALISE, launch.BYTES_PER_THREAD = usual
    return digest.hexdigest()


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, timeout=600)
    assert not done.returncode, (arguments, done.stderr.decode(errors="replace")[-2000:])
    return done.stdout.decode(errors="replace").strip()


def command(line):
    return python("-m", "poolsmith", *shlex.split(line))


def check_cases_and_their_cache():
    digest = run_cases()
    assert python(__file__, "--from-the-cache") == digest


def check_the_default_cache():
    """It is the user's own. On Linux the ordinary tests hold it to that."""
    if sys.platform != "linux":
        chosen = os.environ.pop("POOLSMITH_CACHE_DIR")
        code = os.urandom(64)
        assert store.compiled(code, lambda: code) == store.compiled(code, bytes) == code
        assert store.folder().is_relative_to(Path.home())
        os.environ["POOLSMITH_CACHE_DIR"] = chosen


def check_a_hot_size():
    """It moves to a kernel of its own, compiled meanwhile, while two Python threads call it."""
    op, rng = ps.parse("avg_pool(3, 2, 1)"), np.random.default_rng(0)
    op(np.ones((1, 2, 40, 70), "float32"))  # a first call's size would be specialised at once
    inputs = rng.random((2, 1, 24, 80, 140), "float32")
    cold = [op(x).copy() for x in inputs]
    assert_close(cold[0], op.reference(inputs[0]), op)
    stored, deadline = len(list(store.folder().iterdir())), time.monotonic() + 300

    def repeat(x, wanted):
        while len(list(store.folder().iterdir())) == stored or background.busy:
            assert time.monotonic() < deadline, "no kernel was specialised"
            assert all(np.array_equal(op(x), wanted) for _ in range(10))
            time.sleep(0.002)
        assert np.array_equal(op(x), wanted)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(repeat, inputs, cold))


def check_the_readme():
    shutil.copytree(ROOT / "examples", "examples", copy_function=shutil.copyfile)
    text = (ROOT / "README.md").read_text("utf-8")
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in blocks} == {"python", "sh"}
    python("-c", "\n".join(code for kind, code in blocks if kind == "python"))
    for code in (code for kind, code in blocks if kind == "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            assert line.startswith("poolsmith "), line
            command(line.removeprefix("poolsmith "))
    assert Path("small.png").stat().st_size


def require_closed(path):
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    held += [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    assert os.path.realpath(path) not in held, f"{path} is replaced while it is open"


def check_files_replaced_in_place():
    """Windows replaces no file that is still open or mapped."""
    from poolsmith.cli.main import main

    def run(text, source, output):
        try:
            with redirect_stdout(io.StringIO()):
                main(["run", text, source, "-o", output])
        except SystemExit as ending:
            assert ending.code == 0, ending.code

    if sys.platform == "linux":  # Wine allows some of this, so ask Linux what is held too
        sys.addaudithook(lambda event, paths: event == "os.rename" and require_closed(paths[1]))
    x = np.random.default_rng(0).integers(0, 256, (64, 96), "uint8")
    np.save("x.npy", x)
    for name in ("größe.npy", "y.png", "y.tif", "y.zarr"):
        for source in ("x.npy", "x.npy", name):
            run("max_pool(2)", source, name)
        run("max_pool(1)", name, "found.npy")
        assert_close(np.load("found.npy"), ps.parse("max_pool(4)").reference(x), name)
    assert not list(Path().glob(".*")), "an unfinished output was left"


def check_regions():
    x = np.random.default_rng(0).standard_normal((2, 9, 6, 11), np.float32)
    boxes = np.array([[0, 1.5, 0.5, 9, 4], [1, -3, 2, 20, 5.5]], np.float32)
    for op in map(ps.parse, ("torchvision.roi_align(3)", "torchvision.roi_pool(3)")):
        assert_close(y := op(x, boxes), op.reference(x, boxes), op)
        assert_close((op.backward(y, x, boxes) * x).sum(), (y * y).sum(), op)


def check_compile_and_bench():
    command("compile max_pool(3,2) --shape 1,2,9,40 --cpu native -o built")
    assert set(undefined_symbols(Path("built/pool.o").read_bytes())) <= {"_fltused"}
    assert "poolsmith" in command("bench resnet-stem --rounds 1 --json bench.json")


CHECKS = [
    check_the_readme,
    check_cases_and_their_cache,
    check_the_default_cache,
    check_a_hot_size,
    check_regions,
    check_files_replaced_in_place,
    check_compile_and_bench,
]


def main():
    ps.set_num_threads(2)
    machine, has_gil = host(), getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {platform.python_version()}{'' if has_gil else ' without the GIL'}", end=" on ")
    print(machine.triple, machine.cpu + " with float16" * machine.has_half_maximum, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        os.environ["POOLSMITH_CACHE_DIR"] = str(Path(folder, "kernels"))
        for check in CHECKS:
            started = time.monotonic()
            check()
            print(f"{check.__name__}: passed in {time.monotonic() - started:.0f} s", flush=True)
    print("All passed.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--from-the-cache"]:
        del loader.Emission.run  # so that any compile fails
        print(run_cases())
    else:
        main()
