"""Moving an existing model, or existing code, onto the kernels."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from poolsmith.torch import _composites, _gpu, functional, nn
from poolsmith.torch._interception import EVERY_POOL
from poolsmith.torch._ops import regions
from poolsmith.torch._private import (
    OPERATOR_TYPES,
    context_decorator,
    has_saved_tensor_hooks,
    script_as,
)
from poolsmith.torch._transformers import hide_from_transformers

_Model = TypeVar("_Model", bound=Module)
_Function = TypeVar("_Function", bound=Callable[..., Any])

_CLASSES: dict[type[Module], type[Module]] = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__
}


def accelerate(model: _Model, gpu: bool = False) -> _Model:
    """`model = accelerate(model)`: run its pooling modules on poolsmith's kernels.

    The modules change class in place, so hooks, buffers and other references to them stay good.
    A module with a `forward` of its own is left as it is. CUDA tensors go to PyTorch, unless `gpu`.
    """
    check_model(model)
    # A module that is being unpickled has no state yet.
    for module in model.modules() if vars(model) else [model]:
        kind = _accelerated_class(type(module), gpu)
        if kind is not type(module) and "forward" not in vars(module):
            module.__class__ = kind
    return model


class _Accelerating(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if func in _OURS:
            if not _may_be_replayed():
                return _OURS[func](*args, **keywords)
        elif isinstance(func, OPERATOR_TYPES) and not (keywords or _may_be_replayed()):
            name = regions.torchvision_name(func)
            return regions.in_place_of(name, *args) if name else func(*args)
        return func(*args, **keywords)

    def __call__(self, function: _Function) -> _Function:
        return context_decorator(accelerated, function)  # type: ignore[no-any-return, no-untyped-call]


def accelerated() -> _Accelerating:
    """`with accelerated(): ...`, or `@accelerated()`: run this thread's pools on the kernels."""
    if not torch.compiler.is_compiling():
        hide_from_transformers(_Accelerating)
    return _Accelerating()


def _spelt(name: str, implied: dict[str, bool], is_operator: bool) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(functional, name)

    def call(*args: Any, **keywords: Any) -> Any:
        given = {"input" if key == "self" else key: value for key, value in keywords.items()}
        return function(*args, **(given | implied))

    return call if implied or is_operator else function


_OURS: dict[Any, Callable[..., Any]] = {
    **{f: _spelt(*named, isinstance(f, OPERATOR_TYPES)) for f, named in EVERY_POOL.items()},
    **{f: functools.partial(_composites.mean_or, f) for f in (torch.mean, torch.Tensor.mean)},
    torch.nn.functional.interpolate: _composites.interpolate,
    torch.nn.functional.local_response_norm: _composites.local_response_norm,
}


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}: it must be a torch.nn.Module")


def _may_be_replayed() -> bool:
    """Checkpointing hooks what a call saves, and wants the same again when it repeats the call.

    It does that during `backward`, where no function mode is on, so with PyTorch's own pool.
    """
    return not torch.compiler.is_compiling() and has_saved_tensor_hooks()


def _accelerated_class(kind: type[Module], gpu: bool) -> type[Module]:
    kind = cast(type[Module], vars(kind).get("_made_from", kind))
    for builtin, ours in _CLASSES.items():
        if issubclass(kind, builtin) and kind.forward in (builtin.forward, ours.forward):
            base = ours if kind is builtin else kind
            forward = _gpu.FORWARDS[ours] if gpu else ours.forward
            return base if base.forward is forward else _subclass(base, forward, gpu)  # type: ignore[arg-type]
    # A model that holds torchvision's modules has imported them.
    others = _torchvision_forwards() if "torchvision.ops" in sys.modules else {}
    for builtin, forward in (_composites.FORWARDS | others).items():
        if issubclass(kind, builtin) and kind.forward is builtin.forward:
            return _subclass(kind, forward, gpu)  # type: ignore[arg-type]
    return kind


@functools.cache
def _torchvision_forwards() -> dict[type[Module], Callable[..., Any]]:
    ops = sys.modules["torchvision.ops"]
    names = {name: _intercepted(getattr(ops, name)) for name in ("roi_align", "roi_pool")}
    names["_multiscale_roi_align"] = _intercepted(ops.poolers._multiscale_roi_align)
    kinds = ops.RoIAlign, ops.RoIPool, ops.MultiScaleRoIAlign
    return {kind: nn.rebound(kind.forward, **names) for kind in kinds}


def _intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        with accelerated():
            return function(*args, **keywords)

    script_as(call, function)
    return call


@functools.cache
def _subclass(kind: type[Module], forward: Callable[..., Any], gpu: bool) -> type[Module]:
    """`kind` with another `forward`. It has no name to import, so a pickle calls `accelerate`."""

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return accelerate, (CallOnLoad(object.__new__, kind), gpu), module.__getstate__()

    def shallow_copy(module: Any) -> Any:  # `copy.copy` would not make that first call
        twin = object.__new__(type(module))
        twin.__setstate__(module.__getstate__())
        return twin

    members = {"forward": forward, "__reduce_ex__": reduce, "__copy__": shallow_copy}
    return type(kind.__name__, (kind,), members | {"_made_from": kind})


class CallOnLoad:
    """In a pickle or a deep copy, this becomes `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
