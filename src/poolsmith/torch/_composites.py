"""PyTorch's functions that hold a pool under another name, with that pool on the kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from poolsmith.torch import _interception, functional, nn
from poolsmith.torch._ops import arguments, worth
from poolsmith.torch._private import script_as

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
    given = dict(zip(("input", "dim", "keepdim"), args, strict=False)) | keywords
    x, axes, kept = given.pop("input", None), given.pop("dim", None), given.pop("keepdim", False)
    eager = not torch.compiler.is_compiling() and not arguments.needs_builtin_operators()
    if eager and arguments.is_plain(x) and worth.repays_mean(x) and len(args) <= 3:
        axes = axes if isinstance(axes, tuple | list) else [axes]
        rank = x.dim() - 2
        spatial = all(type(a) is int for a in axes) and sorted(
            a + x.dim() * (a < 0) for a in axes
        ) == [*range(2, x.dim())]
        # Autocast widens a volume's pool, but not its mean.
        served = 1 <= rank <= 3 - torch.is_autocast_enabled("cpu") and x.is_cpu and x.numel()
        if spatial and served and x.is_floating_point() and type(kept) is bool and not given:
            y = getattr(functional, f"adaptive_avg_pool{rank}d")(x, 1)
            return y.view(x.shape[:2]).view(*x.shape[:2], *[1] * rank * kept)
    return builtin(*args, **keywords)


script_as(local_response_norm, torch.nn.functional.local_response_norm)
_F = ModuleType("F")
vars(_F).update(local_response_norm=local_response_norm)

FORWARDS: dict[type[Module], Callable[..., Any]] = {
    torch.nn.LocalResponseNorm: nn.rebound(torch.nn.LocalResponseNorm.forward, F=_F)
}
"""For `accelerate`."""
