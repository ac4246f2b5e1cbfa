"""What is measured inside a fresh process, after its imports: early calls, memory and Ctrl-C."""

import itertools
import signal
import statistics
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith import kernels
from poolsmith.api.operator import describe
from poolsmith.bench.layers import ChannelOrder, Layer
from poolsmith.bench.timing import Timed, repeat
from poolsmith.bench.workload import Workload, channels_first, outputs
from poolsmith.kernels.cpu.runtime.background import background

_EARLY_CALLS = 4
_STEADY_SECONDS = 0.03


def layer_from(fields: dict[str, Any]) -> Layer:
    """A layer that has been through JSON."""
    return replace(Layer(**fields), size=tuple(fields["size"]))


def require_right(layer: Layer, result: object, layout: ChannelOrder) -> None:
    found = [channels_first(np.asarray(array), layout) for array in outputs(result)]
    if fault := Workload(layer).fault(found):
        sys.exit(f"{layer} {fault}")


def later_calls(fields: dict[str, Any], threads: int, seconds: float) -> dict[str, float]:
    """How the calls after the first compare with the steady state, at this size and then another.

    Only the second size starts on the generic kernel, and is specialised in the background.
    """
    ps.set_num_threads(threads)
    layer = layer_from(fields)
    larger = replace(layer, size=tuple(side + (layer.stride or 1) for side in layer.size))
    first, second = (_after_first(sized, seconds) for sized in (layer, larger))
    return {**first, "second": second["ratio"], "stall": max(first["stall"], second["stall"])}


def _after_first(layer: Layer, seconds: float) -> dict[str, float]:
    """The calls go on for `seconds`, and then for as long as the background thread works."""
    call = layer.ordinary_call(*Workload(layer).our_inputs())
    call()
    early = [_seconds(call) for _ in range(_EARLY_CALLS)]
    slowest, deadline = max(early), time.perf_counter() + seconds
    while time.perf_counter() < deadline or background.busy:
        slowest = max(slowest, _seconds(call))
    steady = statistics.median(repeat(call, _STEADY_SECONDS))
    require_right(layer, call(), layer.layout)
    mean = statistics.mean(early)
    return {"steady": steady, "early": mean, "ratio": mean / steady, "stall": slowest - steady}


def resident_bytes(operators: int) -> dict[str, float]:
    """The memory that the process holds before and after calling this many distinct operators."""
    before, start = _resident(), time.perf_counter()
    sides, functions = range(2, 12), (ps.max_pool, ps.avg_pool)
    choices = itertools.product((1, 2), sides, sides, ("float32", "int8", "uint16"), functions)
    for stride, height, width, dtype, function in itertools.islice(choices, operators):
        function(np.ones((1, 4, 40, 40), dtype), (height, width), stride)
    return {"before": before, "after": _resident(), "seconds": time.perf_counter() - start}


def interrupt_delay(text: str, shape: list[int], threads: int, after: float = 0.5) -> float:
    """The seconds from Ctrl-C to KeyboardInterrupt, in a call that would take far longer."""
    ps.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    op, x, sent = ps.parse(text), np.broadcast_to(np.float32(1), shape), []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    # Prepared first, so that it is not the compile that is interrupted.
    run = kernels.prepare(describe(op, x.shape), [x])
    try:
        threading.Timer(after, interrupt).start()
        run(x)
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]
    sys.exit(f"{op} ended before it could be interrupted")


def _seconds(call: Timed) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _resident() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmRSS:")[2].split()[0])
