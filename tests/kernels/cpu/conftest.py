import pytest

from poolsmith import kernels
from poolsmith.kernels.cpu.runtime import launch
from poolsmith.kernels.cpu.separable import tiling


@pytest.fixture
def vary(monkeypatch):
    """`vary(seed)` reaches, on small arrays, the paths that large or repeated calls take."""
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 64)
    before = kernels.get_num_threads()

    def apply(seed):
        monkeypatch.setattr(launch, "SPECIALISE", "always" if seed % 2 else "never")
        monkeypatch.setenv("POOLSMITH_VECTOR_BITS", ("128", "256", "512")[seed % 3])
        kernels.set_num_threads(1 + seed % 4)
        if seed % 5 < 2:
            monkeypatch.setattr(tiling, "CACHED_BYTES", 512)
            monkeypatch.setattr(tiling, "TILE_CELLS", 256)
            monkeypatch.setattr(tiling, "SHORTEST_ROW", 16)
        if seed % 11 == 0:
            monkeypatch.setattr("poolsmith.kernels.cpu.separable.plan.MOST_SCRATCH", 0)

    yield apply
    kernels.set_num_threads(before)
