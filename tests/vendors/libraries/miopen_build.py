"""Builds MIOpen's driver beside Debian's unpacked packages, with stubs for the GPU's libraries."""

import re
import subprocess
import sys
from pathlib import Path

STUBS = {"hip": "libamdhip64.so.6", "rocblas": "librocblas.so.4", "roctx": "libroctx64.so.4"}
MODES = {"max": 1, "average": 0, "average_inclusive": 3}
AS_C = """
typedef unsigned uint;
typedef unsigned long size_t;
typedef _Bool bool;
extern uint global_id[3];
enum { false, true };
#define BFLOAT16_DEVICE_HPP
#define __kernel
#define __global
#define get_global_id(axis) global_id[axis]
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define MIOPEN_USE_FP32 1
#define MLO_POOLING_IS2D_KERNEL 0
#define MLO_POOLING_INDEX_TYPE unsigned long
"""

folder = Path(sys.argv[1])
library = folder / "root/usr/lib/x86_64-linux-gnu/libMIOpen.so.1"


def gcc(source, *arguments):
    subprocess.run(["gcc", "-w", "-xc", "-", *map(str, arguments)], input=source, check=True)


wanted = subprocess.check_output(["nm", "-Du", library], text=True)
for prefix, name in STUBS.items():
    symbols = re.findall(rf" ({prefix}\w+)(?:@(\S+))?", wanted)
    versions = {version: [s for s, v in symbols if v == version] for _, version in symbols}
    script = folder / "versions"
    script.write_text("".join(f"{v} {{ {'; '.join(s)}; }};" for v, s in versions.items()))
    source = "".join(f"int {symbol}() {{ return 1; }}" for symbol, _ in symbols).encode()
    gcc(source, "-shared", "-o", folder / name, f"-Wl,--version-script={script}")

# The library carries its kernels as text.
(kernel,) = (
    text for text in library.read_bytes().split(b"\0") if b"void mloPoolingForwardNaive(" in text
)
for mode, number in MODES.items():
    names = f"-DMLO_POOLING_OP_ID={number}", f"-DmloPoolingForwardNaive=naive_{mode}"
    gcc(AS_C.encode() + kernel, *names, "-c", "-o", folder / f"{mode}.o")

parts = Path(__file__).with_name("miopen.cpp"), *folder.glob("*.o"), library
subprocess.run(
    ["g++", "-std=c++17", "-w", *parts, "-o", folder / "driver", "-Wl,--allow-shlib-undefined"],
    check=True,
)
