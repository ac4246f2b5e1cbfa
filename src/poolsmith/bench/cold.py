"""Calls timed in a fresh process, which runs this file as a script.

Whatever the script imports at the top is left out of its times, so that is the standard library
alone.
"""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from poolsmith.bench.layers import Layer


def from_cold(library: str, layers: "Sequence[Layer]", threads: int) -> dict[str, float]:
    """The seconds to `import` "poolsmith" or "torch", and those of its `calls`, one a layer."""
    from poolsmith.bench.settings import WrongValuesError

    job = {"library": library, "layers": list(map(asdict, layers)), "threads": threads}
    child = subprocess.run(
        [sys.executable, "-P", __file__], input=json.dumps(job), capture_output=True, text=True
    )
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise WrongValuesError(f"{layers[0]}: {library} failed in a fresh process: {reason}")
    return dict(json.loads(child.stdout))


def _measure(library: str, layers: list[dict[str, Any]], threads: int) -> dict[str, float]:
    import numpy as np  # a user has it already, having an array

    start = time.perf_counter()
    module = importlib.import_module(library)
    imported = time.perf_counter() - start
    module.set_num_threads(threads)

    from poolsmith.bench.layers import Layer
    from poolsmith.bench.workload import Workload, channels_first, outputs, random_array, stored

    calls = 0.0
    for fields in layers:
        layer = replace(Layer(**fields), size=tuple(fields["size"]))
        # Not a Workload's input, though equal to it: making one would warm poolsmith's caches.
        x = random_array(np.random.default_rng(0), layer.shape, layer.dtype)
        x = np.ascontiguousarray(stored(x, layer.layout))
        if library == "torch":
            from poolsmith.bench.peers.pytorch import eager_call

            call = eager_call(layer, [module.from_numpy(channels_first(x, layer.layout))], [])
        else:
            call = layer.ordinary_call(x)
        start = time.perf_counter()
        result = call()
        calls += time.perf_counter() - start
    layout = "first" if library == "torch" else layer.layout
    found = [channels_first(np.asarray(array), layout) for array in outputs(result)]
    if fault := Workload(layer).fault(found):
        sys.exit(f"it {fault}")
    return {"import": imported, "calls": calls}


if __name__ == "__main__":
    print(json.dumps(_measure(**json.load(sys.stdin))))
