"""A pooling node as every file format reports it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape, element_type, finite_range
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.quant import Quant
from poolsmith.core.windows import sliding
from poolsmith.dialects.definition import NATIVE, Call, Definition
from poolsmith.dialects.registry import define
from poolsmith.rewrite import Graph, Written

DynamicShape: TypeAlias = tuple[int | None, ...]
"""A shape in which None is a dynamic length."""

ShapeRequest: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]] | None


FOLDED_PAD = "folded pad"
"""Among a graph's rules, it says that the graph also stands for the Pad ahead of its node."""

FIXED_POINT_ERROR = 0.75
"""In steps: a multiplier and a shift each round once."""


@dataclass(frozen=True, eq=False)
class PoolNode:
    """One pooling node: its dialect's operator, and the tensor that it reads."""

    name: str
    scope: str
    """The subgraph or function that holds it; empty for the main graph."""
    dialect: str
    operator: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    shape: DynamicShape | None = None
    dtype: str | None = None
    input_quant: Quant | None = None
    output_quant: Quant | None = None
    return_indices: bool = False
    unreadable: str | None = None
    """Why its meaning cannot be stated, if so."""
    written: Written = Written()  # noqa: RUF009 - frozen
    unpools: bool = False
    is_global: bool = False
    """The file states no window: each is a whole axis, or one cell."""
    stored_as: str | None = None
    """The file's own name for the operator, if that is not `operator`."""
    channels_last: bool = False
    """Whether the input has its channels last, though the dialect takes them first."""
    dropped_axes: tuple[int, ...] = ()
    """The axes of length 1 that the node's output leaves out."""
    rounds_apart: bool = False
    """Whether it rounds and rescales by fixed-point arithmetic of its own.

    `describe` then gives the exact pool in the input's scale, and the result is within
    `FIXED_POINT_ERROR` of that, rescaled.
    """
    folded: "PoolNode | None" = None
    """The same pool of what a Pad ahead of it reads, with that padding as its own."""
    after_infinity: bool = False
    """Whether that Pad's value is infinite, for which no calibration finds a scale."""

    @property
    def path(self) -> str:
        return f"{self.scope}/{self.name}" if self.scope else self.name

    @cached_property
    def kind(self) -> str:
        """Equal for nodes that differ only in their names."""
        return repr(replace(self, name="", scope=""))

    def as_written(self) -> Written:
        """`written`, with what every format states alike."""
        quants = (self.input_quant, self.output_quant)
        zeros = tuple(quant.zero_point for quant in quants if quant)
        return replace(
            self.written, dynamic=frozenset(self.dynamic_axes), zero_points=zeros or None
        )

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape or ()) if length is None]

    @property
    def definition(self) -> Definition:
        return define(self.dialect, self.operator, (), self.attributes)

    @property
    def quants(self) -> tuple[Quant | None, Quant | None]:
        """The scales of the described pool. A minimum is the maximum of the negated cells."""
        pair = self.input_quant, self.output_quant
        if not (self.written.minimum and pair[0] and pair[1] and self.dtype):
            return pair
        ends = sum(map(int, finite_range(element_type(self.dtype))))
        source, result = (Quant(q.scale, ends - q.zero_point) for q in (pair[0], pair[1]))
        return source, result

    def rewritten_as(self, graph: Graph) -> "PoolNode":
        """The pool that one of this node's rewrites computes."""
        if self.folded and FOLDED_PAD in graph.rules:
            return replace(self.folded, name=self.name, scope=self.scope)
        return self

    def call(self, shape: Shape) -> Call:
        source, result = self.quants
        return Call.checked(
            (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape,
            self.dtype,
            return_indices=self.return_indices,
            input_quant=source,
            output_quant=source if self.rounds_apart else result,
        )

    def describe(self, shape: Shape, empty: float | None = None) -> Pool:
        """What the node computes on an input of this shape. See `Call.empty` for `empty`."""
        pool = self.definition.describe(replace(self.call(shape), empty=empty))
        assert isinstance(pool, Pool)
        if self.channels_last:
            pool = replace(pool, shape=tuple(shape), axes=tuple(range(1, len(shape) - 1)))
        if self.is_global:
            # Such a node has no stride for a limit to object to.
            pool = replace(pool, windows=tuple(sliding(w.size, w.longest) for w in pool.windows))
        if self.return_indices and pool.numbering is None:
            return replace(pool, numbering=Numbering())
        return pool


def as_reduction(
    node: PoolNode, kind: str, axes: Collection[int], keeps: bool, *, channels_last: bool
) -> PoolNode:
    """The node as the "max", "min" or "avg" of spatial axes or the channels, kept or dropped."""
    minimum, kind = kind == "min", kind.replace("min", "max")
    rank = len(node.shape or ())
    letters = "DHW"[5 - rank :]
    spatial = range(1, rank - 1) if channels_last else range(2, rank)
    operator = f"global_{kind}_pool"
    attributes: dict[str, Any] = {"layout": f"N{letters}C" if channels_last else f"NC{letters}"}
    if across := not set(axes) <= set(spatial):
        attributes = {"axis": min(axes)}
    elif len(axes) < len(spatial):
        operator = f"adaptive_{kind}_pool"
        attributes["size"] = [1 if axis in axes else None for axis in spatial]
    return replace(
        node,
        dialect=NATIVE,
        operator=operator,
        attributes=attributes,
        written=replace(node.written, as_reduction=True, across_channels=across, minimum=minimum),
        is_global=True,
        stored_as=node.operator,
        dropped_axes=() if keeps else tuple(sorted(axes)),
    )


def sizes(lengths: Sequence[Any]) -> DynamicShape:
    """Lengths as a file stores them: a negative one, or a name, is dynamic."""
    return tuple(n if isinstance(n, int) and n >= 0 else None for n in lengths)


def show_sizes(shape: Sequence[int | None]) -> str:
    return ",".join("?" if length is None else str(length) for length in shape)


def fixed_inputs(
    request: ShapeRequest, inputs: Mapping[str, DynamicShape | None]
) -> dict[str, Shape]:
    """The inputs whose shapes `request` changes, given the shapes that the model declares."""
    if request is None:
        return {}
    if not isinstance(request, Mapping):
        request = {_input_for(checks.shape_of(request), inputs): request}
    fixed = {}
    for name, lengths in request.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        shape, declared = checks.integers("shape", checks.shape_of(lengths)), inputs[name]
        if declared is not None and not compatible(declared, shape):
            raise PoolingError(
                f"shape {show_sizes(shape)} does not fit the input {name!r}, which is "
                f"{show_sizes(declared)}: only dynamic lengths can be set"
            )
        if shape != declared:
            fixed[name] = shape
    return fixed


def _input_for(shape: Shape, inputs: Mapping[str, DynamicShape | None]) -> str:
    fitting = [name for name, known in inputs.items() if known is None or compatible(known, shape)]
    names = [name for name in fitting if inputs[name] != shape] or fitting[:1] or list(inputs)
    if len(names) != 1:
        raise PoolingError(
            f"shape {show_sizes(shape)}: say which input it is for, as in "
            f"--shape NAME={show_sizes(shape)}; the inputs are {', '.join(inputs) or 'none'}"
        )
    return names[0]


def compatible(first: DynamicShape, second: DynamicShape) -> bool:
    """Whether one array could have both shapes."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into one refusal."""
    try:
        yield
    except PoolingError:
        raise
    except OSError as error:
        raise PoolingError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:
        detail = str(error).partition("\n")[0][:120]
        raise PoolingError(
            f"cannot read {path} as {kind}: it is truncated, damaged or another kind of file "
            f"({type(error).__name__}: {detail})"
        ) from error


class FreshNames:
    """Hands out names that nothing in a model has yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._next: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] += 1
            name = f"{wanted}_{self._next[wanted]}"
        self._taken.add(name)
        return name
