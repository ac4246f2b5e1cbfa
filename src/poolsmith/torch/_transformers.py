"""Keeping PyTorch's transformers on their fused path under `accelerated()`.

They leave it under any function mode, and then give other values for padded frames. There is no
way to opt out, so their two modules get a `torch` whose one difference is that it overlooks ours.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import activation, transformer

from poolsmith.torch._private import overrides_despite, script_as


@functools.cache
def hide_from_transformers(mode: type) -> None:
    def has_torch_function(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return bool(torch.overrides.has_torch_function(arguments))
        return overrides_despite(mode, arguments)

    script_as(has_torch_function, torch.overrides.has_torch_function)
    overrides = _altered(torch.overrides, has_torch_function=has_torch_function)
    for module in (activation, transformer):
        vars(module)["torch"] = _altered(torch, overrides=overrides)


def _altered(module: ModuleType, **names: object) -> ModuleType:
    altered = ModuleType(f"{__name__}.{module.__name__}")
    vars(altered).update(names, __getattr__=lambda name: getattr(module, name))
    return altered
