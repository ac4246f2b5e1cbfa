import os
import shutil
import sys
import tempfile
from functools import partial

import pytest

# Both runtimes report usage over the network unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None

QUICK_SEEDS, USUAL_SEEDS = 6, 24
FRAMEWORKS = {
    *("torch", "jax", "tensorflow", "onnx", "onnx_ir", "onnxruntime", "openvino", "ai_edge_litert"),
    *("dask", "distributed", "xarray", "zarr", "ngff_zarr", "rasterio", "pandas", "astropy"),
    *("scipy", "skimage", "cv2", "matplotlib", "numbagg", "polars", "ethosu", "cuda"),
}


class SkipInsteadOfImporting:
    @staticmethod
    def find_spec(name, *_):
        if name in FRAMEWORKS:
            pytest.skip(f"--quick imports no {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="keep compiled kernels between runs, and skip whatever imports a large framework",
    )


def pytest_configure(config):
    """The tests and their child processes share a kernel cache that is not the user's."""
    if config.getoption("--quick"):
        sys.meta_path.insert(0, SkipInsteadOfImporting)
        os.environ["POOLSMITH_CACHE_DIR"] = str(config.rootpath / "build" / "kernels")
    elif "PYTEST_XDIST_WORKER" not in os.environ:
        os.environ["POOLSMITH_CACHE_DIR"] = empty = tempfile.mkdtemp(prefix="poolsmith-tests-")
        config.add_cleanup(partial(shutil.rmtree, empty, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A seeded test's later seeds are slow."""
    first_slow = QUICK_SEEDS if config.getoption("--quick") else USUAL_SEEDS
    for item in items:
        seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
        if isinstance(seed, int) and seed >= first_slow:
            item.add_marker(pytest.mark.slow)
