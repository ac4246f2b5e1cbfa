"""The `torch.ops.poolsmith` operators and their derivatives.

Pooling is linear once the maxima are found, so each gradient's own gradient is the pool again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from poolsmith.core.operations import Gradient, Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.windows import adaptive
from poolsmith.torch._ops.families import (
    Family,
    FractionalPooling,
    Unpooling,
    WithTaps,
    hashable,
    launches,
)
from poolsmith.torch._ops.launch import TensorLaunch, empty, is_channels_last, signature, spec_of
from poolsmith.torch._ops.registration import Registered

_WINDOW = "SymInt[] kernel_size, SymInt[] stride"
_MAX = f"Tensor x, {_WINDOW}, SymInt[] padding, SymInt[] dilation, bool ceil_mode"
_ADAPTIVE = "Tensor x, SymInt[] output_size"
_FRACTIONAL = "Tensor x, Tensor samples, SymInt[] kernel_size, SymInt[] output_size"

_TAP_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)

max_pool = Family("max_pool", _MAX)
max_pool_with_indices = Family("max_pool", _MAX, second="indices")
adaptive_max_pool = Family("adaptive_max_pool", _ADAPTIVE)
adaptive_max_pool_with_indices = Family("adaptive_max_pool", _ADAPTIVE, second="indices")
adaptive_avg_pool = Family("adaptive_avg_pool", _ADAPTIVE)
avg_pool = Family(
    "avg_pool",
    f"Tensor x, {_WINDOW}, SymInt[] padding, bool ceil_mode, bool count_include_pad, "
    "SymInt? divisor_override",
)
lp_pool = Family("lp_pool", f"Tensor x, {_WINDOW}, bool ceil_mode, float norm_type")
fractional_max_pool = FractionalPooling("fractional_max_pool", _FRACTIONAL)
fractional_max_pool_with_indices = FractionalPooling(
    "fractional_max_pool", _FRACTIONAL, second="indices"
)
max_unpool = Unpooling(
    "max_unpool", f"Tensor x, Tensor indices, {_WINDOW}, SymInt[] padding, SymInt[]? output_size"
)


def _route(grad: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
    """A max pool's gradient on the CPU, for any windows: each value is added at its index."""
    key = (tuple(size), channels_last, *signature((grad, indices)))
    if (launch := launches.get(key)) is None:
        axes = tuple(range(grad.dim() - len(size), grad.dim()))
        unpool = Unpool(*spec_of(grad.shape, grad.dtype), axes, tuple(size), Numbering(), add=True)
        launch = launches.add(key, TensorLaunch(unpool, (grad, indices), channels_last))
    return launch(grad, indices)[0]


def _fake_route(grad: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
    return empty(grad, (*grad.shape[: -len(size)], *size), grad.dtype, channels_last)


_max_pool_backward = Registered(
    "max_pool_backward(Tensor grad, Tensor indices, SymInt[] size, bool channels_last) -> Tensor",
    _route,
    _fake_route,
)


def _differentiate_by_indices(with_indices: Family) -> None:
    def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        x, rank = inputs[0], len(inputs[with_indices.tensors])
        ctx.save_for_backward(output[1])
        ctx.layout = x.shape[-rank:], is_channels_last(x, rank)

    def route(ctx: Any, grad: Tensor) -> Any:
        return _max_pool_backward(grad, *ctx.saved_tensors, *ctx.layout)

    with_indices.differentiate(keep, route)


def _gather_planes(grad: Tensor, indices: Tensor, rank: int) -> Tensor:
    rows = (*indices.shape[:-rank], -1)  # `flatten` fails on a batch of gradients
    return grad.reshape(rows).gather(-1, indices.reshape(rows)).view(indices.shape)


def _differentiate_scatter(operator: Registered) -> None:
    def keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.rank = len(inputs[2])

    operator.differentiate(
        keep, lambda ctx, grad: _gather_planes(grad, ctx.saved_tensors[0], ctx.rank)
    )


class _Backward(Registered):
    """A pool's gradient from its windows.

    It takes the gradient, any taps or indices, the input's shape and layout, and the attributes.
    """

    def __init__(self, pool: Family, name: str) -> None:
        first = f"Tensor grad, {'Tensor taps, ' * pool.indices}SymInt[] shape, bool channels_last"
        parameters = pool.parameters.replace("Tensor x", first)
        super().__init__(f"{name}({parameters}) -> Tensor", self._spread, self._fake)
        self._pool = pool

    def bind(self, *args: Any) -> Callable[..., Tensor]:
        """This call, as a function of tensors that are laid out like its own."""
        tensors, (shape, _, *attributes) = args[: self.tensors], args[self.tensors :]
        grad, taps, channels_last = tensors[0], tensors[-1], self._is_last(args)
        if grad.is_cpu and self._pool.indices and not isinstance(self._pool, WithTaps):
            size = shape[-len(attributes[0]) :]
            return lambda grad, indices: _route(grad, indices, size, channels_last)
        if grad.is_cpu and grad.stride() != taps.stride():  # a copy is the quicker way

            def like_taps(grad: Tensor, taps: Tensor) -> Tensor:
                return torch.empty_like(taps, dtype=grad.dtype).copy_(grad)

            run = self._launched((like_taps(grad, taps), taps), args)
            return lambda grad, taps: run(like_taps(grad, taps), taps)
        return self._launched(tensors, args)

    def _launched(self, tensors: Sequence[Tensor], args: Sequence[Any]) -> Callable[..., Tensor]:
        shape, _, *attributes = settings = hashable(args[self.tensors :])
        key = (self, settings, *signature(tensors))
        if (launch := launches.get(key)) is None:
            pool = self._pool.describe([spec_of(shape, args[0].dtype)], attributes)
            assert isinstance(pool, Pool)
            launch = launches.add(key, TensorLaunch(Gradient(pool), tensors, self._is_last(args)))
        return lambda *tensors: launch(*tensors)[0]

    def _spread(self, *args: Any) -> Tensor:
        return self.bind(*args)(*args[: self.tensors])

    def _fake(self, *args: Any) -> Tensor:
        return empty(args[0], args[self.tensors], args[0].dtype, self._is_last(args))

    def _is_last(self, args: Sequence[Any]) -> bool:
        # Inductor may lay the forward pass out anew after it is traced. The taps then show how.
        last, rank = args[self.tensors + 1], len(args[self.tensors + 2])
        return bool(last or (self._pool.indices and is_channels_last(args[1], rank)))


GRADIENTS: dict[Family, _Backward] = {}
_RECORDING: dict[Family, tuple[WithTaps, Family, Callable[..., Any]]] = {}


def _differentiate_by_windows(operator: Family, name: str) -> Registered:
    """Give a pool a gradient from its windows, and return that gradient's operator."""

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        x, *attributes = inputs
        ctx.save_for_backward(*output[1:] if operator.indices else ())
        ctx.settings = x.shape, is_channels_last(x, len(attributes[0])), *attributes

    backward = GRADIENTS[operator] = _Backward(operator, name)
    operator.differentiate(
        keep, lambda ctx, grad: backward(grad, *ctx.saved_tensors, *ctx.settings)
    )
    return backward


def recording(
    operator: Family, x: Tensor, attributes: Sequence[Any]
) -> tuple[Family, Sequence[Any]]:
    """The operator that also gives what this one's gradient needs, with its attributes."""
    if operator not in _RECORDING:
        return operator, attributes
    with_taps, with_indices, window_cells = _RECORDING[operator]
    cells = window_cells(x, *attributes)
    if type(cells) is not int:  # a choice by a dynamic size would recompile the model
        return with_indices, attributes
    return with_taps, (*attributes, _tap_type(cells))


def _differentiate_mean(operator: Family) -> None:
    def keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.attributes = inputs[3:]

    backward = _differentiate_by_windows(operator, f"{operator.family}_backward")
    backward.differentiate(keep, lambda ctx, grad: operator(grad, *ctx.attributes))


def _tap_type(cells: int) -> torch.dtype:
    """The narrowest type that can number a window's taps."""
    return next(dtype for dtype in _TAP_TYPES if cells - 1 <= torch.iinfo(dtype).max)


def _plane_indices(pool: Pool, taps: Tensor) -> Tensor:
    """PyTorch's indices of the cells that these taps name."""
    rest, indices, weight = taps.long(), taps.new_zeros(taps.shape, dtype=torch.int64), 1
    for later_axes, windows in enumerate(reversed(pool.windows)):
        starts = rest.new_tensor([windows.taps(output).start for output in range(windows.count)])
        rest, tap = rest // windows.longest, rest % windows.longest
        indices += (starts.view(-1, *[1] * later_axes) + tap * windows.taps(0).step) * weight
        weight *= windows.size
    return indices


def _differentiate_maximum(
    plain: Family, with_indices: Family, window_cells: Callable[..., Any]
) -> None:
    """Save taps for the gradient, in the narrowest type that can number `window_cells(*args)`."""
    with_taps = WithTaps(plain)

    def indices_of(taps: Tensor, shape: Sequence[int], *attributes: Any) -> Tensor:
        pool = with_taps.describe([spec_of(shape, torch.float32)], hashable(attributes))
        return _plane_indices(pool, taps)

    def fake_indices(taps: Tensor, *_: Any) -> Tensor:
        return empty(taps, taps.shape, torch.int64, False)

    def keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        _, taps, ctx.shape, _, *ctx.attributes = inputs
        ctx.save_for_backward(taps)

    def gather(ctx: Any, grad: Tensor) -> Tensor:
        indices = to_indices(*ctx.saved_tensors, ctx.shape, *ctx.attributes)
        return _gather_planes(grad, indices, len(ctx.attributes[0]))

    def gather_by_indices(ctx: Any, grad: Tensor) -> Tensor:
        return _gather_planes(grad, ctx.saved_tensors[0], len(ctx.attributes[0]))

    def recorded(x: Tensor, *attributes: Any) -> Any:
        operator, extended = recording(plain, x, attributes)
        return operator(x, *extended)[0]

    _RECORDING[plain] = with_taps, with_indices, window_cells
    parameters = with_taps.parameters.replace("Tensor x", "Tensor taps, SymInt[] shape")
    schema = f"{plain.family}_indices({parameters}) -> Tensor"
    to_indices = Registered(schema, indices_of, fake_indices)
    backward = _differentiate_by_windows(with_taps, f"{plain.family}_taps_backward")
    backward.differentiate(keep, gather)
    # A GPU gathers a gradient over the windows, so it needs them even beside indices.
    backward = _differentiate_by_windows(with_indices, f"{plain.family}_indices_backward")
    backward.differentiate(keep, gather_by_indices)
    plain.decompose(recorded)


def sliding_cells(x: Tensor, *window: Any) -> Any:
    """None if a window may hold no cell: no tap can name the index that PyTorch gives it."""
    kernel, _, padding, dilation, _ = window
    for k, p, d, length in zip(kernel, padding, dilation, x.shape[-len(kernel) :], strict=True):
        if 2 * p > k or (p > 0 and d > 1 and length < d):
            return None
    return math.prod(kernel)


def _adaptive_cells(x: Tensor, counts: Sequence[int]) -> Any:
    sizes = x.shape[-len(counts) :]
    if not all(type(n) is int and n > 0 for n in (*sizes, *counts)):
        return None
    return math.prod(adaptive(n, count).longest for n, count in zip(sizes, counts, strict=True))


def lp_from_mean(
    average: Callable[..., Tensor],
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    ceil_mode: bool,
    p: float,
) -> Tensor:
    mean = average(x.pow(p), kernel, stride, [0] * len(kernel), ceil_mode, True)
    return _lp_root(mean, math.prod(kernel), p)


def _lp_root(mean: Tensor, gain: float, p: float) -> Tensor:
    """The norm from the mean of the powers.

    The sign and the ReLU change no value. As in PyTorch, they stop the gradient at 0, where the
    root's slope is infinite, and multiply it by 0 at NaN.
    """
    return (mean.sign() * mean.abs().relu()).mul(gain).pow(1 / p)


_differentiate_maximum(max_pool, max_pool_with_indices, sliding_cells)
_differentiate_maximum(adaptive_max_pool, adaptive_max_pool_with_indices, _adaptive_cells)
_differentiate_by_indices(fractional_max_pool_with_indices)
fractional_max_pool.decompose(lambda *args: fractional_max_pool_with_indices(*args)[0])
_differentiate_scatter(_max_pool_backward)
_differentiate_scatter(max_unpool)
_differentiate_mean(avg_pool)
_differentiate_mean(adaptive_avg_pool)
lp_pool.decompose(partial(lp_from_mean, lambda *args: avg_pool(*args, None)))
