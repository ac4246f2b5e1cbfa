"""A cache with a fixed capacity and the look-up cost of a dict."""

from contextlib import suppress
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """Forgets its oldest entry when full. It takes no lock, so a fork cannot strand it."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def add(self, key: _Key, value: _Value) -> _Value:
        while len(self) >= self.capacity:
            # Another thread may change the dict between these steps; then try again.
            with suppress(KeyError, RuntimeError, StopIteration):
                del self[next(iter(self))]
        self[key] = value
        return value
