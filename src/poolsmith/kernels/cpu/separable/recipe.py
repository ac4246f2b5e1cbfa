"""A separable kernel as plain data. It fixes the code; the sizes arrive at run time."""

from typing import NamedTuple

from poolsmith.kernels.codegen.arithmetic import Arithmetic
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Stage


class Recipe(NamedTuple):
    forms: tuple[Form, ...]
    pixel: int
    stages: tuple[Stage, ...]
    arithmetic: Arithmetic
    elements: tuple[Element, ...]
    """Of the input, the output and any indices."""
    scaled: bool
    """Whether a last array holds a factor for each input position along each dimension."""
