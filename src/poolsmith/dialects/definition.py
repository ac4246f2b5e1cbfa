"""What a dialect supplies: for each operator, a way from its attributes to a description."""

from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

from poolsmith.core import checks
from poolsmith.core.dtypes import DType, Shape, element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Operation
from poolsmith.core.pool import Spec
from poolsmith.core.quant import Quant, Rounding, Ties, check_quant


@dataclass(frozen=True)
class Call:
    """What is known only when an operator is called."""

    shape: Shape
    dtype: DType
    """Both of the first input."""
    others: tuple[Spec, ...] = ()
    """The further inputs; empty when only the first input's shape is known."""
    return_indices: bool = False
    input_quant: Quant | None = None
    output_quant: Quant | None = None

    @classmethod
    def checked(
        cls,
        shape: Any,
        dtype: Any = "float32",
        *,
        others: tuple[Spec, ...] = (),
        return_indices: Any = False,
        input_quant: Quant | None = None,
        output_quant: Quant | None = None,
    ) -> "Call":
        """A call from a user's values. The output's quantisation defaults to the input's."""
        element = element_type(dtype)
        if input_quant is not None:
            output_quant = input_quant if output_quant is None else output_quant
            check_quant("input_quant", input_quant, element)
            check_quant("output_quant", output_quant, element)
        elif output_quant is not None:
            raise PoolingError("output_quant was given without input_quant: give both")
        indices = checks.flag("return_indices", return_indices)
        return cls(checks.shape_of(shape), element, others, indices, input_quant, output_quant)

    def rounding(self, ties: Ties) -> Rounding:
        return Rounding.between(self.input_quant, self.output_quant, ties)

    def index_type(self) -> DType:
        """The type of an unpooling's second input, which may be any integer type."""
        dtype = self.others[0].dtype if self.others else element_type("int64")
        if dtype.kind not in "iu":
            raise PoolingError(f"indices has dtype {dtype}: must be an integer type")
        return dtype

    def unpool_fill(self) -> int:
        """The code of zero, for an operator that moves codes without rescaling them."""
        if self.input_quant != self.output_quant:
            raise PoolingError(
                f"unpooling does not rescale: input_quant={self.input_quant} and "
                f"output_quant={self.output_quant} must be equal"
            )
        return self.input_quant.zero_point if self.input_quant else 0


@dataclass(frozen=True)
class Definition(ABC):
    """One operator of one dialect. Its fields are that system's attributes and defaults.

    The registry turns lists into tuples; `__post_init__` refuses what is wrong at any shape.
    """

    dialect: ClassVar[str]
    name: ClassVar[str]
    input_names: ClassVar[tuple[str, ...]] = ("x",)

    @abstractmethod
    def describe(self, call: Call) -> Operation:
        """The operation that these attributes mean for this call."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: value for f, value in values if f.default is MISSING or value != f.default}
