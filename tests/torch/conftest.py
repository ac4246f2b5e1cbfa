import pytest

from poolsmith.torch._ops import launch, public, worth

# Importing PyTorch's samples alone takes seconds, so `make torch-thorough` names this file.
collect_ignore = ["test_opinfo.py"]


@pytest.fixture(autouse=True)
def small_calls_are_ours(request, monkeypatch):
    """Tests use small tensors, which would be left to PyTorch. `usual_sizes` keeps that."""
    public.decided.clear()
    monkeypatch.setattr(worth, "LEAVES_CALLS", "usual_sizes" in request.fixturenames)


@pytest.fixture
def usual_sizes():
    pass


@pytest.fixture
def launched(monkeypatch):
    """Grows by one for each kernel that runs. Values alone cannot tell ours from PyTorch's."""
    launches = []
    run = launch.TensorLaunch.__call__

    def counted(self, *inputs):
        outputs = run(self, *inputs)
        launches.append(len(outputs))
        return outputs

    monkeypatch.setattr(launch.TensorLaunch, "__call__", counted)
    return launches
