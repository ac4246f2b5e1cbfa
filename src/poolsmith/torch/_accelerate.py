"""Moving an existing model, or existing code, onto the kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from poolsmith.torch import functional, nn

_Model = TypeVar("_Model", bound=Module)

_CLASSES: dict[type[Module], type[Module]] = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__
}


def _names() -> dict[Callable[..., Any], tuple[str, dict[str, bool]]]:
    names: dict[Callable[..., Any], tuple[str, dict[str, bool]]] = {}
    for name in functional.__all__:
        names[getattr(torch.nn.functional, name)] = name, {}
        if with_indices := getattr(torch.nn.functional, f"{name}_with_indices", None):
            names[with_indices] = name, {"return_indices": True}
        if name.startswith("max_pool"):
            names[getattr(torch, name)] = name, {}
    return names


BUILTINS = _names()
"""Each of PyTorch's pooling functions: its name in `functional`, and the keywords it implies."""


def accelerate(model: _Model) -> _Model:
    """`model = accelerate(model)`: run its pooling modules on poolsmith's kernels.

    The modules change class in place, so hooks, buffers and other references to them stay good.
    A module with a `forward` of its own is left as it is.
    """
    check_model(model)
    for module in model.modules():
        if "forward" not in vars(module):
            module.__class__ = _accelerated_class(type(module))
    return model


def accelerated() -> AbstractContextManager[Any]:
    """`with accelerated(): ...`: run this thread's `torch.nn.functional` pools on the kernels."""
    return _Accelerated()


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}: it must be a torch.nn.Module")


class _Accelerated(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in BUILTINS:
            return func(*args, **(kwargs or {}))
        name, implied = BUILTINS[func]
        return getattr(functional, name)(*args, **{**(kwargs or {}), **implied})


def _accelerated_class(kind: type[Module]) -> type[Module]:
    for builtin, ours in _CLASSES.items():
        if issubclass(kind, builtin) and kind.forward is builtin.forward:
            return ours if kind is builtin else _subclass(kind, ours)
    return kind


@functools.cache
def _subclass(kind: type[Module], ours: type[Module]) -> type[Module]:
    """A user's subclass with our `forward`. It has no importable name, so it pickles by recipe."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _new_accelerated, (kind,), module.__getstate__()

    return type(kind.__name__, (kind,), {"forward": ours.forward, "__reduce_ex__": reduce})


def _new_accelerated(kind: type[Module]) -> Module:
    return object.__new__(_accelerated_class(kind))
