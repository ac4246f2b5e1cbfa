"""Migrations: all that poolsmith knows of what earlier releases stored.

A reader passes its data through here, and then knows only today's format. `tests/released` holds
files of every version. Targets, chips, RKNPU files and reports are all still at version 1.

    Pickled operator   1  holds a definition, made by `dialects.registry.define`
                       2  holds the definition's names. Neither of these states its version
                       3  an average leaves "same" padding out by default
    NPU program        1  for an idealised chip, whose arithmetic is in `npu.idealised`
                       2  for the real chip, and its tensors have scales
                       3  an average leaves "same" padding out by default
"""

import sys
from dataclasses import astuple
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from poolsmith.core.errors import PoolingError

OPERATOR_VERSION = 3
PROGRAM_VERSION = 3

_Table = dict[str, Any]

# Old pickles name things in these modules that `_moved` finds. Today's hold only public names.
_OLD_MODULES = {
    "poolsmith": ["api.translation"],
    "poolsmith.torch": ["_accelerate", "_cuda_nn", "_export"],
}


def operator_state(state: _Table) -> _Table:
    """A pickled operator's state, as `Operator.__reduce__` writes it today."""
    if "version" not in state:
        named = isinstance(state["_definition"], tuple)
        return _operator_from_2(state if named else _operator_from_1(state))
    if state["version"] != OPERATOR_VERSION:
        raise PoolingError(
            f"the pickled operator has version {state['version']!r}, and this poolsmith reads up "
            f"to {OPERATOR_VERSION}: upgrade it"
        )
    return state


def _operator_from_1(state: _Table) -> _Table:
    old = state["_definition"]
    return state | {"_definition": (old.dialect, old.name, (), old.attributes)}


def _operator_from_2(old: _Table) -> _Table:
    dialect, name, _, attributes = old["_definition"]
    if (dialect, name, attributes.get("padding")) == ("array", "avg_pool", "same"):
        attributes = {"count_include_pad": True} | attributes
    state = {"version": 3, "dialect": dialect, "name": name, "attributes": attributes}
    if "differences" in old:
        quants = [quant and astuple(quant) for quant in (old["input_quant"], old["output_quant"])]
        state["translation"] = old["input_shape"], old["differences"], old["_dtype"].name, *quants
    return state


def program_fields(version: int, fields: _Table) -> _Table:
    """The fields of an NPU program that was saved with this version, as they are today."""
    if version < 2:
        fields = {"rules": "version 1"} | fields
    # The commands fix the results. The operator's text says what to compile again.
    if version < 3 and isinstance(text := fields.get("operator"), str):
        same = text.startswith("avg_pool(") and "padding='same'" in text
        if same and "count_include_pad" not in text:
            fields = fields | {"operator": f"{text.removesuffix(')')}, count_include_pad=True)"}
    return fields


def answer_to_old_names(package: str) -> None:
    """Let pickle find what has moved within a package. Call it once that is imported."""
    for old in _OLD_MODULES[package]:
        module = sys.modules.setdefault(f"{package}.{old}", ModuleType(f"{package}.{old}"))
        vars(module)["__getattr__"] = partial(_moved, old)


def _moved(module: str, name: str) -> Any:
    match module, name:
        case "api.translation", "Translation":
            return import_module("poolsmith.api.operator").Translation
        case "_accelerate", "_new_accelerated":
            return _accelerated
        case "_cuda_nn", _ if name in (nn := import_module("poolsmith.torch.nn")).__all__:
            return type(_accelerated(getattr(nn, name), gpu=True))
        case "_export", "_forward":
            return import_module("poolsmith.torch._export.exportable").call_for_export
    raise AttributeError(name)


def _accelerated(kind: type, gpu: bool = False) -> Any:
    return import_module("poolsmith.torch").accelerate(object.__new__(kind), gpu)
