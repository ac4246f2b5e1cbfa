"""The suites by name, and one run of one of them."""

import json
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from poolsmith import kernels
from poolsmith.bench import machine
from poolsmith.bench.settings import Settings
from poolsmith.bench.tables import Table
from poolsmith.core import checks
from poolsmith.core.atomic import replacing

# Each is a function from Settings to a list of Tables, imported only when its suite is run.
SUITES = {
    "layers": "poolsmith.bench.standings:layers_suite",
    "extra": "poolsmith.bench.standings:extra_suite",
    "wide": "poolsmith.bench.wide:run",
    "signals": "poolsmith.bench.signals:run",
    "arrays": "poolsmith.bench.downsampling:run",
    "regions": "poolsmith.bench.regions:run",
    "windows": "poolsmith.bench.windows:run",
    "scaling": "poolsmith.bench.scaling:run",
    "networks": "poolsmith.bench.networks:run",
    "volumes": "poolsmith.bench.volumes:run",
    "geodata": "poolsmith.bench.geodata:run",
}
_CUDA_SUITES = {
    "layers": "poolsmith.bench.cuda:layers_suite",
    "extra": "poolsmith.bench.cuda:extra_suite",
}
_DEVICES = {"cpu": SUITES, "cuda": _CUDA_SUITES}

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    suite: str
    threads: int
    rounds: int
    date: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    tables: Sequence[Table]

    @property
    def setting(self) -> str:
        """The hardware and the thread count, in one line."""
        cpu, threads = self.hardware, f"{self.threads} thread{'s' * (self.threads > 1)}"
        return (
            f"{threads} on {cpu['cpu']} ({cpu['microarchitecture']}, {cpu['cores']} cores, "
            f"{cpu['vector_bits']}-bit vectors), {cpu['system']}"
        )

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    def save_json(self, path: Path) -> None:
        tables = {table.name: table.as_json() for table in self.tables}
        record = {"version": _FORMAT_VERSION, **vars(self), "tables": tables}
        with replacing(path) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")


def run(suite: str, settings: Settings, device: str = "cpu") -> Outcome:
    offered = _DEVICES[checks.choice("device", device, _DEVICES)]
    name = checks.choice("suite", suite, offered)
    measure: Callable[[Settings], Sequence[Table]] = pkgutil.resolve_name(offered[name])
    with kernels.threading_as(settings.threads):
        tables = measure(settings)
    return Outcome(
        name,
        settings.threads,
        settings.effort.rounds,
        datetime.now(UTC).isoformat(timespec="seconds"),
        machine.hardware(),
        machine.versions(),
        tables,
    )
