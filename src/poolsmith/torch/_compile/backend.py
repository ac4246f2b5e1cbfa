"""`torch.compile(model, backend="poolsmith")`.

The captured graph is rewritten around its pools, and then runs eagerly: nothing is generated but
poolsmith's own kernels, and autograd works as it does on the plain model.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from poolsmith.torch import _composites, _interception, _private, functional
from poolsmith.torch._compile import captured
from poolsmith.torch._compile.layouts import keep_layout
from poolsmith.torch._compile.rules import RULES
from poolsmith.torch._ops import regions

_log = logging.getLogger("poolsmith.torch")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """`settings` are the `mode` and `options` of `torch.compile`, which tune Inductor."""
    if settings:
        _log.warning("the poolsmith backend has no settings, and ignores %s", settings)
    # Checkpointed blocks and branches are graphs of their own.
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    targets = (node.target for part in parts for node in part.graph.nodes)
    done: Counter[str] = Counter()
    if not (_private.is_transforming() or any(map(_private.starts_transform, targets))):
        for part in parts:
            for rule in (_send_to_kernels, *RULES):
                done.update(rule(part.graph))
            part.recompile()
    if done:
        _log.info("rewrote a graph: %s", "; ".join(f"{what} ({n})" for what, n in done.items()))
    return module.forward


def _send_to_kernels(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        inputs = map(captured.example, node.all_input_nodes)
        if not any(isinstance(x, Tensor) and x.is_cpu for x in inputs):
            continue
        if not node.kwargs and (name := regions.torchvision_name(node.target)):
            node.target, node.args = regions.in_place_of, (name, *node.args)
            yield "a pool of boxes sent to poolsmith"
            continue
        if node.target is torch.nn.functional.interpolate:
            if "area" not in (node.kwargs.get("mode"), *node.args[3:4]):
                continue
            node.target = _composites.interpolate
        elif node.target is torch.nn.functional.local_response_norm:
            node.target = _composites.local_response_norm
            yield "a pool sent to poolsmith"
            continue
        elif node.target is torch.mean or (node.op, node.target) == ("call_method", "mean"):
            if node.args and captured.is_plain(node.all_input_nodes[0]):
                node.op, node.target = "call_function", _composites.mean
            continue
        elif node.op == "call_function" and node.target in _interception.EVERY_POOL:
            name, implied = _interception.EVERY_POOL[node.target]
            given = {"input" if key == "self" else key: v for key, v in node.kwargs.items()}
            node.target, node.kwargs = getattr(functional, name), given | implied
        else:
            continue
        keep_layout(node)
        yield "a pool sent to poolsmith"
