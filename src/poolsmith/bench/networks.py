"""Whole PyTorch models: plain, after `accelerate`, and compiled by either backend."""

import copy
import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from poolsmith.bench import cold
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.tables import Column, Table
from poolsmith.bench.timing import race
from poolsmith.core.errors import import_extra
from poolsmith.kernels.cpu.runtime.background import background

import_extra("torch", "torch")

import torch  # noqa: E402
from torch.nn import Module  # noqa: E402

from poolsmith.bench.architectures import NETWORKS, build  # noqa: E402
from poolsmith.torch import accelerate  # noqa: E402

_Step = Callable[[], list[torch.Tensor]]
_Task = Callable[[Any, torch.Tensor], _Step]
_Routes = Callable[[Module], dict[str, Any]]

_TOLERANCE = 1e-3
_FIRST_CALLS = 10
_FRESH_PROCESSES = 3
_QUICK_TO_COMPILE = ("four-blocks", "yolo-spp")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 2**25

_NAME = Column("name", "network")
_SPEEDUP = Column("speedup", "speed-up", "ratio")
_BACKEND_SPEEDUP = Column("backend_speedup", "its speed-up", "ratio")
_TIMES = Column("torch", "PyTorch", "seconds"), Column("poolsmith", "accelerated", "seconds")


def run(settings: Settings) -> list[Table]:
    """`settings.only` may name parts, networks or both. Where it names none, all are run."""
    picked = settings.pick([*_PARTS, *NETWORKS])
    parts = [part for part in _PARTS if part in picked] or list(_PARTS)
    named = [name for name in NETWORKS if name in picked and settings.only]
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        return [table for part in parts for table in _PARTS[part](part, named, settings)]
    finally:
        torch.set_num_threads(threads)


def _inference(model: Module, x: torch.Tensor) -> _Step:
    model.eval()
    return torch.inference_mode()(lambda: [model(x)])


def _training(model: Module, x: torch.Tensor) -> _Step:
    # At a rate of 0 the update does all its work, and every step meets the same weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        y = model(x)
        y.square().mean().backward()
        optimizer.step()
        first_gradient = next(model.parameters()).grad
        assert first_gradient is not None
        return [y.detach(), first_gradient]

    return step


def _compiled(model: Module, backend: str) -> Any:
    # With `fullgraph`, whatever would quietly run uncompiled is an error.
    return torch.compile(model, backend=backend, fullgraph=True, dynamic=False)


def _eager_routes(model: Module) -> dict[str, Any]:
    torch.compiler.reset()
    return {
        "torch": model,
        "poolsmith": accelerate(copy.deepcopy(model)),
        "backend": _compiled(copy.deepcopy(model), "poolsmith"),
    }


def _inductor_routes(model: Module) -> dict[str, Any]:
    routes = _eager_routes(model)
    return {name: _compiled(routes[name], "inductor") for name in ("torch", "poolsmith")}


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """By the luck of where its blocks lie, glibc gives a step's memory back to the system, and
    the next step faults it in again. That can double any contestant's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)  # where glibc's own tuning ends


def _measure(
    name: str, channels_last: bool, task: _Task, routes: _Routes, settings: Settings
) -> dict[str, Any]:
    model, x = build(name, channels_last)
    steps = {route: task(network, x) for route, network in routes(model).items()}
    results = {route: step() for route, step in steps.items()}
    for route, found in results.items():
        for ours, theirs in zip(found, results["torch"], strict=True):
            if not (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max():
                raise WrongValuesError(f"{name}: the results of route {route} are not PyTorch's")
    with _keeping_freed_memory():
        times = race(steps, settings.effort)
    keys = {"poolsmith": _SPEEDUP.key, "backend": _BACKEND_SPEEDUP.key}
    speedups = {key: times["torch"] / times[route] for route, key in keys.items() if route in times}
    return {"name": name, "input": "x".join(map(str, x.shape)), **times, **speedups}


def _least(rows: Sequence[Mapping[str, Any]]) -> dict[Column, float]:
    ratios = [value for row in rows for key, value in row.items() if key.endswith("speedup")]
    return {Column("least_speedup", "Least speed-up", "ratio"): min(ratios)}


def _speed(title: str, task: _Task, part: str, named: list[str], settings: Settings) -> list[Table]:
    columns = [_NAME, Column("input", "input"), *_TIMES, _SPEEDUP]
    if part.startswith("inductor"):
        routes, names = _inductor_routes, named or list(_QUICK_TO_COMPILE)
        note = "Both are compiled by Inductor, which is slow: name other networks to have them too."
    else:
        routes, names = _eager_routes, named or list(NETWORKS)
        columns += [Column("backend", "backend", "seconds"), _BACKEND_SPEEDUP]
        note = 'Over eager PyTorch. The backend is torch.compile(model, backend="poolsmith").'
    tables = []
    for last, key, heading in ((False, "", ""), (True, "-channels-last", ", channels last")):
        rows = [_measure(name, last, task, routes, settings) for name in settings.track(names)]
        notes = [note, "float32, random weights, freed memory kept. Within 5% of 1x is noise."]
        tables.append(Table(part + key, title + heading, columns, rows, _least(rows), notes))
    return tables


def _saved_bytes(model: Module, x: torch.Tensor) -> int:
    """The memory that a forward pass keeps for the backward one, but for the model's own."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


def _memory(part: str, named: list[str], settings: Settings) -> list[Table]:
    rows = []
    for name in settings.track(named or list(NETWORKS)):
        model, x = build(name)
        saved = {route: _saved_bytes(network, x) for route, network in _eager_routes(model).items()}
        shares = {f"{route}_share": saved[route] / saved["torch"] for route in saved}
        rows.append({"name": name, **saved, **shares})
    columns = (
        _NAME,
        Column("torch", "PyTorch", "bytes"),
        Column("poolsmith", "accelerated", "bytes"),
        Column("poolsmith_share", "share", "number"),
        Column("backend", "backend", "bytes"),
        Column("backend_share", "its share", "number"),
    )
    note = "Each storage counts once. The input counts, and weights do not."
    return [Table(part, "Activations saved for the gradient", columns, rows, notes=[note])]


def time_first_calls(names: list[str], accelerated: bool, threads: int) -> float:
    """In a fresh process: the seconds for `accelerate`, if asked, and the first inferences."""
    torch.set_num_threads(threads)
    seconds = 0.0
    for name in names:
        model, x = build(name)
        start = time.perf_counter()
        step = _inference(accelerate(model) if accelerated else model, x)
        for _ in range(_FIRST_CALLS):
            step()
        seconds += time.perf_counter() - start
    background.finish()
    return seconds


def _first_calls(part: str, named: list[str], settings: Settings) -> list[Table]:
    names, rows = named or list(NETWORKS), []
    runs = min(settings.effort.rounds, _FRESH_PROCESSES)
    child = partial(cold.in_fresh_process, f"{__name__}:time_first_calls", threads=settings.threads)
    with cold.kernel_cache():
        child(names=names, accelerated=True)  # fills the cache
        for name in settings.track(names):
            pairs = [
                [child(names=[name], accelerated=a) for a in (False, True)] for _ in range(runs)
            ]
            plain, ours = map(statistics.median, zip(*pairs, strict=True))
            rows.append({"name": name, "torch": plain, "poolsmith": ours, "speedup": plain / ours})
    title = f"A fresh process's first {_FIRST_CALLS} inferences, with a warm kernel cache"
    note = f"The median of {runs}. Imports and building the model are left out."
    return [Table(part, title, (_NAME, *_TIMES, _SPEEDUP), rows, _least(rows), [note])]


_PARTS: dict[str, Callable[[str, list[str], Settings], list[Table]]] = {
    "inference": partial(_speed, "Inference", _inference),
    "training": partial(_speed, "A training step (SGD)", _training),
    "memory": _memory,
    "first-calls": _first_calls,
    "inductor-inference": partial(_speed, "Inference under Inductor", _inference),
    "inductor-training": partial(_speed, "A training step under Inductor", _training),
}
