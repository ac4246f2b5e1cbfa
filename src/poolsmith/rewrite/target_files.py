"""Target files: those of the package, and a user's own."""

import math
import os
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from poolsmith.core import checks
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.rewrite.steps import OTHER_STEPS, USUAL_STEPS
from poolsmith.rewrite.target import POOL, Condition, Judge, Limit, Target, measures_of

VERSION = 1
FORMATS = ("onnx", "tflite", "paddle")

_COMPILERS = ("rknn", "vela", "qnn")
_FOLDER = Path(__file__).with_name("targets")
_KEYS = (
    "version",
    "name",
    "description",
    "extends",
    "formats",
    "steps",
    "source",
    "judge",
    "step_cost",
    "newest_opset",
    "most_steps",
    "limit",
)
_LIMIT_KEYS = ("step", "measure", "max", "min", "allow", "when", "unless", "source", "confirmed")


def target_names() -> list[str]:
    """The targets that come with the package."""
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_target(target: "str | os.PathLike[str] | Target") -> Target:
    """A target by its name, or by the path of its file."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise PoolingError(f"target={target!r}: must be a target's name or the path of a TOML file")
    if target in target_names():
        return _packaged(_FOLDER / f"{target}.toml")
    path = Path(target)
    if path.suffix.lower() == ".toml" or len(path.parts) > 1 or os.path.isfile(path):  # noqa: PTH113
        return _read(path)
    raise PoolingError(f"{unknown('target', target, target_names())}, or the path of a TOML file")


def for_format(target: Target, model_format: str) -> Target:
    """The target, narrowed to the pools and steps that a model format can spell.

    Lower for this one; check a model's own nodes against the plain target.
    """
    spelling = _packaged(_FOLDER / "formats" / f"{model_format}.toml")
    limits, steps = target.limits + spelling.limits, target.steps & spelling.steps
    return replace(target, limits=limits, steps=steps)


def _read(path: Path) -> Target:
    try:
        return _target(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.stem)
    except OSError as error:
        raise PoolingError(f"cannot read target file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PoolingError(f"target file {path}: is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise PoolingError(f"target file {path}: {error}") from None


_packaged = cache(_read)


def _target(table: dict[str, Any], stem: str) -> Target:
    version = table.get("version")
    if type(version) is not int or version != VERSION:
        found = "is missing" if version is None else f"{version!r} is not supported"
        raise PoolingError(f"version {found}: this poolsmith reads `version = {VERSION}`")
    _known(table, _KEYS)
    base = Target(stem, "", ("onnx", "tflite"), frozenset(USUAL_STEPS), ())
    if "extends" in table:
        base = load_target(checks.choice("target to extend", table["extends"], target_names()))
    limits = []
    for number, entry in enumerate(_typed(table, "limit", list, []), 1):
        try:
            limits.append(_limit(entry, _typed(table, "source", str, "")))
        except PoolingError as error:
            raise PoolingError(f"limit {number}: {error}") from None
    replaced = {_subject(limit) for limit in limits}
    inherited = [limit for limit in base.limits if _subject(limit) not in replaced]
    formats = _typed(table, "formats", list, base.formats)
    steps = _typed(table, "steps", list, base.steps)
    opset = table.get("newest_opset", base.newest_opset)
    most = table.get("most_steps", base.most_steps)
    return Target(
        _typed(table, "name", str, stem),
        _typed(table, "description", str, ""),
        tuple(checks.choice("format", name, FORMATS) for name in formats),
        frozenset(checks.choice("step", name, OTHER_STEPS) for name in steps),
        (*inherited, *limits),
        _judge(_typed(table, "judge", dict, {})) if "judge" in table else base.judge,
        checks.integer("step_cost", table.get("step_cost", base.step_cost), 0),
        None if opset is None else checks.integer("newest_opset", opset, 7),
        None if most is None else checks.integer("most_steps", most),
    )


def _judge(entry: dict[str, Any]) -> Judge:
    _known(entry, ("compiler", "platform", "dtype"))
    if "compiler" not in entry or "platform" not in entry:
        raise PoolingError("judge: needs `compiler` and `platform`")
    dtype = entry.get("dtype")
    return Judge(
        checks.choice("compiler", entry["compiler"], _COMPILERS),
        _typed(entry, "platform", str, ""),
        None if dtype is None else checks.choice("dtype", dtype, ("float16", "int8")),
    )


def _subject(limit: Limit) -> tuple[str, str, frozenset[Condition]]:
    return limit.condition.step, limit.condition.measure, frozenset(limit.when)


def _limit(entry: Any, default_source: str) -> Limit:
    if not isinstance(entry, dict):
        raise PoolingError("must be a table, under [[limit]]")
    _known(entry, _LIMIT_KEYS)
    if "measure" not in entry or sum(key in entry for key in ("max", "min", "allow")) != 1:
        raise PoolingError("needs `measure`, and either `max` or `allow` or `min`")
    source = _typed(entry, "source", str, default_source)
    if not source.strip():
        raise PoolingError("needs a `source`, of its own or at the top of the file")
    bound = entry.get("allow", {key: entry[key] for key in ("min", "max") if key in entry})
    step = checks.choice("step", entry.get("step", POOL), (POOL, *OTHER_STEPS))
    when, unless = (
        tuple(_condition(step, *pair) for pair in _typed(entry, key, dict, {}).items())
        for key in ("when", "unless")
    )
    confirmed = _typed(entry, "confirmed", bool, True)
    return Limit(_condition(step, entry["measure"], bound), source, when, confirmed, unless)


def _condition(step: str, measure: Any, bound: Any) -> Condition:
    """`bound` is a table of `min` and `max`, a value, or a list of values."""
    name = checks.choice("measure", measure, measures_of(step))
    choices = measures_of(step)[name].choices
    if isinstance(bound, dict):
        if choices or not bound or not set(bound) <= {"min", "max"}:
            raise PoolingError(
                f"{name}: only a measure that is a number takes `max` or `min`, and no more"
            )
        ends = {key: checks.integer(key, value, 0) for key, value in bound.items()}
        if ends.get("min", 0) > ends.get("max", math.inf):
            raise PoolingError(f"{name}: `min` is above `max`, so it never holds")
        return Condition(name, ends.get("max"), least=ends.get("min"), step=step)
    values = tuple(bound) if isinstance(bound, list) else (bound,)
    if not values:
        raise PoolingError(f"{name}: the list of values is empty")
    for value in values:
        if not choices:
            checks.integer(name, value, 0)
        elif type(value) is not type(choices[0]) or value not in choices:
            raise unknown(f"value of {name}", value, (str(c).lower() for c in choices))
    return Condition(name, allowed=values, step=step)


def _known(table: dict[str, Any], keys: Iterable[str]) -> None:
    for key in table:
        checks.choice("key", key, keys)


def _typed(table: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if key in table and not isinstance(table[key], kind):
        wanted = {str: "a string", list: "a list", dict: "a table", bool: "true or false"}[kind]
        raise PoolingError(f"{key}={table[key]!r}: must be {wanted}")
    return table.get(key, default)
