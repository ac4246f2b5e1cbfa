"""The tests that SciPy's wheel ships for its filters, run against `poolsmith.ndimage`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.ndimage
from scipy._lib._array_api import xp_capabilities_table

from poolsmith import ndimage

DIFFERENCES = {
    "test_gaussian_filter_float16[numpy]": "SciPy refuses float16, and poolsmith filters it",
    **{
        f"test_{name}0{number}[numpy-uint64]": "its sums pass 2**64, where C's result is undefined"
        for name in ("prewitt", "sobel")
        for number in (1, 2, 3)
    },
}


def pytest_collection_modifyitems(items):
    """In the child: keep the tests that name one of our functions, and give them ours."""
    ours = re.compile("|".join(rf"\b{name}\b" for name in ndimage.__all__))
    items[:] = [item for item in items if ours.search(inspect.getsource(item.function))]


def pytest_configure(config):
    """In the child. An error or a warning must be of SciPy's class, but has our own words."""
    for name in ndimage.__all__:
        function, original = getattr(ndimage, name), getattr(scipy.ndimage, name)
        xp_capabilities_table[function] = xp_capabilities_table[original]
        setattr(scipy.ndimage, name, function)
    for name in ("raises", "warns"):
        setattr(pytest, name, _in_any_words(getattr(pytest, name)))


def _in_any_words(expecting):
    return lambda *arguments, match=None, **options: expecting(*arguments, **options)


@pytest.mark.slow
def test_they_pass_but_for_the_listed_ones(tmp_path):
    tests = Path(scipy.ndimage.__file__).parent / "tests" / "test_filters.py"
    (tmp_path / "pytest.ini").touch()
    command = [
        "-q",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        "-p",
        __name__,
        "-c",
        tmp_path / "pytest.ini",
        tests,
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *command],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    failed = set(re.findall(r"^(?:FAILED|ERROR) \S*::(\S+)", done.stdout, re.MULTILINE))
    assert failed == set(DIFFERENCES), done.stdout[-6000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 1000
