"""What a dialect supplies: for each operator, a way from its attributes to a description."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Literal, Self, TypeAlias

from poolsmith.core import checks
from poolsmith.core.dtypes import Array, DType, Shape, element_type, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Operation
from poolsmith.core.pool import Pool, Spec
from poolsmith.core.quant import Quant, Rounding, Ties, check_quant
from poolsmith.core.reductions import least
from poolsmith.dialects.common import Axis

NATIVE = "array"
"""The dialect of poolsmith's own functions."""

Attributes: TypeAlias = dict[str, Any]
Doubts: TypeAlias = dict[Literal["values", "rounding"], str]


class Workspace(int):
    """The bytes that a library asks for. `sufficient` is what it really needs."""

    sufficient: int

    def __new__(cls, reported: int, sufficient: int = 0) -> Self:
        size = super().__new__(cls, reported)
        size.sufficient = sufficient
        return size

    @property
    def reported(self) -> int:
        return int(self)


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
    empty: float | None = None
    """For a caller that wants only the windows: a stand-in for an empty one's undefined result."""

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

    @property
    def least(self) -> float:
        """The value that no maximum is below: -inf, or the lowest integer."""
        return least(self.dtype)

    @property
    def zero(self) -> int:
        """The output's code for 0."""
        return self.output_quant.zero_point if self.output_quant else 0

    @property
    def undefined(self) -> float:
        """What 0 / 0 is stored as."""
        return math.nan if is_float(self.dtype) else self.zero

    def require_equal_quants(self, name: str) -> None:
        if self.input_quant != self.output_quant:
            raise PoolingError(
                f"{name} does not rescale: input_quant={self.input_quant} and "
                f"output_quant={self.output_quant} must be equal"
            )

    def require_symmetric(self, name: str) -> None:
        for quant in (self.input_quant, self.output_quant):
            if quant and quant.zero_point:
                raise PoolingError(f"zero_point={quant.zero_point}: {name} is symmetric, needs 0")

    def unpool_fill(self) -> int:
        """The code of zero, for an operator that moves codes without rescaling them."""
        self.require_equal_quants("unpooling")
        return self.input_quant.zero_point if self.input_quant else 0


@dataclass(frozen=True)
class Definition(ABC):
    """One operator of one dialect. Its fields are that system's attributes and defaults.

    The registry turns lists into tuples; `__post_init__` refuses what is wrong at any shape.
    """

    dialect: ClassVar[str]
    name: ClassVar[str]
    input_names: ClassVar[tuple[str, ...]] = ("x",)
    box_names: ClassVar[tuple[str, ...]] = ()
    """The inputs that hold boxes, which a gradient needs too."""
    channels_last: ClassVar[bool] = False
    """Of the default layout."""
    settles: ClassVar[bool] = False
    """Whether `settled` must be asked at every call."""
    native: ClassVar[bool] = False
    """Whether it is poolsmith's own: it prints without a dialect, and takes any `layout`."""

    @abstractmethod
    def describe(self, call: Call) -> Operation:
        """The operation that these attributes mean for this call."""

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        """The attributes as users give them, with any that text cannot print put another way."""
        return attributes

    @property
    def usual_dtype(self) -> str:
        """The input's type, for a caller that gives only a shape."""
        return "float32"

    @property
    def adapts(self) -> bool:
        """Whether it takes an output size in place of a window."""
        return False

    def outline(self, call: Call) -> Operation:
        """`describe`, for a dialect that refuses to compute what `doubts` lists."""
        return self.describe(call)

    def doubts(self, call: Call) -> Doubts:
        """What is unconfirmed about this call's result. No proof may rest on it."""
        return {}

    def dispute(self, call: Call) -> str | None:
        """How this call's result differs between readers of the same attributes, if it does.

        Such an operator has an attribute `reading`, which picks one of them.
        """
        return None

    def caveats(self, call: Call) -> Iterable[str]:
        """Accidents of the real system that this call could meet, and that are not copied."""
        return ()

    def fault(self, call: Call) -> str | None:
        """What the real system gets wrong in this form of the operator, whatever the data.

        It is not copied, and no translation ends in it.
        """
        return None

    def accidents(self, call: Call) -> tuple[str, ...]:
        """All that is not copied."""
        return (*filter(None, [self.fault(call)]), *self.caveats(call))

    def obstacle(self, call: Call) -> str | None:
        """Why the real system could not build this call, though its meaning is clear.

        It is still computed, but no translation ends in it.
        """
        return None

    def notes(self, call: Call) -> Iterable[tuple[str, str]]:
        """Further facts for `explain`, each with a label."""
        return ()

    def workspace(self, call: Call, alignment: int) -> Workspace | None:
        """The memory that this system asks its caller for, if it asks for any."""
        return None

    def settled(self, inputs: Sequence[Array]) -> tuple["Definition", int]:
        """The operator once these inputs are known, and how many of them hold data."""
        return self, len(inputs)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterable[Attributes]:
        """Attributes that might say `pool` with these axes; the translator checks each.

        There is one for each setting of the flags, in an order that does not depend on `axes`.
        """
        return ()

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: value for f, value in values if f.default is MISSING or value != f.default}
