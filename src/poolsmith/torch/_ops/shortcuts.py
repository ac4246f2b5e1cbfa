"""A repeated eager call on a CPU tensor, with everything decided beforehand.

Reading the arguments, the dispatcher and the general derivative cost several times what a small
pool does. So the first call with some arguments and layout picks a function of the tensor alone:
a launch, or a launch with its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from poolsmith.torch._ops import operators
from poolsmith.torch._ops.families import Family, returned
from poolsmith.torch._ops.launch import TensorLaunch, is_channels_last
from poolsmith.torch._ops.registration import needs_gradient
from poolsmith.torch._private import bare_apply, is_profiling, is_watched


def of(operator: Callable[..., Any], x: Tensor, rest: Sequence[Any]) -> Callable[[Tensor], Any]:
    """`operator(x, *rest)`, for any tensor like `x`."""
    if (
        isinstance(operator, Family)
        and operator.tensors == 1
        and (found := _launching(operator, x, rest))
    ):
        return found
    return lambda x: operator(x, *rest)


def _launching(
    operator: Family, x: Tensor, attributes: Sequence[Any]
) -> Callable[[Tensor], Any] | None:
    if not needs_gradient(x):
        launch = operator.launch((x,), attributes)
        return launch and (
            (lambda x: tuple(launch(x))) if operator.indices else lambda x: launch(x)[0]
        )
    recording, attributes = operators.recording(operator, x, attributes)
    if not (launch := recording.launch((x,), attributes)):
        return None
    settings = x.shape, is_channels_last(x, len(attributes[0])), *attributes
    plan = launch, 1 + operator.indices, operators.GRADIENTS[recording], settings, dict[Any, Any]()
    return lambda x: _record(x, plan)


class PoolsmithPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: tuple[TensorLaunch, int, Any, Any, Any]) -> Any:
        outputs, ctx.plan = plan[0](x), plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outputs[1:])
        return returned(outputs[: plan[1]])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        *_, backward, settings, bound = ctx.plan
        tensors = grad, *ctx.saved_tensors
        if needs_gradient(grad) or is_dynamo_compiling() or is_profiling() or is_watched(grad):
            return backward(*tensors, *settings), None
        key = grad.stride(), tensors[-1].stride(), tensors[-1].dtype  # a hook may repack the taps
        if (run := bound.get(key)) is None:
            run = bound[key] = backward.bind(*tensors, *settings)
        return run(*tensors), None


_record = bare_apply(PoolsmithPool)
