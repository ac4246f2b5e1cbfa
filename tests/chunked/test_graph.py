"""The shape of the graph, and what is refused."""

import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from dask.core import get_deps

import poolsmith as ps
from poolsmith import kernels
from poolsmith.kernels.cpu.runtime.threads import choice


def dependencies(array):
    return get_deps(dict(array.__dask_graph__()))[0]


@pytest.mark.parametrize(
    "call",
    [
        ps.global_avg_pool,
        lambda x: ps.adaptive_max_pool(x, 2, return_indices=True)[1],
        lambda x: ps.avg_pool(x, 50),
    ],
)
def test_a_window_over_many_chunks_is_reduced_as_a_tree(call):
    x = da.ones((100, 100), chunks=5)
    needs = dependencies(call(x)).values()
    assert max(map(len, needs)) <= 8
    assert max(sum(key[0] == x.name for key in keys) for keys in needs) == 1


def test_aligned_windows_cost_one_task_a_chunk():
    x = da.ones((64, 64), chunks=16)
    result = ps.max_pool(x, 2)
    assert result.chunks == ((8,) * 4,) * 2
    assert len(dependencies(result)) == 2 * x.npartitions


def test_neighbours_pass_margins_and_not_whole_chunks():
    x = da.ones((64, 64), chunks=16)
    result = ps.max_pool(x, 3, 1, "same")
    assert result.chunks == x.chunks
    needs = dependencies(result)[result.name, 1, 1]
    assert [key for key in needs if key[0] == x.name] == [(x.name, 1, 1)]


def test_a_slice_of_the_result_reads_only_its_chunks():
    seen = []

    def note(block, block_id=None):
        seen.append(block_id)
        return block

    x = da.ones((64, 64), chunks=16).map_blocks(note, meta=np.empty((0, 0)))
    ps.max_pool(x, 3, 2)[:8, :8].compute(scheduler="sync")
    assert sorted(seen) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_huge_array_is_described_without_touching_it():
    x = da.zeros((10**6, 10**6), chunks=10**5, dtype="uint8")
    values, indices = ps.max_pool(x, 3, 2, 1, return_indices=True)
    assert values.shape == indices.shape == (500_000, 500_000)


def test_names_follow_the_meaning():
    x = da.ones((8, 8), chunks=4)
    assert ps.avg_pool(x, 3, 1, 1).name == ps.avg_pool(x, 3, 1, 1).name
    assert ps.avg_pool(x, 3, 1, 1).name != ps.avg_pool(x, 3, 1, 1, count_include_pad=False).name


def test_tasks_run_the_kernels_on_one_thread(monkeypatch):
    threads, run = set(), kernels.run

    def watched(*args):
        threads.add(choice.count)
        return run(*args)

    monkeypatch.setattr(kernels, "run", watched)
    x = da.ones((16, 16), chunks=4)
    with kernels.threading_as(3):
        dask.compute(ps.max_pool(x, 2), ps.global_avg_pool(x), scheduler="sync")
    assert threads == {1}


@pytest.mark.parametrize(("kernel", "padding", "kinds"), [(2, 0, 1), (3, 1, 4)])
def test_blocks_that_are_alike_share_a_kernel_plan(monkeypatch, kernel, padding, kinds):
    operations, run = set(), kernels.run
    monkeypatch.setattr(kernels, "run", lambda op, x: operations.add(op) or run(op, x))
    ps.avg_pool(da.ones((40, 40), chunks=8), kernel, 2, padding).compute(scheduler="sync")
    assert len(operations) == kinds  # of 25 blocks; only the first row and column are padded


class Labelled:
    """A wrapper like xarray's, whose `__array__` computes."""

    def __init__(self, data):
        self.data = data

    def __dask_graph__(self):
        return self.data.__dask_graph__()

    def __array__(self, dtype=None, copy=None):
        return self.data.compute()


OP = ps.parse("max_pool(2)")
X, SMALL = np.ones((8, 8)), np.ones((4, 4))
REFUSALS = {
    "unknown chunks": (lambda x: OP(x[x[:, 0] > 0]), "compute_chunk_sizes"),
    "out": (lambda x: OP(x, out=SMALL.copy()), "out cannot be used with a Dask array"),
    "lazy out": (lambda x: OP(X, out=x[:4, :4]), "out holds a Dask"),
    "reference": (OP.reference, "x holds a Dask"),
    "backward x": (lambda x: OP.backward(SMALL, x), "x holds a Dask"),
    "backward grad": (lambda x: OP.backward(x[:4, :4], X), "grad holds a Dask"),
    "unpool values": (lambda x: ps.max_unpool(x, X.astype(int), 16), "values holds a Dask"),
    "unpool indices": (lambda x: ps.max_unpool(X, x.astype(int), 16), "indices holds a Dask"),
    "mask": (lambda x: ps.parse("cvitek.PoolMask(scale=2)")(x[None, None]), "forward pass"),
    "list": (lambda x: OP([[x, x]]), "x holds a Dask"),
    "wrapper": (lambda x: OP(Labelled(x)), "x holds a Dask"),
    "delayed": (lambda x: OP(dask.delayed(X)), "x holds a Dask"),
    "masked": (lambda x: OP(da.ma.masked_less(x, 0)), "masked array"),
    "dtype": (lambda x: OP(x.astype(complex)), "complex128 is not supported"),
    "window": (lambda x: ps.max_pool(x, 9), "does not fit"),
}


@pytest.mark.parametrize(("call", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_is_not_lazy_is_refused_without_computing(call, message):
    with (
        dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")),
        pytest.raises(ps.PoolingError, match=message),
    ):
        call(da.from_array(X, 4))


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda b: b[1:], "has shape"), (np.float32, "has dtype")]
)
def test_a_chunk_that_is_not_what_its_array_says_is_refused(spoil, message):
    x = da.ones((8, 8), chunks=4).map_blocks(spoil, meta=np.empty((0, 0)))
    with pytest.raises(ps.PoolingError, match=f"the chunk at .* {message}"):
        OP(x).compute()


@pytest.mark.parametrize(
    "call", [lambda x: ps.max_pool(x, (3, 3, 3), 1, 1), lambda x: ps.global_avg_pool(x, axis=0)]
)
def test_a_graph_takes_a_few_kilobytes_a_chunk(call):
    x = da.zeros((448,) * 3, chunks=32)
    call(x[:64, :64, :64])  # imports
    tracemalloc.start()
    try:
        call(x)
        assert tracemalloc.get_traced_memory()[1] < 3500 * x.npartitions
    finally:
        tracemalloc.stop()


def test_a_task_pickles_without_the_rest_of_its_graph():
    def size(chunks):
        result = ps.max_pool(da.zeros(8 * chunks, chunks=8), 3, 1, 1)
        return len(pickle.dumps(result.dask[result.name, 5]))

    assert size(1000) < size(10) + 100
