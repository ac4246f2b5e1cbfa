"""One layer's contest: values are checked, a heat finds the finalists, and those are raced."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from poolsmith.bench.floor import Floor
from poolsmith.bench.layers import Layer
from poolsmith.bench.peers import Forms, Handed, PeerCall, baseline
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.timing import Timed, race
from poolsmith.bench.workload import Workload, channels_first, outputs

OURS, _FLOOR = "poolsmith", "floor"
# Noise cannot plausibly hide the winner this far behind.
_FINALIST_MARGIN = 2


@dataclass(frozen=True)
class Entry:
    """One form of one peer."""

    peer: str
    form: str
    layout: Handed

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
    runners, left_out = admitted(work, rivals or {}, settings.threads)
    if rivals is not None and not runners:
        runners, _ = admitted(work, {baseline.NAME: baseline.forms}, settings.threads)
    floor = Floor(*work.traffic, settings.threads)
    calls = {OURS: ours, _FLOOR: floor.fastest(), **{str(e): r.call for e, r in runners.items()}}

    def peer_times(times: Mapping[str, float]) -> dict[Entry, float]:
        return {entry: times[str(entry)] * r.charged() for entry, r in runners.items()}

    heat = race(calls, replace(settings.effort, rounds=1))
    finalists = [OURS, _FLOOR, *map(str, _contenders(peer_times(heat), layer))]
    final = race({name: calls[name] for name in finalists}, replace(settings.effort, warm_up=0))
    check_ours(work, ours)  # by now it may be another kernel, specialised on these sizes
    times = {name: min(time, final.get(name, time)) for name, time in heat.items()}
    return Result(layer, times[OURS], times[_FLOOR] / floor.passes, peer_times(times), left_out)


def comparisons(layer: Layer) -> dict[str, Sequence[Handed]]:
    """The layouts that peers may work in, from the hardest comparison to the most literal."""
    return {
        "speedup_blocked": ("first", "last", "blocked"),
        "speedup": ("first", "last"),
        "speedup_same_layout": (layer.layout,),
    }


def fastest_in(layouts: Sequence[Handed], times: Mapping[Entry, float]) -> float:
    """The least time in these layouts, or in any if no peer takes them."""
    within = [time for entry, time in times.items() if entry.layout in layouts]
    return min(within or times.values())


def check_ours(work: Workload, call: Timed) -> None:
    layout = work.layer.layout
    if fault := work.fault([channels_first(array, layout) for array in outputs(call())]):
        raise WrongValuesError(f"{work.layer}: poolsmith {fault}, against its reference")


def admitted(
    work: Workload, rivals: Mapping[str, Forms], threads: int, layout: Handed | None = None
) -> tuple[dict[Entry, PeerCall], dict[Entry, str]]:
    """The forms that reproduce the reference, and why each of the others does not."""
    runners, left_out = {}, {}
    for peer, forms in rivals.items():
        for form in forms(work, threads):
            if layout not in (None, form.layout):
                continue
            entry = Entry(peer, form.name, form.layout)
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


def _contenders(times: Mapping[Entry, float], layer: Layer) -> list[Entry]:
    """Those that might be the fastest in any of the comparisons."""
    bars = [
        (layouts, _FINALIST_MARGIN * fastest_in(layouts, times))
        for layouts in comparisons(layer).values()
        if times
    ]
    return [
        entry
        for entry, time in times.items()
        if any(entry.layout in layouts and time <= bar for layouts, bar in bars)
    ]
