"""Catching PyTorch's pooling functions, however they are spelt, while other code runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from poolsmith.torch import functional

_INDEXED = {"return_indices": True}


def _spellings() -> Iterator[tuple[Callable[..., Any], tuple[str, dict[str, bool]]]]:
    """Each of PyTorch's functions, with its name in `functional` and the keywords it implies."""
    for name in functional.__all__:
        yield getattr(torch.nn.functional, name), (name, {})
        if with_indices := getattr(torch.nn.functional, f"{name}_with_indices", None):
            yield with_indices, (name, _INDEXED)
        if name.startswith("max_pool"):
            yield getattr(torch, name), (name, {})
    yield torch.max_pool1d_with_indices, ("max_pool1d", _INDEXED)
    yield torch.adaptive_max_pool1d, ("adaptive_max_pool1d", _INDEXED)


_POOLS = dict(_spellings())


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
        if func in _POOLS:
            name, implied = _POOLS[func]
            return self._handler(name, *args, **{**keywords, **implied})
        return func(*args, **keywords)
