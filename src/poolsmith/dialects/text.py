"""Operators as the text that the command line takes."""

import ast
import math
import reprlib
from typing import Any

from poolsmith.core.errors import PoolingError
from poolsmith.dialects.definition import NATIVE, Definition
from poolsmith.dialects.frameworks.miopen_driver import read_driver_line
from poolsmith.dialects.registry import define

LONGEST_TEXT = 100_000

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_FORM = "write one call, such as max_pool(3, stride=2) or onnx.MaxPool(kernel_shape=[3, 3])"


def to_text(definition: Definition) -> str:
    attributes = definition.attributes
    leading = []
    name = f"{definition.dialect}.{definition.name}"
    if definition.native:
        name = definition.name
        leading = [
            attributes.pop(key)
            for key in ("p", "q", "kernel", "weights", "size")
            if key in attributes
        ]
    named = [f"{key}={_literal(value)}" for key, value in attributes.items()]
    return f"{name}({', '.join([*map(_literal, leading), *named])})"


def from_text(text: str) -> Definition:
    """Read a call whose arguments are literals, or a MIOpenDriver line. Nothing is evaluated."""
    if isinstance(text, str) and (line := read_driver_line(text)):
        return line.definition
    if isinstance(text, str) and len(text) > LONGEST_TEXT:
        raise PoolingError(
            f"the operator has {len(text):,} characters: the limit is {LONGEST_TEXT:,}"
        )
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):
        raise PoolingError(f"cannot read the operator {_brief.repr(text)}: {_FORM}") from None
    if not isinstance(call, ast.Call):
        call = ast.Call(call, [], [])
    match call.func:
        case ast.Name(id=name):
            dialect = NATIVE
        case ast.Attribute(value=ast.Name(id=dialect), attr=name):
            pass
        case _:
            raise PoolingError(f"cannot read the operator {_brief.repr(text)}: {_FORM}")
    attributes = {str(keyword.arg): _value(keyword.value, text) for keyword in call.keywords}
    if len(attributes) < len(call.keywords):
        raise PoolingError(f"the operator {_brief.repr(text)} gives an attribute twice")
    return define(dialect, name, [_value(arg, text) for arg in call.args], attributes)


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    # inf is a name, not a literal.
    return repr(value).replace("inf", "1e999") if isinstance(value, float) else repr(value)


def _value(node: ast.expr, text: str) -> Any:
    match node:
        case ast.Name(id="nan" | "NaN"):
            return math.nan
        case ast.Name(id="inf"):
            return math.inf
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -math.inf
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError, RecursionError):
        source = _brief.repr(ast.get_source_segment(text.strip(), node))
        raise PoolingError(
            f"{source} is not a literal: use numbers, lists and quoted strings"
        ) from None
