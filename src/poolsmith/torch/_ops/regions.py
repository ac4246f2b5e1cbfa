"""The operators over boxes, with their derivatives, and the functions that call them."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from poolsmith.core.errors import PoolingError
from poolsmith.core.regions import RegionsGradient
from poolsmith.dialects.definition import Call
from poolsmith.dialects.registry import define
from poolsmith.torch._ops.arguments import is_plain, needs_builtin_operators
from poolsmith.torch._ops.families import hashable, launches, returned
from poolsmith.torch._ops.launch import TensorLaunch, empty, is_channels_last, signature, spec_of
from poolsmith.torch._ops.registration import Registered
from poolsmith.torch._private import OPERATOR_TYPES, has_tangent

_ATTRIBUTES = "int[] output_size, float spatial_scale"


class _Boxed(Registered):
    """An operator of the `torchvision` dialect, and its gradient."""

    def __init__(self, name: str, attributes: str, indices: bool = False) -> None:
        self._defined, self._indices = name, indices
        name, rest = name + "_with_indices" * indices, f"bool channels_last, {attributes}"
        returns = "(Tensor, Tensor)" if indices else "Tensor"
        super().__init__(
            f"{name}(Tensor x, Tensor boxes, {rest}) -> {returns}", self._run, self._fake
        )
        if name == "roi_pool":
            return
        tensors = f"Tensor grad, Tensor boxes, {'Tensor indices, ' * indices}"
        schema = f"{name}_backward({tensors}SymInt[] shape, {rest}) -> Tensor"
        backward = Registered(schema, self._spread, self._fake_spread)

        def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            x, boxes, _, *attributes = inputs
            ctx.save_for_backward(boxes, *output[1:] if indices else ())
            ctx.settings = x.shape, is_channels_last(x, 2), *attributes

        def keep_again(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[1 : backward.tensors])
            ctx.settings = inputs[backward.tensors + 1 :]

        again = _at_indices if indices else self
        self.differentiate(keep, lambda ctx, g: backward(g, *ctx.saved_tensors, *ctx.settings))
        backward.differentiate(
            keep_again, lambda ctx, g: again(g, *ctx.saved_tensors, *ctx.settings)
        )

    def _run(self, x: Tensor, boxes: Tensor, *settings: Any) -> Any:
        return returned(self._launched(False, (x, boxes), x.shape, *settings))

    def _spread(self, grad: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
        tensors = boxes, grad, *rest[: self._indices]
        return self._launched(True, tensors, *rest[self._indices :])[0]

    def _launched(self, backward: bool, tensors: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        key = (self, backward, hashable(settings), *signature(tensors))
        if (launch := launches.get(key)) is None:
            shape, channels_last, *attributes = settings
            values, boxes = tensors[backward], tensors[not backward]
            others = (spec_of(boxes.shape, boxes.dtype),)
            call = Call(*spec_of(shape, values.dtype), others, return_indices=self._indices)
            regions: Any = define("torchvision", self._defined, attributes, {}).describe(call)
            operation = RegionsGradient(regions) if backward else regions
            if not all(tensor.is_cpu for tensor in tensors):
                raise regions.refused_by("any device but the CPU")
            launch = launches.add(key, TensorLaunch(operation, tensors, channels_last))
        return launch(*tensors)

    def _fake(self, x: Tensor, boxes: Tensor, last: bool, bins: Sequence[int], *_: Any) -> Any:
        shape, types = (boxes.shape[0], x.shape[1], *bins), (x.dtype, torch.int32)
        return returned([empty(x, shape, dtype, last) for dtype in types[: 1 + self._indices]])

    def _fake_spread(self, grad: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
        return empty(grad, rest[self._indices], grad.dtype, rest[self._indices + 1])


def _at_indices(x: Tensor, boxes: Tensor, indices: Tensor, *_: Any) -> Tensor:
    images = boxes[:, 0].long().view(-1, 1, 1, 1)
    channels = torch.arange(x.shape[1]).view(-1, 1, 1)
    return x.flatten(2)[images, channels, indices.long()].masked_fill(indices < 0, 0)


_align = _Boxed("roi_align", f"{_ATTRIBUTES}, int sampling_ratio, bool aligned")
_pool = _Boxed("roi_pool", _ATTRIBUTES)
_pool_with_indices = _Boxed("roi_pool", _ATTRIBUTES, indices=True)
_pool.decompose(lambda *args: _pool_with_indices(*args)[0])


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`roi_align(features, boxes, 7, 1 / 16)`: `torchvision.ops.roi_align`, on poolsmith's kernels.

    `boxes` has rows of (batch index, x1, y1, x2, y2), or is a list of each image's corners.
    """
    return _called(_align, input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """`roi_pool(features, boxes, 7, 1 / 16)`: torchvision's `roi_pool`, on poolsmith's kernels."""
    return _called(_pool, input, boxes, output_size, spatial_scale)


def _called(operator: _Boxed, x: Tensor, boxes: Any, size: Any, *attributes: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise PoolingError(f"input is a {type(x).__name__}: it must be a tensor")
    if has_tangent(x):  # PyTorch would drop it, and so give a derivative of zero
        raise PoolingError(f"{operator._defined} is not offered by forward-mode differentiation")
    if (not x.is_cpu or needs_builtin_operators()) and importlib.util.find_spec("torchvision"):
        theirs = getattr(importlib.import_module("torchvision.ops"), operator._defined)
        return cast(Tensor, theirs(x, boxes, size, *attributes))
    size = size.tolist() if isinstance(size, Tensor | np.ndarray) else size
    bins = list(size) if isinstance(size, Sequence) else [size, size]
    rows = _rows(boxes) if isinstance(boxes, Sequence) else boxes
    if not isinstance(rows, Tensor):
        raise PoolingError(
            f"boxes is a {type(boxes).__name__}: it must be a tensor, or a list of them"
        )
    return cast(Tensor, operator(x, rows.detach(), is_channels_last(x, 2), bins, *attributes))


def _rows(corners: Sequence[Tensor]) -> Tensor:
    if not all(isinstance(each, Tensor) and each.shape[1:] == (4,) for each in corners):
        raise PoolingError("a list of boxes needs a tensor of (x1, y1, x2, y2) rows for each image")
    # bfloat16 could not number more than 256 images.
    wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in corners]
    rows = [torch.nn.functional.pad(each, (1, 0), value=image) for image, each in enumerate(wide)]
    return torch.cat(rows) if rows else torch.empty(0, 5)


def torchvision_name(target: object) -> str:
    """The name of one of torchvision's operators that `in_place_of` answers; otherwise empty."""
    for name in ("roi_align", "roi_pool") if isinstance(target, OPERATOR_TYPES) else ():
        packet = getattr(torch.ops.torchvision, name, None)
        if packet is not None and (target is packet or target is packet.default):
            return name
    return ""


def in_place_of(name: str, x: Tensor, boxes: Tensor, scale: float, *rest: Any) -> Any:
    """`torch.ops.torchvision.<name>`, whose results are always channels first."""
    # Outside autocast, torchvision places its points in a half type's own precision.
    alike = x.dtype == boxes.dtype and x.dtype in (torch.float32, torch.float64)
    autocast = name == "roi_align" and torch.is_autocast_enabled("cpu")
    widened = autocast and torch.float64 not in (x.dtype, boxes.dtype)
    plain = all(is_plain(t) and t.is_cpu and t.is_floating_point() for t in (x, boxes))
    if not plain or not (alike or widened) or needs_builtin_operators():
        return getattr(torch.ops.torchvision, name)(x, boxes, scale, *rest)
    operator = _align if name == "roi_align" else _pool_with_indices
    return operator(x, boxes.detach(), False, list(rest[:2]), scale, *rest[2:])
