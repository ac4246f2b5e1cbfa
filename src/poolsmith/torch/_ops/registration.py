"""Operators in `torch.ops.poolsmith`, and a short cut for calls that nothing is watching.

The trip through the dispatcher and its generated autograd function costs several times what a
small pool does. An eager call on plain tensors therefore goes straight to the same kernel
and the same derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poolsmith.torch._private import below_autograd, is_observed

_library: Any = torch.library.Library("poolsmith", "DEF")  # type: ignore[no-untyped-call]
# The kernels take any strides, so Inductor need not copy a tensor back to its eager layout.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


class Registered:
    """An operator whose tensors come first, and of which only the first has a gradient."""

    def __init__(self, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self._name = _library.define(schema, tags=_TAGS)
        for device in ("CPU", "CUDA"):
            _library.impl(self._name, kernel, device)
        self._op = getattr(torch.ops.poolsmith, self._name).default
        torch.library.register_fake(self._op, fake, lib=_library)
        self.tensors = schema.partition("->")[0].count("Tensor ")
        self._plain = kernel
        self._recording: Callable[..., Any] = self._op

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed(args[: self.tensors]):
            return self._op(*args)
        return self._recording(*args) if needs_gradient(args[0]) else self._plain(*args)

    def differentiate(self, keep: Callable[..., None], gradient: Callable[..., Tensor]) -> None:
        """The derivative is `gradient(ctx, grad)`, from what `keep(ctx, inputs, output)` noted."""

        def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            # Otherwise each backward pass would fill a tensor of zeros for the indices.
            ctx.set_materialize_grads(False)
            keep(ctx, inputs, output)

        def forward(ctx: Any, *args: Any) -> Any:
            setup(ctx, args, output := self._plain(*args))
            return output

        def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            others = [None] * (len(ctx.needs_input_grad) - 1)
            return None if grad is None else gradient(ctx, grad), *others

        torch.library.register_autograd(self._op, backward, setup_context=setup, lib=_library)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"poolsmith_{self._name}", (torch.autograd.Function,), methods)
        self._recording = function.apply

    def decompose(self, composite: Callable[..., Tensor]) -> None:
        """Run `composite` in the operator's place when, and only when, a gradient is needed."""

        def choose(*args: Any) -> Any:
            if needs_gradient(args[0]):
                return composite(*args)
            with below_autograd():
                return self._op(*args)

        _library.impl(self._op, choose, "Autograd")
        self._recording = composite


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()
