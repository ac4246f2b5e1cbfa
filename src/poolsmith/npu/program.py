"""A compiled program: run it in the simulator, list it, save it and load it again."""

import json
import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from poolsmith import stored
from poolsmith.api import intake
from poolsmith.core.atomic import replacing
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec, check_specs
from poolsmith.npu import cost, records
from poolsmith.npu.chip import Chip
from poolsmith.npu.commands import Command, Pair, Tensor, Transfer, Wait
from poolsmith.npu.cvitek import container
from poolsmith.npu.plan import Buffer
from poolsmith.npu.simulator import RULES, Simulator


@dataclass(frozen=True)
class Program:
    """Commands for one chip, and where their arrays lie. `print` gives the listing."""

    operator: str
    chip: Chip
    inputs: tuple[Tensor, ...]
    output: Tensor
    commands: tuple[Command, ...] = field(repr=False)
    buffers: tuple[Buffer, ...] = field(default=(), repr=False)
    halos: tuple[tuple[Pair, ...], ...] = field(default=(), repr=False)
    """Along the batch, the channels and each pooled axis: the input's run in each tile."""
    bands: int = field(default=1, repr=False)
    """If more than 1, `halos` tile the first bands: by planes, bands and a band's pooled axes."""
    other_tiles: int = field(default=0, repr=False)
    """With bands, the tiles of the other samples and of the edges."""
    minimum_dma_bytes: int = 0
    """Each needed input byte, and each output byte, once."""
    max_error: int = 0
    """No output is more steps than this from the reference's.

    A step is one code for int8, and for bfloat16 1/128 of the pool of the input's magnitudes.
    bfloat16 inputs must be finite and not subnormal.
    """
    rules: Literal["chip", "version 1"] = field(default="chip", repr=False)
    format: Literal["poolsmith.npu"] = field(default="poolsmith.npu", repr=False)

    def run(self, *inputs: Any) -> Any:
        """Execute the commands in the simulator."""
        names = [tensor.name for tensor in self.inputs]
        if len(inputs) != len(names):
            raise PoolingError(
                f"the program needs {' and '.join(names)}, and was given {len(inputs)} input(s)"
            )
        arrays = list(map(intake.as_array, inputs, names))
        found = [Spec(array.shape, array.dtype) for array in arrays]
        check_specs(names, found, [tensor.spec for tensor in self.inputs])
        return intake.like(inputs[0] if inputs else None, self._simulate(arrays))

    @property
    def tiles(self) -> int:
        return math.prod(map(len, self.halos)) + self.other_tiles if self.halos else 0

    @cached_property
    def instructions(self) -> int:
        """The commands that the chip executes. A wait is only a field of the next ones."""
        return sum(not isinstance(command, Wait) for command in self.commands)

    @property
    def double_buffered(self) -> bool:
        return any(buffer.name == "output[1]" for buffer in self.buffers)

    @property
    def peak_bytes_per_lane(self) -> int:
        return max((buffer.address + buffer.size for buffer in self.buffers), default=0)

    @cached_property
    def dma_bytes(self) -> int:
        return sum(c.local.nbytes for c in self.commands if isinstance(c, Transfer))

    @cached_property
    def cycles(self) -> int:
        """By the cost model; not a measurement."""
        return max((event.stop for event in cost.timeline(self.commands, self.chip)), default=0)

    def __str__(self) -> str:
        head = [f"{self.operator} on {self.chip.name}"]
        for tensor in (*self.inputs, self.output):
            head.append(
                f"G{tensor.address:#010x} {tensor.name}: {tensor.dtype}{list(tensor.shape)}"
            )
        head += [f"L{b.address:#06x} {b.name}: {b.size} bytes a lane" for b in self.buffers]
        body = (f"{number:5} {command}" for number, command in enumerate(self.commands, 1))
        return "\n".join([*(f"# {line}" for line in head), *body])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model for the vendor's runtime if the name ends in .cvimodel, or else JSON."""
        data = (
            self._as_model() if Path(path).suffix.lower() == container.SUFFIX else self._as_json()
        )
        with replacing(path) as partial:
            partial.write_bytes(data)

    def _simulate(self, arrays: list[Array], dry: bool = False) -> Array:
        """A dry run makes every check, and computes nothing."""
        rules = RULES[self.rules]._replace(result=lambda *_: 0) if dry else RULES[self.rules]
        size = max(0, *(tensor.end for tensor in (*self.inputs, self.output)))
        try:
            simulator = Simulator(self.chip, size, rules)
        except (MemoryError, ValueError):
            raise PoolingError(f"cannot allocate {size} bytes of global memory") from None
        for tensor, array in zip(self.inputs, arrays, strict=True):
            simulator.write(tensor.address, array.astype(tensor.spec.dtype, copy=False))
        simulator.execute(self.commands)
        return simulator.read(self.output.address, *self.output.spec)

    def _as_json(self) -> bytes:
        """Versioned, with the chip, and one command a line."""
        table = {"version": stored.PROGRAM_VERSION} | records.encode(self)
        commands = ",\n".join(map(json.dumps, table.pop("commands")))
        head = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in table.items())
        return f'{{\n{head}"commands": [\n{commands}\n]}}\n'.encode()

    def _as_model(self) -> bytes:
        if self.rules != "chip":
            raise PoolingError(
                f"this program was saved as version 1, for an idealised chip: to write a "
                f"{container.SUFFIX}, compile {self.operator} again"
            )
        tensors = (*self.inputs, self.output)
        container.check_storable(self.chip, tensors)
        # The commands may have been edited, and the chip reports no fault.
        self._simulate([np.zeros(*tensor.spec) for tensor in self.inputs], dry=True)
        return container.model_file(self.operator, self.chip, tensors, self.commands)


def load(path: str | os.PathLike[str]) -> Program:
    """A program that `Program.save` wrote as JSON. Its commands are checked when they run."""
    try:
        data = Path(path).read_bytes()
        if data.startswith(container.MAGIC):
            raise PoolingError("it is a model for the vendor's runtime, and only JSON loads again")
        table = json.loads(data)
        fields = records.without_version(table, *range(1, stored.PROGRAM_VERSION + 1))
        return records.decode(Program, stored.program_fields(table["version"], fields))
    except OSError as error:
        raise PoolingError(f"cannot read the program {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise PoolingError(f"program {path}: {error}") from None
