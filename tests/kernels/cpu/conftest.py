from dataclasses import replace

import pytest

from poolsmith import kernels
from poolsmith.kernels.cpu import tuning
from poolsmith.kernels.cpu.direct.kernel import DirectKernel
from poolsmith.kernels.cpu.runtime import launch
from poolsmith.kernels.cpu.runtime.launch import Launch
from tests.kernels.cases import TUNINGS


@pytest.fixture
def vary(monkeypatch):
    """`vary(seed)` reaches, on small arrays, the paths that large or repeated calls take."""
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 64)
    before = kernels.get_num_threads()

    def apply(seed):
        monkeypatch.setattr(launch, "SPECIALISE", "always" if seed % 2 else "never")
        monkeypatch.setenv("POOLSMITH_VECTOR_BITS", ("128", "256", "512")[seed % 3])
        kernels.set_num_threads(1 + seed % 4)
        chosen = TUNINGS[seed % 5 < 2]
        monkeypatch.setattr(
            tuning, "USUAL", chosen if seed % 11 else replace(chosen, most_scratch=0)
        )

    yield apply
    kernels.set_num_threads(before)


@pytest.fixture
def combiners(monkeypatch):
    """What the launches of a test use. No launch may take 64 MB of scratch."""
    seen, bind = set(), Launch.__init__

    def noting(self, source, machine, work, **options):
        assert work.scratch_bytes < 64e6
        if isinstance(source, DirectKernel):
            seen.update([type(source.combiner), source.staging.in_place and "in place"])
        bind(self, source, machine, work, **options)

    monkeypatch.setattr(Launch, "__init__", noting)
    return seen
