"""The `array` dialect's operator for a function's arguments, found quickly when they repeat."""

import marshal
from collections.abc import Hashable
from typing import Any

from numpy import ndarray

from poolsmith.api import intake
from poolsmith.api.operator import Operator
from poolsmith.core.cache import BoundedCache
from poolsmith.dialects.registry import define, operators

operators("array")  # loaded with the package, so that a first call need not wait for it

_operators: BoundedCache[tuple[str, Hashable], Operator] = BoundedCache(1024)


def array_operator(
    name: str, names: str, values: tuple[Any, ...], dialect: str = "array"
) -> Operator:
    """`names` are those of the attributes, with spaces between. A dict would be slower.

    A tiny pool spends much of its time here. `marshal` is the quickest key that takes lists, and
    tells 2 from 2.0 and 1 from True inside them.
    """
    try:
        return _operators[name, marshal.dumps(values, 2)]
    except (KeyError, ValueError):
        pass
    # It takes no dtype, and would take NumPy's numbers for mere bytes.
    key = name, marshal.dumps(values, 2) if _is_literal(values) else _in_full(values)
    if (op := _operators.get(key)) is None:
        attributes = dict(zip(names.split(), map(intake.type_name, values), strict=True))
        op = _operators.add(key, Operator(define(dialect, name, (), attributes)))
    return op


def _in_full(value: Any) -> Hashable:
    """An array's own `repr` rounds its numbers, and leaves some out."""
    if type(value) in (tuple, list):
        return tuple(map(_in_full, value))
    if isinstance(value, ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    return type(value).__name__, repr(value.tolist() if hasattr(type(value), "tolist") else value)


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, bool, float, str)
