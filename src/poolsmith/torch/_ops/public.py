"""The functions of `functional`: each call goes to a shortcut, an operator, or PyTorch's own."""

import inspect
import marshal
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from poolsmith.core.cache import BoundedCache
from poolsmith.torch._ops import arguments, shortcuts, worth
from poolsmith.torch._ops.arguments import Call, NotServedError
from poolsmith.torch._ops.worth import HALVES
from poolsmith.torch._private import is_autocasting, is_profiling, is_tracing, is_watched, script_as

_P = ParamSpec("_P")

decided: BoundedCache[tuple[Any, ...], Callable[[Tensor], Any]] = BoundedCache(1024)
"""For each repeated call, its shortcut."""
_generics: dict[str, Callable[..., Call]] = {}


def public(
    name: str, generic: Callable[Concatenate[int, bool, _P], Call], gpu: bool = False
) -> Callable[_P, Any]:
    """The function of `functional` with this name."""
    builtin: Callable[..., Any] = getattr(torch.nn.functional, name)
    is_theirs = worth.rule_for(name)

    def function(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        # Each line here is a few hundredths of a small call.
        x = args[0] if args else None
        if type(x) is not Tensor or is_dynamo_compiling() or is_tracing() or is_profiling():
            return general(None, args, kwargs)
        try:
            theirs = is_theirs(x, args, kwargs)
        except RuntimeError:  # a tensor without strides
            theirs = True
        if theirs and (not gpu or x.is_cpu):
            return builtin(*args, **kwargs)
        if is_watched(x):
            return general(None, args, kwargs)
        try:  # unlike a hash, marshal tells 2 from 2.0, and takes lists
            settings = marshal.dumps((args[1:], kwargs), 2)  # type: ignore[arg-type]
        except ValueError:
            return general((), args, kwargs)
        key = name, settings, x.shape, x.stride(), x.dtype, x.requires_grad and is_grad_enabled()
        if (shortcut := decided.get(key)) and not (x.dtype in HALVES and is_autocasting()):
            return shortcut(x)
        return general(key, args, kwargs)

    def general(key: tuple[Any, ...] | None, args: Any, kwargs: Any) -> Any:
        """`key` is None unless the call is eager, and empty if it cannot be remembered."""
        # Our own backend finds PyTorch's pools in the graph, and rewrites around them.
        if not arguments.needs_builtin_operators() and arguments.backend() != "poolsmith":
            try:
                # Read from the name: torch.compile would make a captured integer symbolic.
                operator, x, *rest = generic(int(name[-2]), gpu, *args, **kwargs)
            except NotServedError:
                pass
            else:
                autocast = x.dtype in HALVES and is_autocasting()
                if key is None or x is not args[0] or not x.is_cpu or autocast:
                    return operator(x, *rest)
                if operator is arguments.fractional and not worth.repays_planning(x, *rest[-2:]):
                    return builtin(*args, **kwargs)
                shortcut = shortcuts.of(operator, x, rest)
                return (decided.add(key, shortcut) if key else shortcut)(x)
        return builtin(*args, **kwargs)

    signature = inspect.signature(generic)
    parameters = list(signature.parameters.values())[2:]
    function.__signature__ = signature.replace(parameters=parameters, return_annotation=Any)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__module__ = "poolsmith.torch.functional"
    function.__doc__ = f"`torch.nn.functional.{name}`, on poolsmith's kernels."
    # torch.compile counts recompilations by code object, so each function gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    script_as(function, builtin)
    _generics[name] = generic
    arguments.FUNCTIONS.setdefault(name, function)
    return function


def for_gpu(name: str) -> Callable[..., Any]:
    """The function of this name once more, but it takes CUDA tensors too."""
    return public(name, _generics[name], gpu=True)
