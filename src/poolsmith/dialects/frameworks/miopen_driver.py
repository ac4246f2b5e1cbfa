"""The `MIOpenDriver pool` lines that MIOpen logs, in the formats before and since July 2022."""

import math
import re
import shlex
from typing import NamedTuple

import numpy as np

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.dialects.definition import Definition
from poolsmith.dialects.registry import define

_LONGEST_PASTE = 1_000_000
# Of sh, cmd and PowerShell, with the next line's prompt.
_CONTINUATION = re.compile(r"(?:\\|[ \t][\^`])[ \t]*(?:\r?\n(?:>>? )?|\Z)")
_ESCAPE_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_NUMBERED_REDIRECTION = re.compile(r"\s\d(?=[<>])")
_START = re.compile(
    r"MIOpenDriver(?:\.exe)?[\"']?\s+(?=pool\w*(?:\s|$)|(?:\w+|\?{3})\s+-)|^\s*(?=pool\w*\s+-)",
    re.IGNORECASE,
)
_DTYPES = {"pool": "float32", "poolfp16": "float16", "poolbfp16": "bfloat16"}
# For other types the logger prints ??? as the command, after a warning that names the type.
_UNNAMED = "???"
_WARNING = re.compile(r"cmd args logging is not implemented properly for (\w+) data type")
_MODES = {"max": "max", "avg": "average", "avg_in": "average_inclusive"}
_INDEX_MODES = {"0": "mask", "1": "image"}
_INDEX_TYPES = {f"miopenIndexUint{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
# Each flag's letter, long name and default. None marks one that leaves the operator as it is.
_FLAGS = (
    *zip("Zyx", ("win_d", "win_h", "win_w"), "333", strict=True),
    *zip("svu", ("pool_stride_d", "pool_stride_h", "pool_stride_w"), "111", strict=True),
    *zip("opq", ("pad_d", "pad_h", "pad_w"), "000", strict=True),
    ("m", "mode", "max"),
    ("z", "pad_mode", "default"),
    ("M", "index_position", ""),
    ("I", "index_type", ""),
    ("n", "batchsize", "100"),
    ("c", "in_channels", "3"),
    ("D", "in_d", "32"),
    ("H", "in_h", "32"),
    ("W", "in_w", "32"),
    ("d", "spatial_dim", "2"),
    ("", "input", ""),
    ("", "dinput", None),
    ("O", "output", None),
    ("", "doutput", None),
    ("F", "forw", None),
    ("t", "time", None),
    ("i", "iter", None),
    ("V", "verify", None),
    ("w", "wall", None),
    ("P", "print", None),
    ("r", "pad_val", None),
    ("j", "in_data", None),
    ("k", "out_data", None),
    ("l", "dump_root", None),
    ("U", "mt", None),
)
_NAMES = {f"--{name}": name for _, name, _ in _FLAGS} | {f"-{c}": n for c, n, _ in _FLAGS if c}


class DriverLine(NamedTuple):
    definition: Definition
    shape: Shape
    """As NumPy holds the input: channels last for an NHWC tensor."""
    dtype: str | None
    """None if the line does not say."""


def read_driver_line(text: str) -> DriverLine | None:
    """What a pasted line says, or None if the text holds none. The driver's echo may follow it."""
    if len(text) > _LONGEST_PASTE:
        raise PoolingError(
            f"the operator has {len(text):,} characters: the limit is {_LONGEST_PASTE:,}"
        )
    plain = _ESCAPE_CODE.sub("", text.removeprefix("\ufeff"))
    lines = _CONTINUATION.sub(" ", plain).splitlines()
    commands = [_split(start) for start in map(_START.search, lines) if start]
    # A line that starts with # is a comment, unless it is the only one: then that is root's prompt.
    live = [rest for head, rest in commands if not head.lstrip().startswith("#")]
    found = list(map(_read, dict.fromkeys(live or [rest for _, rest in commands])))
    if len(set(found)) > 1:
        raise PoolingError("the text holds several MIOpenDriver lines: give one")
    if found and found[0].dtype is None and len(warned := set(_WARNING.findall(plain))) == 1:
        return found[0]._replace(dtype=warned.pop().replace("double", "float64"))
    return found[0] if found else None


def _split(start: re.Match[str]) -> tuple[str, str]:
    """A line before and after the driver's name. A quote that is open there ends the command."""
    head, rest = start.string[: start.end()], start.string[start.end() :]
    for quote in "\"'":
        if head.count(quote) % 2 and rest.count(quote) % 2:
            rest = rest.rpartition(quote)[0]
    return head, rest


def _words(line: str) -> list[str]:
    """The driver's own arguments, up to a comment, a redirection or another command."""
    lexer = shlex.shlex(
        _NUMBERED_REDIRECTION.sub(" ", line), posix=True, punctuation_chars="();<>|&`"
    )
    lexer.whitespace_split, lexer.whitespace = True, f"{lexer.whitespace}\N{NO-BREAK SPACE}"
    words = []
    try:
        for word in lexer:
            if word and set(word) <= set(lexer.punctuation_chars):
                break
            words.append(word)
    except ValueError as error:
        raise PoolingError(f"cannot read the MIOpenDriver line: {error}") from None
    return words


def _read(line: str) -> DriverLine:
    if _START.search(line.partition("#")[0], 1):
        raise PoolingError("the text holds several MIOpenDriver lines: give one")
    command, *words = _words(line) or [""]
    dtype = None
    if command != _UNNAMED:
        dtype = _DTYPES[checks.choice("MIOpenDriver command", command, _DTYPES)]
    flags = _flags(words)
    shape, layout = _tensor(flags)
    axes = "dhw"[5 - len(shape) :]
    usual = "0" if len(axes) == 2 else "1"
    position = checks.choice("-M", flags["index_position"] or usual, _INDEX_MODES)
    lens = [_number(flags, f"win_{axis}") for axis in axes]
    plane = shape[1:-1] if layout else shape[2:]
    # The logger never prints -I, so the application had whichever type is wide enough.
    places = math.prod(lens if position == "0" else plane)
    fitting = next(
        (name for name, kind in _INDEX_TYPES.items() if np.iinfo(kind).max > places),
        "miopenIndexUint64",
    )
    attributes = {
        "mode": _MODES[checks.choice("-m", flags["mode"], _MODES)],
        "lens": lens,
        "pads": [_number(flags, f"pad_{axis}") for axis in axes],
        "strides": [_number(flags, f"pool_stride_{axis}") for axis in axes],
        "padding_mode": flags["pad_mode"],
        "index_type": _INDEX_TYPES[
            checks.choice("-I", flags["index_type"] or fitting, _INDEX_TYPES)
        ],
        # A logged -M is the application's own setting, though the driver ignores it in 3-D.
        "index_mode": None if position == usual else _INDEX_MODES[position],
        "layout": layout,
    }
    return DriverLine(define("miopen", "Pooling", (), attributes), shape, dtype)


def _flags(words: list[str]) -> dict[str, str]:
    flags = {name: default for _, name, default in _FLAGS if default is not None}
    for at in range(0, len(words), 2):
        if words[at] not in _NAMES:
            raise unknown("MIOpenDriver flag", words[at], _NAMES)
        if at + 1 == len(words) or words[at + 1] in _NAMES:
            raise PoolingError(f"MIOpenDriver flag {words[at]} needs a value")
        flags[_NAMES[words[at]]] = words[at + 1]
    if "x" in flags["in_w"]:  # the newer driver's -W is --input
        flags["input"] = flags["in_w"]
    return flags


def _number(flags: dict[str, str], name: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", flags[name]):
        spellings = " or ".join(flag for flag, meant in _NAMES.items() if meant == name)
        raise PoolingError(f"MIOpenDriver flag {spellings}: {flags[name]!r} is not a whole number")
    return int(flags[name])


def _tensor(flags: dict[str, str]) -> tuple[Shape, str | None]:
    """The input's NumPy shape, and its layout unless that is the default."""
    if not flags["input"]:
        axes = "dhw"[-int(checks.choice("-d", flags["spatial_dim"], "23")) :]
        names = ("batchsize", "in_channels", *(f"in_{axis}" for axis in axes))
        return tuple(_number(flags, name) for name in names), None
    text, _, order = flags["input"].partition(",")
    lengths = _lengths(text, flags["input"])
    first = "NCHW" if len(lengths) == 4 else "NCDHW"
    last = f"N{first[2:]}C"
    if order[:1].isdigit():
        strides = _lengths(order, flags["input"])
        fits = (name for name in (first, last) if _descends(name, first, lengths, strides))
        order = next(fits, order)
    if checks.choice("--input layout", order or first, (first, last)) == first:
        return lengths, None
    return (lengths[0], *lengths[2:], lengths[1]), last


def _lengths(text: str, tensor: str) -> Shape:
    if not re.fullmatch("[0-9]{1,18}(x[0-9]{1,18}){3,4}", text):
        raise PoolingError(
            f"--input {tensor}: needs 4 or 5 lengths, then a layout or as many strides, "
            "such as 32x64x55x55,NHWC"
        )
    return tuple(map(int, text.split("x")))


def _descends(layout: str, letters: str, lengths: Shape, strides: Shape) -> bool:
    """Whether the strides, listed in the order of `letters`, nest the axes as `layout` does."""
    if len(strides) != len(lengths):
        return False
    steps = [strides[axis] for axis in map(letters.index, layout) if lengths[axis] > 1]
    return steps == sorted(steps, reverse=True)
