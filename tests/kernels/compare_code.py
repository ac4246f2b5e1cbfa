"""Compare the code that two commits generate: python tests/kernels/compare_code.py OLD [NEW].

Without NEW, the working tree is the second. Each side makes the same seeded calls through the
public functions, and stops each once its IR is built. The status is 1 if any differs.
"""

import argparse
import difflib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DTYPES = ("float32", "float32", "float32", "float64", "float16", "uint8", "int8", "int32", "int64")


def seeded_call(seed):
    """An operator's text, and the shape and dtype of its input."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    rank = pick(1, 2, 2, 2, 3)
    kernel = pick(*{1: (3, 9, 20, 40, 300), 2: (2, 3, 3, 5, 7, 13, 41), 3: (2, 3, 7)}[rank])
    dilation, longest = pick(1, 1, 1, 1, 2, 9), {1: 50_000, 2: pick(30, 300, 6000), 3: 40}[rank]
    sizes = [kernel * dilation + int(rng.integers(min(longest, 200))) for _ in range(rank - 1)]
    sizes.append(kernel * dilation + int(rng.integers(longest)))
    channels, last = pick(1, 3, 8, 40), pick(False, True)
    shape = (1, *sizes, channels) if last else (1, channels, *sizes)
    axis = f"axis={[n + 2 - last for n in range(rank)]}"
    windows = f"{kernel}, {pick(1, 1, 2, 3, 6, kernel)}, {pick(0, kernel // 2)}, {dilation=}"
    text = pick(
        *[f"max_pool({windows}, {axis})", f"avg_pool({windows}, {axis})"] * 3,
        f"max_pool({windows}, return_indices=True, {axis})",
        f"avg_pool({windows}, count_include_pad=False, {axis})",
        f"{pick('min', 'avg', 'sum')}_pool({windows}, nodata=7, {axis})",
        f"lp_pool({pick(2, 2.5)}, {windows}, {axis})",
        f"adaptive_{pick('max', 'avg')}_pool({pick(3, 7, 20)}, {axis})",
        f"global_{pick('max', 'avg')}_pool({axis})",
    )
    return text, shape, pick(*DTYPES)


class BuiltError(Exception):
    """Ends a call once its IR exists, since compiling it would take several times as long."""


def write_code(folder, count):
    """This runs against either commit, so it finds its two hooks by name."""
    import poolsmith as ps

    def stop(machine, module):
        raise BuiltError(str(module))

    def holder(name):
        ours = [module for key, module in sys.modules.items() if key.startswith("poolsmith.")]
        return next(module for module in ours if name in vars(module))

    ps.max_pool(np.zeros(4), 2)  # builds the code that all kernels share
    holder("Machine").Machine.parse = stop
    for seed in range(count):
        text, shape, dtype = seeded_call(seed)
        holder("SPECIALISE").SPECIALISE = "always" if seed % 2 else "never"
        os.environ["POOLSMITH_VECTOR_BITS"] = ("128", "256", "512")[seed % 3]
        op, x = ps.parse(text), np.zeros(shape, dtype)
        try:
            if seed % 7 == 0 and x.dtype.kind == "f" and "indices" not in text:
                op.backward(np.zeros(op.output_shape(shape), dtype), x)
            op(x)
            code = "no kernel"
        except (BuiltError, ps.PoolingError) as ended:
            code = str(ended)
        (folder / f"{seed:04}.ll").write_text(f"; {text} on {dtype}{list(shape)}\n{code}")


def generated(commit, folder, count):
    folder.mkdir(parents=True)
    root = folder / "tree" if commit else ROOT
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tree:
            tree.extractall(root, filter="data")
    settings = {"PYTHONPATH": str(root / "src"), "POOLSMITH_CACHE_DIR": ""}
    command = [sys.executable, __file__, "--write", str(folder), "--count", str(count)]
    subprocess.run(command, env=os.environ | settings, check=True)
    return [path.read_text().splitlines() for path in sorted(folder.glob("*.ll"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--count", type=int, default=300, help="how many calls")
    parser.add_argument("--diff", action="store_true", help="print the first difference")
    parser.add_argument("--write", type=Path, help="only write this tree's IR into a folder")
    options = parser.parse_args()
    if options.write:
        options.write.mkdir(exist_ok=True)
        return write_code(options.write, options.count)
    with tempfile.TemporaryDirectory() as folder:
        sides = (("old", options.old), ("new", options.new))
        codes = [generated(commit, Path(folder, side), options.count) for side, commit in sides]
    changed = [(old, new) for old, new in zip(*codes, strict=True) if old != new]
    for old, new in changed:
        print(f"{old[0][2:]}: {len(old)} -> {len(new)} lines")
    if changed and options.diff:
        print(*difflib.unified_diff(*changed[0], lineterm=""), sep="\n")
    print(f"{len(changed)} of {options.count} kernels differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
