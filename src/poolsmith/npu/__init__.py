"""Pooling tiled into a scratchpad NPU's local memory, and a simulator that checks the program.

The commands are poolsmith's own format: they are no vendor's binary, and have not run on silicon.
"""

from poolsmith.npu.compiler import compile
from poolsmith.npu.legality import SimulationError
from poolsmith.npu.program import Program, load

__all__ = ["Program", "SimulationError", "compile", "load"]
