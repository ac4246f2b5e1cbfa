"""One layer's contest: values are checked, a heat finds the finalists, and those are raced."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace

from poolsmith.bench.floor import Floor
from poolsmith.bench.layers import Layer
from poolsmith.bench.peers import Forms, Runner, baseline
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.timing import Call, race
from poolsmith.bench.workload import Workload, channels_first, outputs

OURS, _FLOOR = "poolsmith", "floor"
# Noise cannot plausibly hide the winner this far behind.
_FINALIST_MARGIN = 2.5


@dataclass(frozen=True)
class Entry:
    """One form of one peer."""

    peer: str
    form: str
    internal: bool = False

    def __str__(self) -> str:
        return f"{self.peer} ({self.form})"


@dataclass(frozen=True)
class Result:
    """Seconds per call."""

    layer: Layer
    ours: float
    floor: float
    peers: Mapping[Entry, float]
    left_out: Mapping[Entry, str]
    """Forms that failed or gave wrong values, with the reason."""


def contest(layer: Layer, rivals: Mapping[str, Forms] | None, settings: Settings) -> Result:
    """NumPy stands in if none of the `rivals` can run the layer. None means the floor alone."""
    work = Workload(layer)
    ours = layer.ordinary_call(*work.our_inputs())
    check_ours(work, ours)
    runners, left_out = _admit(work, rivals or {}, settings.threads)
    if rivals is not None and not runners:
        runners, _ = _admit(work, {baseline.NAME: baseline.forms}, settings.threads)
    floor = Floor(*work.traffic, settings.threads)
    calls = {OURS: ours, _FLOOR: floor.fastest(), **{str(e): r.call for e, r in runners.items()}}

    def peer_times(times: Mapping[str, float]) -> dict[Entry, float]:
        return {entry: times[str(entry)] * r.charged() for entry, r in runners.items()}

    heat = race(calls, replace(settings.effort, rounds=1))
    finalists = [OURS, _FLOOR, *map(str, _contenders(peer_times(heat)))]
    final = race({name: calls[name] for name in finalists}, replace(settings.effort, warm_up=0))
    check_ours(work, ours)  # by now it may be another kernel, specialised on these sizes
    times = {name: min(time, final.get(name, time)) for name, time in heat.items()}
    return Result(layer, times[OURS], times[_FLOOR] / floor.passes, peer_times(times), left_out)


def check_ours(work: Workload, call: Call) -> None:
    layout = work.layer.layout
    if fault := work.fault([channels_first(array, layout) for array in outputs(call())]):
        raise WrongValuesError(f"{work.layer}: poolsmith {fault}, against its reference")


def _admit(
    work: Workload, rivals: Mapping[str, Forms], threads: int
) -> tuple[dict[Entry, Runner], dict[Entry, str]]:
    """The forms that reproduce the reference, and why each of the others does not."""
    runners, left_out = {}, {}
    for peer, forms in rivals.items():
        for form in forms(work, threads):
            entry = Entry(peer, form.name, form.internal)
            try:
                runner = form.build()
                # Peers break an integer average's ties in their own ways.
                fault = work.fault(runner.results(), steps=1)
            except Exception as error:  # each peer refuses with types of its own
                fault = f"cannot run it: {textwrap.shorten(str(error), 100, placeholder='...')}"
            if fault:
                left_out[entry] = fault
            else:
                runners[entry] = runner
    return runners, left_out


def _contenders(times: Mapping[Entry, float]) -> list[Entry]:
    """Those that might be the fastest, with or without the internal forms."""
    bar = min((time for entry, time in times.items() if not entry.internal), default=math.inf)
    return [entry for entry, time in times.items() if time <= _FINALIST_MARGIN * bar]
