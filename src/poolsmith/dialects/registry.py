"""Operators by dialect and name."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from poolsmith.core import checks
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.dialects.definition import Definition

# Each is a module of `frameworks` with a tuple OPERATORS, imported on first use.
DIALECTS = (
    "array",
    "torch",
    "onnx",
    "tensorflow",
    "tflite",
    "tosa",
    "paddle",
    "rknpu",
    "miopen",
    "timvx",
    "acl",
    "cvitek",
    "torchvision",
    "ndimage",
)
TRANSLATED = tuple(name for name in DIALECTS if name not in ("torchvision", "ndimage"))
"""Those in which a network's pool can be said."""
_DEEPEST = 8
_MOST_BITS = 1024  # a float's range; Python refuses to print much longer numbers


def operators(dialect: str) -> dict[str, type[Definition]]:
    name = checks.choice("dialect", dialect, DIALECTS)
    module = importlib.import_module(f"poolsmith.dialects.frameworks.{name}")
    return {definition.name: definition for definition in module.OPERATORS}


def define(
    dialect: str, name: str, args: Sequence[Any], attributes: Mapping[str, Any]
) -> Definition:
    """An operator's definition, from attributes given by position and by name."""
    available = operators(dialect)
    definition = available[checks.choice(f"{dialect} operator", name, available)]
    known = {field.name: field for field in fields(definition)}
    positional = [key for key, field in known.items() if not field.kw_only]
    if len(args) > len(positional):
        raise PoolingError(
            f"{name} takes {len(positional)} attributes by position "
            f"({', '.join(positional)}), but {len(args)} were given"
        )
    given = dict(zip(positional, args, strict=False))
    for key, value in attributes.items():
        if key not in known:
            raise unknown(f"{name} attribute", key, known)
        if key in given:
            raise PoolingError(f"{name}: attribute {key} is given twice")
        given[key] = value
    if missing := [key for key, f in known.items() if f.default is MISSING and key not in given]:
        raise PoolingError(f"{name} needs the attribute {' and '.join(missing)}")
    given = definition.as_literals(given)
    return definition(**{key: _plain(key, value) for key, value in given.items()})


def _plain(name: str, value: Any, depth: int = 0) -> Any:
    """The value as hashable Python literals, so that it can be cached, printed and parsed."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number)):
        return np.dtype(value).name
    # NumPy's and PyTorch's arrays and scalars.
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, bytes):  # as ONNX stores its strings
        value = value.decode(errors="replace")
    if checks.is_sequence(value):
        if depth == _DEEPEST:
            raise PoolingError(f"{name}: lists may nest at most {_DEEPEST} deep")
        return tuple(_plain(name, entry, depth + 1) for entry in value)
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise PoolingError(f"{name} has {value.bit_length():,} bits: far too large")
    if value != value:
        raise PoolingError(f"{name}={value!r}: must not be NaN")
    # An enumeration's member would print as its name.
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if value is None or isinstance(value, str):
        return None if value is None else str.__str__(value)
    kind_name = type(value).__name__
    raise PoolingError(f"{name} is a {kind_name}: must be a number, a string or a sequence of them")
