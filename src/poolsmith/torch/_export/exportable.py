"""Models whose pools survive `torch.onnx.export`."""

import copy
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from poolsmith.core.errors import NoExactAnswerError
from poolsmith.torch import functional
from poolsmith.torch._accelerate import CallOnLoad, check_model
from poolsmith.torch._interception import Intercepting, each
from poolsmith.torch._private import is_in_onnx_export

_Model = TypeVar("_Model", bound=Module)


def exportable(model: _Model) -> _Model:
    """`torch.onnx.export(exportable(model), ...)`: standard ONNX, with the model's values.

    The result shares its submodules and weights with `model`, and runs as it does. While it is
    exported, each pool, whether a module or a function call, becomes its proven rewrite.
    """
    check_model(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("model holds TorchScript, whose pools are hidden: pass the Python model")
    # Registers the translation, which the exporter looks up before it traces the model.
    importlib.import_module("poolsmith.torch._export.onnx")
    twin = copy.copy(model)
    twin.forward = functools.wraps(twin.forward)(_ExportableForward(call_for_export, twin.forward))
    return twin


class _ExportableForward(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """By public names alone: as the `forward` that `exportable` gives to a bare module."""
        bare = Module()
        (bare.forward,) = self.args
        return getattr, (CallOnLoad(exportable, bare), "forward")


def call_for_export(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_in_onnx_export():  # `torch.export` alone gets PyTorch's own operators
        return forward(*args, **kwargs)
    with Intercepting(_exported):
        return forward(*args, **kwargs)


def _exported(name: str, /, *args: Any, **keywords: Any) -> Any:
    keywords = inspect.signature(getattr(functional, name)).bind(*args, **keywords).arguments
    x = keywords.pop("input")
    if x.is_quantized:
        return getattr(torch.nn.functional, name)(x, **keywords)
    if name.startswith("fractional"):
        raise NoExactAnswerError(
            f"cannot export {name}: its windows are random and differ from plane to plane, "
            f"which no ONNX pool can say; use adaptive_max_pool{name[-2:]}"
        )
    return (_unpool if name.startswith("max_unpool") else _pool)(name, x, **keywords)


def _pool(name: str, x: Tensor, **keywords: Any) -> Any:
    from poolsmith.torch._export.onnx import exported_pool  # slow to import, and needed only here

    if keywords.get("norm_type") in (math.inf, -math.inf):
        sign = math.copysign(1, keywords.pop("norm_type"))
        return sign * _pool(f"max_pool{name[-2:]}", sign * x.abs(), **keywords)
    rank = int(name[-2])
    kernel = each(keywords.get("kernel_size"), rank)
    if "norm_type" in keywords and any(isinstance(k, Tensor | torch.SymInt) for k in kernel):
        # Only an average has a form for a window that is as long as a dynamic axis.
        p = keywords.pop("norm_type")
        mean = _pool(f"avg_pool{rank}d", x.pow(p), **keywords)
        return mean.mul(math.prod(kernel)).pow(1 / p)
    if name.startswith("adaptive") and not keywords.get("return_indices"):
        sizes = each(keywords["output_size"], rank)
        if all(n is None for n in sizes):
            return x.clone()
        # A whole axis is pooled apart: that holds at any length, where a window would fix it.
        whole = [1 if type(n) is int and n == 1 else None for n in sizes]
        rest = [None if one else n for one, n in zip(whole, sizes, strict=True)]
        if any(whole) and any(n is not None for n in rest):
            return _pool(name, _pool(name, x, output_size=whole), output_size=rest)
    if x.dim() == rank + 1:
        outputs = [y.squeeze(0) for y in exported_pool(name, x.unsqueeze(0), keywords)]
    else:
        outputs = exported_pool(name, x, keywords)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _unpool(name: str, x: Tensor, indices: Tensor, **keywords: Any) -> Tensor:
    """The scatter of the rewrite rules, in PyTorch's operators, where sizes may stay dynamic."""
    rank = int(name[-2])
    size = keywords.get("output_size")
    if size is None:
        kernel = keywords["kernel_size"]
        window = kernel, keywords.get("stride") or kernel, keywords.get("padding", 0)
        axes = [each(value, rank) for value in window]
        size = [(n - 1) * s + k - 2 * p for n, k, s, p in zip(x.shape[-rank:], *axes, strict=True)]
    planes, size = x.shape[:-rank], size[-rank:]
    zeros = x.new_zeros((*planes, math.prod(size)))
    return zeros.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).reshape(*planes, *size)
