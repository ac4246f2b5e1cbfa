"""Other platforms' Pythons on x86-64 Linux, each in a folder of its own.

Each function of `PLATFORMS` sets one up, installs the wheel in it, and returns a script that starts
it. What was fetched is kept, and only the wheel is installed again.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from functools import partial

NEWEST, NEWEST_WITHOUT_GIL = "3.15", "3.14"
WINDOWS_PYTHON = "3.13"
FOR_STORES = ("zarr", "dask[array,distributed]")
# LLVM reads an Arm from /proc/cpuinfo, which under qemu is the host's. Each has its part number.
ARM_PARTS = {"cortex-a53": "0xd03", "neoverse-n1": "0xd0c"}

AS_AN_APPLE = """
from llvmlite import binding

binding.get_process_triple = lambda: "arm64-apple-darwin24.0.0"
binding.get_host_cpu_name = lambda: "apple-m1"
binding.get_host_cpu_features = binding.FeatureMap


def add_symbol(name, address, add=binding.add_symbol):
    # Only an LLVM that was built for macOS takes Mach-O's underscore off a name.
    add(name, address)
    add(f"_{name}", address)


binding.add_symbol = add_symbol
"""


class UnavailableError(Exception):
    """The platform cannot be set up on this machine."""


def call(*command, **variables):
    """One step of a set-up. Most of them download, so each gets a second try."""
    if not shutil.which(command[0]):
        raise UnavailableError(f"{command[0]} is not installed")
    for _ in range(2):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=900,
        )
        if not done.returncode:
            return
    raise UnavailableError(f"{' '.join(map(str, command))} failed: {done.stderr[-1500:]}")


def once(folder, purpose, step):
    """Run `step` in an empty folder, unless it has been completed there for the same purpose."""
    stamp = folder / f".ready-{hashlib.sha256(repr(purpose).encode()).hexdigest()[:12]}"
    if not stamp.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        step()
        stamp.touch()


def conda(folder, *arguments):
    call("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *arguments)


def install(wheel, site, pip, *needs):
    """`pip` is a command that installs for the platform."""
    pip = [*pip, "-q", "--upgrade", "--no-compile", "--only-binary", ":all:", "--target", site]
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        required = [line for line in archive.read(metadata).splitlines() if b"Requires-" in line]
    once(site, (pip, required, needs), lambda: call(*pip, wheel, *FOR_STORES, *needs))
    call(*pip, "--no-deps", wheel)


def pip_for(version, *platforms):
    tags = (f"--platform={platform}" for platform in platforms)
    return [sys.executable, "-m", "pip", "install", f"--python-version={version}", *tags]


def starter(folder, *lines):
    path = folder / "python"
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)
    return path


def windows(folder, wheel):
    wine = shutil.which("wine64", path=f"/usr/lib/wine:{os.environ['PATH']}") or "wine"
    python, prefix, site = folder / "env", folder / "wine", folder / "site"

    def create_python():
        conda(python, "--platform", "win-64", f"python={WINDOWS_PYTHON}")
        (python / "DLLs/_wmi.pyd").unlink()  # `platform.machine` asks WMI, which aborts Wine 8

    # Wine's helpers would keep a child's pipes open. Its own C library lacks NumPy's `crealf`.
    left_out = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe"
    quiet = {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": f"{left_out}="}
    once(prefix, wine, lambda: call(wine, "winecfg", "-v", "win10", **quiet))
    once(python, WINDOWS_PYTHON, create_python)
    # pip reads markers for the host, so Windows' own needs are named. Later typers need pydantic,
    # whose library Wine 8 cannot load.
    install(wheel, site, pip_for(WINDOWS_PYTHON, "win_amd64"), "colorama", "tzdata", "typer<0.21")
    return starter(
        folder,
        f'export WINEPREFIX="{prefix}" WINEDEBUG=-all WINEPATH="Z:{python}/Library/bin"',
        f'export WINEDLLOVERRIDES="ucrtbase=n,b;{left_out},explorer.exe=" PYTHONPATH="Z:{site}"',
        f'exec "{wine}" "{python}/python.exe" "$@"',
    )


def aarch64(folder, wheel, cpu, qemu_cpu=None, first_in_path=""):
    if not shutil.which("qemu-aarch64"):
        raise UnavailableError("qemu-aarch64 is not installed")
    debian, site = folder / "debian", folder / "site"
    root = debian / "root"
    python = root / "usr/bin/python3"

    def unpack_python():  # with a state of apt's own, so that the system's is left alone
        for name in ("lists", "cache/archives"):
            (debian / name / "partial").mkdir(parents=True)
        (debian / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Dir::State::lists": debian / "lists",
            "Dir::State::status": debian / "status",
            "Dir::Cache": debian / "cache",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        call(*apt, "update")
        call(*apt, "install", "-yd", "--no-install-recommends", "python3", "libstdc++6")
        for package in debian.glob("cache/archives/*.deb"):
            call("dpkg-deb", "-x", package, root)

    once(debian, "python3", unpack_python)
    version = python.readlink().name.removeprefix("python")
    tags = ["manylinux2014_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 37))]
    install(wheel, site, pip_for(version, *tags))
    facts = "Features\t: fp asimd", "CPU implementer\t: 0x41", f"CPU part\t: {ARM_PARTS[cpu]}"
    (folder / "cpuinfo").write_text("\n".join(["processor\t: 0", *facts, ""]))
    return starter(
        folder,
        "unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE",
        f'export PYTHONHOME="{root}/usr" PYTHONPATH="{first_in_path}{site}"',
        f'export LLVM_CPUINFO="{folder}/cpuinfo"',
        # With -0 this script is `sys.executable`, so a child starts without binfmt_misc.
        f'exec qemu-aarch64 -cpu {qemu_cpu or cpu} -L "{root}" -0 "$0" "{python}" "$@"',
    )


def mach_o(folder, wheel):
    """Not macOS: AArch64 Linux, whose JIT builds, links and runs an Apple M1's objects."""
    (apple := folder / "apple").mkdir(parents=True, exist_ok=True)
    (apple / "sitecustomize.py").write_text(AS_AN_APPLE)
    return aarch64(folder, wheel, "neoverse-n1", "max,pauth-impdef=on", f"{apple}:")


def cpython(folder, wheel, version, suffix=""):
    """The suffix "t" asks for the build without the GIL."""
    env, site, abi = folder / "env", folder / "site", f"cp{version.replace('.', '')}{suffix}"
    once(env, abi, lambda: conda(env, f"python={version}", f"python_abi=*=*_{abi}", "pip"))
    install(wheel, site, [str(env / "bin/python"), "-m", "pip", "install"])
    # An extension that has not declared itself safe would turn the GIL back on.
    no_gil = "PYTHON_GIL=0" if suffix else ""
    return starter(folder, f'{no_gil} PYTHONPATH="{site}" exec "{env}/bin/python" "$@"')


# Each with some words that the sweep must print of its platform. The slowest come first.
PLATFORMS = {
    "mach-o": (mach_o, "arm64-apple-darwin"),
    "cortex-a53": (partial(aarch64, cpu="cortex-a53"), "aarch64-unknown-linux-gnu cortex-a53"),
    "neoverse-n1": (partial(aarch64, cpu="neoverse-n1"), "neoverse-n1 with float16"),
    "windows": (windows, "x86_64-pc-windows"),
    "newest": (partial(cpython, version=NEWEST), f"Python {NEWEST}"),
    "free-threaded": (
        partial(cpython, version=NEWEST_WITHOUT_GIL, suffix="t"),
        "without the GIL",
    ),
}
