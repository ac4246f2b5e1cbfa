"""The pooling modules of `torch.nn`, as subclasses that run on poolsmith's kernels."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn  # noqa: F401 - TorchScript looks the annotations up here

from poolsmith.torch import functional as F  # noqa: F401 - the shared `forward`s call it

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]

_Kind = TypeVar("_Kind", bound=type[nn.Module])


def shared_forward(kind: type[nn.Module], names: dict[str, object]) -> types.FunctionType:
    """A class's `forward`, with `F` looked up in `names`.

    Each is a single call of `F`, so sharing the code keeps the signatures and the use of the
    attributes PyTorch's own.
    """
    return _in_scope(kind.forward, names)


def rebound(function: Callable[..., Any], **names: object) -> types.FunctionType:
    """A copy of a function, in which these global names stand for other things."""
    scope = function.__globals__ | names
    del scope["__name__"]  # by which torch.compile would look them up in the original's module
    return _in_scope(function, scope)


def _in_scope(function: Callable[..., Any], names: dict[str, object]) -> types.FunctionType:
    code = function.__code__.replace()  # a copy, which torch.compile counts apart
    copy = types.FunctionType(code, names, argdefs=function.__defaults__)
    copy.__annotations__, copy.__module__ = function.__annotations__, __name__
    return copy


def _on_our_functional(kind: _Kind) -> _Kind:
    kind.forward = shared_forward(kind, globals())
    return kind


@_on_our_functional
class MaxPool1d(nn.MaxPool1d):
    pass


@_on_our_functional
class MaxPool2d(nn.MaxPool2d):
    pass


@_on_our_functional
class MaxPool3d(nn.MaxPool3d):
    pass


@_on_our_functional
class AvgPool1d(nn.AvgPool1d):
    pass


@_on_our_functional
class AvgPool2d(nn.AvgPool2d):
    pass


@_on_our_functional
class AvgPool3d(nn.AvgPool3d):
    pass


@_on_our_functional
class LPPool1d(nn.LPPool1d):
    pass


@_on_our_functional
class LPPool2d(nn.LPPool2d):
    pass


@_on_our_functional
class LPPool3d(nn.LPPool3d):
    pass


@_on_our_functional
class AdaptiveMaxPool1d(nn.AdaptiveMaxPool1d):
    pass


@_on_our_functional
class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    pass


@_on_our_functional
class AdaptiveMaxPool3d(nn.AdaptiveMaxPool3d):
    pass


@_on_our_functional
class AdaptiveAvgPool1d(nn.AdaptiveAvgPool1d):
    pass


@_on_our_functional
class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    pass


@_on_our_functional
class AdaptiveAvgPool3d(nn.AdaptiveAvgPool3d):
    pass


@_on_our_functional
class FractionalMaxPool2d(nn.FractionalMaxPool2d):
    pass


@_on_our_functional
class FractionalMaxPool3d(nn.FractionalMaxPool3d):
    pass


@_on_our_functional
class MaxUnpool1d(nn.MaxUnpool1d):
    pass


@_on_our_functional
class MaxUnpool2d(nn.MaxUnpool2d):
    pass


@_on_our_functional
class MaxUnpool3d(nn.MaxUnpool3d):
    pass
