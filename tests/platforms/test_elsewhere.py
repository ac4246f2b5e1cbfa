"""`make platforms`: the built wheel passes the sweep on each platform."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.platforms.environments import PLATFORMS, UnavailableError

HERE = Path(__file__).parent
FOLDER = HERE.parents[1] / ".vendors" / "platforms"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it cannot be set up: {reason}")


def output_of(*command):
    # Python under Wine 8 starts only if its standard streams are pipes.
    done = subprocess.run(
        command, input="", capture_output=True, text=True, errors="replace", timeout=1500
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("name", PLATFORMS)
def test_the_sweep_passes(name):
    (wheel,), (set_up, description) = FOLDER.glob("wheel/*.whl"), PLATFORMS[name]
    try:
        python = set_up(FOLDER / name, wheel)
    except UnavailableError as error:
        unavailable(error)
    output = output_of(python, HERE / "sweep.py")
    assert description in output and output.strip().endswith("All passed.")


def test_nan_reaches_a_maximum_where_the_invalid_flag_is_dropped():
    if not shutil.which("valgrind"):
        unavailable("valgrind is not installed")
    script = (
        "import numpy as np, poolsmith as ps\n"
        "x = np.ones((2, 64), 'float32'); x[1, 1::2] = np.nan\n"
        "print(np.isnan(ps.max_pool(x, 2)).sum())"
    )
    assert output_of("valgrind", "-q", "--tool=none", sys.executable, "-c", script) == "32\n"
