"""PyTorch's functions that hold a pool under another name, with that pool on the kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from poolsmith.torch import _interception, functional, nn
from poolsmith.torch._ops import arguments, worth
from poolsmith.torch._private import is_tracing, script_as

_norm = nn.rebound(
    torch.nn.functional.local_response_norm,
    avg_pool2d=functional.avg_pool2d,
    avg_pool3d=functional.avg_pool3d,
)


def local_response_norm(input: Tensor, *args: Any, **keywords: Any) -> Any:
    # Our own backend finds PyTorch's function in the graph.
    function = _norm if not arguments.backend() else torch.nn.functional.local_response_norm
    return function(input, *args, **keywords)


def interpolate(*args: Any, **keywords: Any) -> Any:
    def pool(name: str, *args: Any) -> Any:
        return getattr(functional, name)(*args)

    return _interception.interpolate(pool, *args, **keywords)


def mean(*args: Any, **keywords: Any) -> Any:
    return mean_or(torch.mean, *args, **keywords)


def mean_or(builtin: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """A mean over all the spatial axes is a global pool."""
    x = args[0] if args else None
    eager = type(x) is Tensor and not (torch.compiler.is_dynamo_compiling() or is_tracing())
    if eager and worth.repays_mean(args[0]) and len(args) <= 3:
        options = dict(zip(("dim", "keepdim"), args[1:], strict=False)) | keywords
        if _is_global(args[0], **options):
            return _global_mean(args[0], options.get("keepdim", False))
    return builtin(*args, **keywords)


def _is_global(x: Tensor, /, dim: Any = None, keepdim: Any = False, **others: Any) -> bool:
    axes = dim if isinstance(dim, tuple | list) else [dim]
    if others or type(keepdim) is not bool or not all(type(axis) is int for axis in axes):
        return False
    spatial = sorted(axis + x.dim() * (axis < 0) for axis in axes) == [*range(2, x.dim())]
    most = 2 if torch.is_autocast_enabled("cpu") else 3  # it widens a volume's pool, not its mean
    served = arguments.is_plain(x) and x.is_cpu and x.is_floating_point() and x.numel() > 0
    return spatial and 1 <= len(axes) <= most and served and not arguments.needs_builtin_operators()


def _global_mean(x: Tensor, keepdim: bool) -> Any:
    rank = x.dim() - 2
    y = getattr(functional, f"adaptive_avg_pool{rank}d")(x, 1)
    return y.view(x.shape[:2]).view(*x.shape[:2], *[1] * rank * keepdim)


script_as(local_response_norm, torch.nn.functional.local_response_norm)
_F = ModuleType("F")
vars(_F).update(local_response_norm=local_response_norm)

FORWARDS: dict[type[Module], Callable[..., Any]] = {
    torch.nn.LocalResponseNorm: nn.rebound(torch.nn.LocalResponseNorm.forward, F=_F)
}
"""For `accelerate`."""
