"""One call beside its peers and the memory floor: checked first, then timed."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from poolsmith import reference
from poolsmith.api.operator import Operator, describe
from poolsmith.bench.floor import Floor
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.tables import Column
from poolsmith.bench.timing import Timed, race
from poolsmith.core.boxes import subscript
from poolsmith.core.dtypes import Array, is_float
from poolsmith.core.pool import Windowed

_CHECKED_TAPS = 1 << 18  # in each of three places: the reference would take hours over a whole job
_SLOW_SECONDS = 0.1  # a peer that takes longer is timed by two calls, outside the race
_MOST_BEHIND = 4  # and so is one that takes this many times as long as another
_CLOSE = 2  # a busy machine could decide a race that is closer, so it gets more rounds

COLUMNS = (
    Column("name", "job"),
    Column("ours", "poolsmith", "seconds"),
    Column("peer", "fastest peer"),
    Column("theirs", "its time", "seconds"),
    Column("speedup", "speed-up", "ratio"),
    Column("over_floor", "over the floor", "ratio"),
)


def is_close(ours: Array, theirs: Array) -> bool:
    """Wherever ours has a value: within a step for integers, and within rounding for floats."""
    if ours.shape != theirs.shape:
        return False
    kept, real = ours == ours, is_float(ours.dtype)
    share = {2: 2e-2, 4: 2e-3, 8: 1e-6}[ours.dtype.itemsize] if real else 0
    a, b = ours[kept].astype(float), theirs[kept].astype(float)
    return np.allclose(a, b, share, share * abs(a).max(initial=0) if real else 1)


class Job(NamedTuple):
    ours: Timed
    peers: Mapping[str, Timed]
    traffic: tuple[int, int]
    """The bytes that must be read, and written."""
    is_right: Callable[[Array], bool] | None = None
    """Judges our result. Without it, every peer must agree with us."""
    agree: Callable[[Array, Array], bool] | None = is_close
    """None if both sides have been checked already."""

    @classmethod
    def of(
        cls, op: Operator, x: Array, peers: Mapping[str, Timed], ours: Timed | None = None
    ) -> "Job":
        """`ours` is a way to compute `op(x)`, which the reference then judges."""
        operation = describe(op, x.shape, x.dtype)
        assert isinstance(operation, Windowed)
        written = math.prod(operation.output_shape) * operation.result_type.itemsize
        return cls(
            ours or (lambda: op(x)),
            peers,
            (x.nbytes, written),
            lambda result: _matches_reference(operation, x, result),
        )


def _matches_reference(operation: Windowed, x: Array, result: Array) -> bool:
    """At the first corner, the middle and the last corner."""
    lengths, taps = list(operation.output_shape), math.prod(w.longest for w in operation.windows)
    while math.prod(lengths) > max(_CHECKED_TAPS // taps, 1):
        longest = lengths.index(max(lengths))
        lengths[longest] //= 2
    for half in range(3):
        starts = [(n - k) * half // 2 for n, k in zip(operation.output_shape, lengths, strict=True)]
        box = tuple(range(start, start + n) for start, n in zip(starts, lengths, strict=True))
        wanted = reference.run(operation.tile(box), x[subscript(operation.halo(box))])[0]
        found = result[subscript(box)]
        if not (is_close(wanted, found) and np.array_equal(wanted != wanted, found != found)):
            return False
    return result.shape == operation.output_shape


def checked_peers(name: str, job: Job) -> Iterator[str]:
    """Those that give our result, once that is known to be right."""
    if job.agree is None:
        yield from job.peers
        return
    ours = _as_array(job.ours()).copy()
    if job.is_right and not job.is_right(ours):
        raise WrongValuesError(f"{name}: poolsmith's result differs from its reference")
    for peer, call in job.peers.items():
        try:
            theirs = _as_array(call())
        except Exception:  # each peer refuses with types of its own
            continue
        if job.agree(ours, theirs):
            yield peer
        elif not job.is_right:
            raise WrongValuesError(f"poolsmith's result differs from that of {peer} for {name}")


def measured(name: str, job: Job, settings: Settings) -> dict[str, Any]:
    """A row for `COLUMNS`. A peer that refuses, or gives other values, is left out, and named."""
    first_times = {peer: _seconds(job.peers[peer]) for peer in checked_peers(name, job)}
    slow = min(_SLOW_SECONDS, _MOST_BEHIND * min(first_times.values(), default=0))
    raced = {peer: job.peers[peer] for peer, seconds in first_times.items() if seconds < slow}
    floor = Floor(*job.traffic, settings.threads)
    times = race({**raced, "poolsmith": job.ours, "floor": floor.fastest()}, settings.effort)
    best = min((times[peer] for peer in raced), default=math.inf)
    if 1 / _CLOSE < best / times["poolsmith"] < _CLOSE:
        effort = replace(settings.effort, rounds=3 * settings.effort.rounds, warm_up=0)
        again = race({**raced, "poolsmith": job.ours}, effort)
        times |= {name: min(seconds, times[name]) for name, seconds in again.items()}
    row: dict[str, Any] = {
        "name": name,
        "ours": times["poolsmith"],
        "over_floor": times["poolsmith"] * floor.passes / times["floor"],
        "peers": (peers := first_times | {peer: times[peer] for peer in raced}),
        "differing": [peer for peer in job.peers if peer not in peers],
    }
    if peer := min(peers, key=peers.__getitem__, default=""):
        row |= {"peer": peer, "theirs": peers[peer], "speedup": peers[peer] / row["ours"]}
    return row


def mean_of(rows: Sequence[Mapping[str, Any]], key: str) -> float | None:
    values = [row[key] for row in rows if key in row]
    return statistics.geometric_mean(values) if values else None


def _as_array(result: Any) -> Array:
    return np.asarray(result.detach() if hasattr(result, "detach") else result)


def _seconds(call: Timed) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
