"""How poolsmith's time grows: from a cold start, and with the window, the batch and threads."""

import ctypes
import importlib.util
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from poolsmith import kernels
from poolsmith.bench import peers
from poolsmith.bench.cold import from_cold, in_fresh_process, kernel_cache
from poolsmith.bench.contest import check_ours, contest
from poolsmith.bench.floor import Floor
from poolsmith.bench.layers import Layer, read_layers
from poolsmith.bench.settings import Settings
from poolsmith.bench.standings import row_of
from poolsmith.bench.tables import Column, Table
from poolsmith.bench.timing import Timed, race
from poolsmith.bench.workload import Workload
from poolsmith.kernels.cpu.runtime.cores import usable_cores

_NAME = Column("name", "layer")
_OURS = Column("poolsmith", "poolsmith", "seconds")
_SPEEDUP = Column("speedup", "speed-up", "ratio")
_MOST_PROCESSES = 3
_NEW_SIZES = 200
_OPERATORS = 1200
_ENDLESS = {"lp_pool(2.5, 1000)": (10**6, 10**6), "global_avg_pool()": (10**6, 10**6)}
_WINDOWS = (7, 15, 31, 63)
_SAMPLE = (
    "resnet-stem",
    "inception-branch",
    "pspnet-pyramid",
    "i3d-branch",
    "poolformer-nhwc",
    "inception-branch-int8",
    "resnet-stem-half",
    "segnet-argmax",
)


def run(settings: Settings) -> list[Table]:
    return [_PARTS[name](settings) for name in settings.pick(_PARTS)]


def _first_call(settings: Settings) -> Table:
    rows: list[dict[str, Any]] = [
        {"name": layer.name, **_cold([layer], settings)} for layer in settings.track(_sample())
    ]
    columns = (
        _NAME,
        Column("calls", "empty cache", "seconds"),
        Column("cached", "second process", "seconds"),
        Column("import", "import", "seconds"),
    )
    summary = {
        Column("slowest", "Slowest with an empty cache", "seconds"): max(r["calls"] for r in rows),
        Column("slowest_cached", "Slowest in a second process", "seconds"): max(
            r["cached"] for r in rows
        ),
    }
    return Table("first-call", "The first call in a fresh process", columns, rows, summary)


def _later_calls(settings: Settings) -> Table:
    def measure(layer: Layer) -> Any:
        with kernel_cache():
            return _startup(
                "later_calls",
                fields=asdict(layer),
                threads=settings.threads,
                seconds=4 * settings.effort.warm_up,
            )

    rows: list[dict[str, Any]] = [
        {"name": layer.name, **_medians(partial(measure, layer), settings)}
        for layer in settings.track(list(read_layers("layers.csv").values()))
    ]
    columns = (
        _NAME,
        Column("steady", "steady state", "seconds"),
        Column("early", "calls 2 to 5", "seconds"),
        Column("ratio", "÷ steady", "ratio"),
        Column("second", "at a second size", "ratio"),
        Column("stall", "longest wait", "seconds"),
    )
    mean, second = (statistics.geometric_mean(r[key] for r in rows) for key in ("ratio", "second"))
    summary = {
        Column("mean", "Calls 2 to 5 ÷ steady state, geometric mean", "ratio"): mean,
        Column("second_mean", "The same at a second size", "ratio"): second,
        Column("longest", "Longest wait", "seconds"): max(row["stall"] for row in rows),
    }
    note = "A wait is what the slowest call but a size's first took beyond the steady state."
    title = "The calls after the first, from an empty cache"
    return Table("later-calls", title, columns, rows, summary, [note])


def _new_sizes(settings: Settings) -> Table:
    sides = {
        Layer("features-max", "max", "first", "float32", 1, 64, (), 3, 2, 1): range(32, 129),
        Layer("features-max-nhwc", "max", "last", "float32", 1, 64, (), 3, 2, 1): range(32, 129),
        Layer("images-avg", "avg", "first", "float32", 1, 3, (), 2, 2, 0): range(200, 641),
        Layer("images-avg-nhwc", "avg", "last", "float32", 1, 3, (), 2, 2, 0): range(200, 641),
    }
    rows = []
    for layer in settings.track(list(sides)):
        span, generator = sides[layer], np.random.default_rng(0)
        picks = generator.choice(len(span) ** 2, _NEW_SIZES, replace=False).tolist()
        layers = [replace(layer, size=(span[i // len(span)], span[i % len(span)])) for i in picks]
        ours = _cold(layers, settings)
        times = {"poolsmith": ours["cached"], "empty": ours["calls"]}
        if importlib.util.find_spec("torch"):
            theirs = _medians(partial(from_cold, "torch", layers, settings.threads), settings)
            times |= {"torch": theirs["calls"], "speedup": theirs["calls"] / ours["cached"]}
        rows.append({"name": layer.name, "sides": f"{span[0]} to {span[-1]}", **times})
    columns = (
        _NAME,
        Column("sides", "sides"),
        Column("empty", "empty cache", "seconds"),
        Column("poolsmith", "warm cache", "seconds"),
        Column("torch", "PyTorch", "seconds"),
        _SPEEDUP,
    )
    title = f"{_NEW_SIZES} inputs, each of a new size, in a fresh process"
    note = "Both pool the same arrays; imports do not count. The speed-up is with the warm cache."
    return Table("new-sizes", title, columns, rows, notes=[note])


def _tiny(settings: Settings) -> Table:
    layers = [
        Layer(f"{op} of 1x1x4x4", op, "first", "float32", 1, 1, (4, 4), 2, 2, 0)
        for op in ("max", "avg", "argmax")
    ]
    rivals = peers.installed()
    rows = [row_of(contest(layer, rivals, settings)) for layer in settings.track(layers)]
    fastest = Column("fastest", "fastest peer", "seconds"), Column("fastest_peer", "")
    return Table("tiny", "A repeated call on a tiny array", (_NAME, _OURS, *fastest), rows)


def _memory(settings: Settings) -> Table:
    rows = []
    for name in settings.track([f"{_OPERATORS} operators"] if sys.platform == "linux" else []):
        with kernel_cache():
            rows.append({"name": name, **_startup("resident_bytes", operators=_OPERATORS)})
    held = (Column(key, key, "bytes") for key in ("before", "after"))
    columns = Column("name", ""), *held, Column("seconds", "time", "seconds")
    notes = [] if rows else ["Not measured: it is read from Linux's /proc."]
    title = "The memory that a process holds, around compiling many distinct operators"
    return Table("memory", title, columns, rows, notes=notes)


def _interrupt(settings: Settings) -> Table:
    rows = []
    for text in settings.track(list(_ENDLESS)):
        job = {"text": text, "shape": _ENDLESS[text], "threads": settings.threads}
        rows.append({"name": text, "delay": _startup("interrupt_delay", **job)})
    columns = Column("name", "pool"), Column("delay", "answered after", "seconds")
    return Table("interrupt", "Ctrl-C in a call that would take minutes", columns, rows)


def _window(settings: Settings) -> Table:
    rows = []
    for op in settings.track(["max", "avg"]):
        plane = Layer(op, op, "first", "float32", 1, 1, (512, 512), 1, 1, 0)
        calls = {f"{k}x{k}": _checked(replace(plane, kernel=k, pad=k // 2))[0] for k in _WINDOWS}
        times = race(calls, settings.effort)
        least, *_, most = times.values()
        rows.append({"name": op, **times, "growth": most / least})
    growth = Column("growth", f"{_WINDOWS[-1]} ÷ {_WINDOWS[0]}", "ratio")
    columns = Column("name", "pool"), *(Column(k, k, "seconds") for k in calls), growth
    return Table("window", "Growing windows at stride 1 on a 512x512 plane", columns, rows)


def _batch(settings: Settings) -> Table:
    rows = []
    for layer in settings.track(_sample()):
        one, ten = (contest(replace(layer, n=n * layer.n), None, settings) for n in (1, 10))
        growth, floor = ten.ours / one.ours, ten.floor / one.floor
        figures = {"growth": growth, "floor_growth": floor, "share": growth / floor}
        rows.append({"name": layer.name, "one": one.ours, "ten": ten.ours, **figures})
    columns = (
        _NAME,
        Column("one", "batch", "seconds"),
        Column("ten", "10 batches", "seconds"),
        Column("growth", "growth", "number"),
        Column("floor_growth", "floor's growth", "number"),
        Column("share", "share", "ratio"),
    )
    title = "Ten times the batch: growth in time over the floor's growth"
    return Table("batch", title, columns, rows, notes=["A share of 1x keeps pace with memory."])


def _threads(settings: Settings) -> Table:
    many = max(2, settings.threads)
    layers = list(read_layers("layers.csv").values()) if usable_cores() >= many else []
    rows = [_thread_row(layer, many, settings) for layer in settings.track(layers)]
    columns = (
        _NAME,
        Column("one", "1 thread", "seconds"),
        Column("many", f"{many} threads", "seconds"),
        _SPEEDUP,
        Column("floor_speedup", "floor's speed-up", "ratio"),
        Column("over_floor", f"{many} threads ÷ floor", "ratio"),
    )
    notes = [] if rows else ["Not measured: this process may use only one core."]
    title = f"{many} threads against one"
    return Table("threads", title, columns, rows, notes=notes, marks=columns[4:5])


def _thread_row(layer: Layer, many: int, settings: Settings) -> dict[str, Any]:
    def on(count: int) -> object:
        with kernels.threading_as(count):
            return call()

    call, work = _checked(layer)
    counts = {"one": 1, "many": many}
    ours = {name: partial(on, count) for name, count in counts.items()}
    check_ours(work, ours["many"])
    floors = {f"floor_{name}": Floor(*work.traffic, count) for name, count in counts.items()}
    times = race({**ours, **{name: f.fastest() for name, f in floors.items()}}, settings.effort)
    times |= {name: times[name] / floor.passes for name, floor in floors.items()}
    return {
        "name": layer.name,
        **times,
        "speedup": times["one"] / times["many"],
        "floor_speedup": times["floor_one"] / times["floor_many"],
        "over_floor": times["many"] / times["floor_many"],
    }


def _floor(settings: Settings) -> Table:
    rows = []
    for size in settings.track([200_000, 2_000_000, 10_000_000, 100_000_000]):
        floor = Floor(size, size, 1)
        source, target = floor.sources[0], floor.targets[0]
        copy = partial(ctypes.memmove, target.ctypes.data, source.ctypes.data, source.nbytes)
        times = race({"floor": floor.fastest(), "memcpy": copy}, settings.effort)
        times["floor"] /= floor.passes
        rows.append({"size": size, **times, "speedup": times["memcpy"] / times["floor"]})
    columns = (
        Column("size", "read and written", "bytes"),
        *(Column(name, name, "seconds") for name in ("floor", "memcpy")),
        _SPEEDUP,
    )
    return Table("floor", "The floor against the C library's copy, on one thread", columns, rows)


def _sample() -> list[Layer]:
    layers = read_layers("layers.csv")
    return [layers[name] for name in _SAMPLE]


def _checked(layer: Layer) -> tuple[Timed, Workload]:
    work = Workload(layer)
    call = layer.ordinary_call(*work.our_inputs())
    check_ours(work, call)
    return call, work


def _startup(function: str, **arguments: Any) -> Any:
    return in_fresh_process(f"poolsmith.bench.startup:{function}", **arguments)


def _cold(layers: Sequence[Layer], settings: Settings) -> dict[str, float]:
    """The `calls` of a process with an empty cache, and those of the next, which are `cached`."""

    def pair() -> dict[str, float]:
        with kernel_cache():
            first, second = (from_cold("poolsmith", layers, settings.threads) for _ in range(2))
        return {**first, "cached": second["calls"]}

    return _medians(pair, settings)


def _medians(measure: Callable[[], dict[str, float]], settings: Settings) -> dict[str, float]:
    """Of a few fresh processes."""
    rounds = [measure() for _ in range(min(settings.effort.rounds, _MOST_PROCESSES))]
    return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}


_PARTS: dict[str, Callable[[Settings], Table]] = {
    "first-call": _first_call,
    "later-calls": _later_calls,
    "new-sizes": _new_sizes,
    "tiny": _tiny,
    "memory": _memory,
    "interrupt": _interrupt,
    "window": _window,
    "batch": _batch,
    "threads": _threads,
    "floor": _floor,
}
