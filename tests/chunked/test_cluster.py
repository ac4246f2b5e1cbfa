"""A real cluster of two worker processes, on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client, LocalCluster, as_completed, futures_of

import poolsmith as ps
from poolsmith.files import blocks
from poolsmith.files.formats import stores
from poolsmith.files.pyramid import grid
from tests.files.support import noise, run

__all__ = ["run"]

X = noise((32, 40, 36), "int16")


def local_cluster(workers, folder):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=folder,
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        local_cluster(2, tmp_path_factory.mktemp("cluster")) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def command(client, run, monkeypatch):
    """The arguments of a run on the cluster, from a store of several blocks."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    zarr.create_array("x.zarr", data=X, chunks=(16, 16, 12))
    return f"x.zarr --layout DHW -o y.zarr --scheduler {client.scheduler.address}"


def test_the_command_runs_on_the_cluster(client, run, command):
    def executed():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = executed()
    assert "100%" in run("max_pool(3, 2)", f"{command} --indices i.npy").err
    assert executed() > before
    values, indices = ps.max_pool(X, 3, 2, layout="DHW", return_indices=True)
    np.testing.assert_array_equal(zarr.open_array("y.zarr")[...], values)
    np.testing.assert_array_equal(np.load("i.npy"), indices)


def test_a_corrupt_chunk_on_a_worker_is_named(run, command):
    Path("x.zarr/c/1/1/1").write_bytes(b"not a chunk")
    # The workers share this terminal, and log the error too.
    assert "poolsmith: cannot read x.zarr: chunk c/1/1/1" in run("max_pool(2)", command, 2).err
    assert [path.name for path in Path().iterdir()] == ["x.zarr"]


def test_a_worker_that_cannot_see_the_input_does_not_read_zeros(run, command, monkeypatch):
    open_store = stores.open_store

    def seen_only_here(path):
        opened = open_store(path)
        path.rename("elsewhere")
        return opened

    monkeypatch.setattr(stores, "open_store", seen_only_here)
    assert "must share this file system" in run("max_pool(2)", command, 2).err
    assert not Path("y.zarr").exists()


def test_results_survive_a_worker_killed_midway(client, tmp_path):
    gate = tmp_path / "open"

    def held(block, block_id=None):
        while block_id[0] == 3 and not gate.exists():
            time.sleep(0.01)
        return block

    def pools(x):
        return (
            *ps.max_pool(x, 3, 2, 1, layout="DHW", return_indices=True),
            *ps.adaptive_max_pool(x, (1, 2, 1), layout="DHW", return_indices=True),
            ps.global_avg_pool(x, layout="DHW"),
        )

    x = da.from_array(X, (8, 20, 18))
    # Some blocks of the result exist, in the memory of the worker that is about to die.
    early = client.persist(pools(x.map_blocks(held, meta=x._meta))[0].blocks[:2])
    done = next(iter(as_completed(futures_of(early), loop=client.loop)))
    results = client.compute(pools(x.map_blocks(held, meta=x._meta)))
    victim = client.run(os.getpid)[client.who_has([done])[done.key][0]]
    assert not all(future.done() for future in results)
    os.kill(victim, signal.SIGKILL)
    gate.touch()
    for found, wanted in zip(client.gather(results), pools(X), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    client.wait_for_workers(2, timeout=60)
    assert victim not in client.run(os.getpid).values()


def test_a_lost_scheduler_gets_one_line(run, tmp_path_factory):
    np.save("x.npy", X[0])
    with local_cluster(0, tmp_path_factory.mktemp("cluster")) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "poolsmith", "run", "max_pool(2)", "x.npy", "-o", "y.zarr"]
        child = subprocess.Popen([*command, "--scheduler", address], stderr=subprocess.PIPE)
        while not cluster.scheduler.tasks and child.poll() is None:
            time.sleep(0.01)
    assert child.communicate()[1].decode().splitlines() == [
        "The cluster has no workers yet: waiting for one.",
        f"poolsmith: lost the connection to the Dask scheduler at {address}",
    ]
    assert child.returncode == 2
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


def test_an_unreachable_scheduler_gets_one_line(run, monkeypatch):
    monkeypatch.setattr("poolsmith.files.workers._CONNECT_SECONDS", 0.3)
    np.save("x.npy", X[0])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "nonsense://127.0.0.1:0"):
            message = run.refused("max_pool(2)", f"x.npy -o y.zarr --scheduler {address}")
            assert f"cannot reach a Dask scheduler at '{address}'" in message


def test_a_pyramid_of_a_tiff_is_built_on_the_cluster(client, run, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    monkeypatch.setitem(grid.CHUNK_SIDES, 3, 8)
    tifffile.imwrite("x.tif", X, compression="zlib", tile=(16, 16))
    assert (
        "100%"
        in run(None, f"x.tif -o p.zarr --levels 3 --scheduler {client.scheduler.address}").err
    )
    wanted = ps.avg_pool(X, 4, layout="DHW")
    np.testing.assert_array_equal(zarr.open_array("p.zarr/2")[...], wanted)
