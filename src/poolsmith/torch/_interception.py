"""Catching PyTorch's pooling functions, however they are spelt, while other code runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poolsmith.torch import functional
from poolsmith.torch._ops.arguments import FUNCTIONS

_INDEXED = {"return_indices": True}


def _spellings() -> Iterator[tuple[Callable[..., Any], tuple[str, dict[str, bool]]]]:
    """Each of PyTorch's functions, with its name in `functional` and the keywords it implies."""
    for name in filter(FUNCTIONS.__contains__, functional.__all__):
        yield getattr(torch.nn.functional, name), (name, {})
        if with_indices := getattr(torch.nn.functional, f"{name}_with_indices", None):
            yield with_indices, (name, _INDEXED)
        if name.startswith("max_pool"):
            yield getattr(torch, name), (name, {})
    yield torch.max_pool1d_with_indices, ("max_pool1d", _INDEXED)
    yield torch.adaptive_max_pool1d, ("adaptive_max_pool1d", _INDEXED)


def _aten_spellings() -> Iterator[tuple[Any, tuple[str, dict[str, bool]]]]:
    """The operators of an exported model whose arguments are those of a function."""
    for rank in (1, 2, 3):
        for family, suffix, implied in (
            ("max_pool", "", {}),
            ("max_pool", "_with_indices", {"return_indices": True}),
            ("adaptive_max_pool", "", {"return_indices": True}),
            ("avg_pool", "", {}),
            ("adaptive_avg_pool", "", {}),
        ):
            packet = getattr(torch.ops.aten, f"{family}{rank}d{suffix}")
            for spelling in (packet, packet.default):
                yield spelling, (f"{family}{rank}d", implied)


POOLS = dict(_spellings())
EVERY_POOL = POOLS | dict(_aten_spellings())


class Intercepting(TorchFunctionMode):
    """While entered, this thread's pools go to `handler(name, *args, **keywords)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = kwargs or {}
        if func in POOLS:
            name, implied = POOLS[func]
            return self._handler(name, *args, **{**keywords, **implied})
        if func is torch.nn.functional.interpolate:
            return interpolate(self._handler, *args, **keywords)
        return func(*args, **keywords)


def interpolate(
    handler: Callable[..., Any],
    /,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """PyTorch's `interpolate`, but its "area" mode, an adaptive average, goes to `handler`."""
    rank = input.dim() - 2
    if mode == "area" and 1 <= rank <= 3 and align_corners is None and not antialias:
        name = f"adaptive_avg_pool{rank}d"
        if scale_factor is None and size is not None and not recompute_scale_factor:
            return handler(name, input, size)
        scales = each(scale_factor, rank)
        if size is None and scale_factor is not None and len(scales) == rank:
            return handler(name, input, list(map(_scaled, input.shape[2:], scales)))
    options = align_corners, recompute_scale_factor, antialias
    return torch.nn.functional.interpolate(input, size, scale_factor, mode, *options)


def _scaled(length: Any, scale: float) -> Any:
    if isinstance(length, Tensor):  # the TorchScript tracer's form of a size
        return (length.double() * scale).long()
    return torch.sym_int(length * scale)  # type: ignore[no-untyped-call]


def each(value: Any, rank: int) -> Sequence[Any]:
    """An attribute with an entry for each axis."""
    return value if isinstance(value, Sequence) else (value,) * rank
