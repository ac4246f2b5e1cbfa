"""Every name of PyTorch's that it may change without notice. No other file uses one.

Nothing here imports the compiler, which takes longer than many inferences.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._contextlib import context_decorator
from torch.utils._pytree import tree_leaves

__all__ = ["context_decorator", "suggest_memory_format", "tree_leaves"]

NATIVE_LIBRARY: str = torch._C.__file__
FUNCTION_MODULES = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten"}
)
"""The `__module__` of PyTorch's ordinary operators, as a captured graph calls them."""
OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
EXAMPLE_KEY = "example_value"
"""Where a captured node's `meta` holds the example of its result."""

below_autograd = torch._C._AutoDispatchBelowAutograd
is_tracing, is_profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled
is_autocasting = torch._C._is_any_autocast_enabled
_dispatch_modes, _dispatch_keys = torch._C._len_torch_dispatch_stack, torch._C._dispatch_keys
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active


def _plain_keys(device: str) -> int:
    names = device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView", "BackendSelect"
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(int.__or__, (key.raw_repr() for key in keys))


_PLAIN_CPU_KEYS = _plain_keys("CPU")
_PLAIN_KEYS = _PLAIN_CPU_KEYS | _plain_keys("CUDA")


def _keys(tensors: Sequence[Tensor]) -> int:
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return keys


def is_redirected(tensors: Sequence[Tensor]) -> bool:
    """Whether a dispatch mode or a special kind of tensor stands before the device's kernel."""
    return bool(_keys(tensors) & ~_PLAIN_KEYS)


def is_observed(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do more than autograd and the device's kernel."""
    return bool(
        _keys(tensors) & ~_PLAIN_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def is_watched(x: Tensor) -> bool:
    """`is_observed` or `is_transforming`, in less time, for a caller that has ruled out tracing."""
    return bool(
        _dispatch_modes()
        or _has_function_mode()
        or _has_transforms()
        or forward_ad._current_level >= 0
        or _dispatch_keys(x).raw_repr() & ~_PLAIN_CPU_KEYS
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less its care for `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def overrides_despite(kind: type, arguments: Any) -> bool:
    """`has_torch_function`, as if the innermost function modes of this kind were not on."""
    if isinstance(torch.overrides._get_current_function_mode(), kind):  # type: ignore[no-untyped-call]
        with torch.overrides._pop_mode_temporarily():
            return overrides_despite(kind, arguments)
    return bool(torch.overrides.has_torch_function(arguments))


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in PyTorch 2.11 is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_tangent(x: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def starts_transform(target: object) -> bool:
    """Whether a captured graph's call turns `is_transforming` on."""
    name = getattr(target, "__name__", "")
    return name.endswith(("_increment_nesting", "_enter_dual_level"))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_plain_example(value: object) -> bool:
    """Whether a captured graph's example stands for an ordinary tensor, and no subclass."""
    return type(value) is torch._subclasses.FakeTensor and value.layout == torch.strided


def compile_backend() -> str:
    """While torch.compile traces this thread's code: the name of its backend. Otherwise ""."""
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    try:
        return str(tracing.InstructionTranslator.current_tx().output.compiler_fn.__name__)  # type: ignore[union-attr]
    except AttributeError:
        return ""


def is_in_onnx_export() -> bool:
    """PyTorch's own is always false under the strict capture that its exporter falls back on."""
    return torch.onnx.is_in_onnx_export()


# What `torch.compiler.assume_constant_result` does, less its import of the compiler.
for _function in (compile_backend, is_in_onnx_export):
    vars(_function)["_dynamo_marked_constant"] = True


def script_as(function: Any, builtin: Any) -> None:
    """Have TorchScript, which cannot call Python, compile `builtin` in place of `function`."""
    dispatched = torch._jit_internal.boolean_dispatched
    if builtin in dispatched:
        dispatched[function] = dispatched[builtin]
    elif operator := torch.jit._builtins._find_builtin(builtin):  # type: ignore[no-untyped-call]
        torch.jit._builtins._register_builtin(function, operator)
    else:
        function.__prepare_scriptable__ = lambda: builtin


def translate_to_onnx(operator: Any, translation: Callable[..., Any]) -> None:
    """Tell the default ONNX exporter how to write an operator."""
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    onnx_impl(operator, no_compile=True)(translation)


def example_length(length: Any) -> int:
    """A traced length's value in the example. `int` would pin a symbolic one to it."""
    return int(length.node.hint if isinstance(length, torch.SymInt) else length)
