"""Results that lie as PyTorch's would, whatever now computes them."""

import operator

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poolsmith.torch import _private, functional
from poolsmith.torch._compile import captured


def keep_layout(pool: Node) -> None:
    """Where PyTorch lays a result out otherwise than we do, a later `view` may depend on that."""
    x = pool.all_input_nodes[0]
    if not captured.is_plain(x) or statically_known_true(captured.example(x).stride(-1) == 1):
        return
    single = captured.is_plain(pool)
    # For these two, PyTorch's examples are wrong, and its real results lie as ours do.
    fast_signal = pool.target is functional.max_pool1d and single
    if pool.target is functional.max_unpool2d or (
        fast_signal and not captured.example(pool).requires_grad
    ):
        return
    for node in [pool] if single else [u for u in pool.users if u.target is operator.getitem]:
        wanted = captured.example(node)
        if wanted.dim() != captured.example(x).dim():
            continue  # one is reshaped in place later, and its example with it
        if wanted.dim() == 3 and statically_known_true(wanted.stride(1) == 1):
            captured.pass_through(node, _channels_last_signal)
        elif _private.suggest_memory_format(wanted) == torch.contiguous_format:
            captured.pass_through(node, _contiguous)


def _contiguous(y: Tensor) -> Tensor:
    return y.contiguous()


def _channels_last_signal(y: Tensor) -> Tensor:
    return y.mT.contiguous().mT
