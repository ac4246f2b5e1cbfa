"""Rewrites around a captured graph's pools. Each keeps values and gradients, ties and NaN too.

A rule moves a pool up to where its input was read, never a read down past other code, which
might have changed that input. It yields a phrase for the log each time that it applies.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poolsmith.torch._compile import captured
from poolsmith.torch._compile.captured import PoolCall, example
from poolsmith.torch._compile.layouts import keep_layout
from poolsmith.torch._private import suggest_memory_format


class _Activation(NamedTuple):
    """A function that never falls as its input rises, even in floating point, and keeps NaN."""

    parameters: tuple[str, ...] = ()
    rises: Callable[[dict[str, Any]], bool] = lambda _: True
    keeps_gradients: bool = False
    """Whether it makes different cells equal only where its slope is 0. Then a new tie, which
    could send a gradient to another cell, has none to send."""


def _is_finite(given: dict[str, Any]) -> bool:
    return all(value is None or math.isfinite(value) for value in given.values())


# A clamp passes a gradient at its bounds, and a gentle slope can round two cells to one value.
# PyTorch's own gradient of a hard tanh at NaN depends on the cell's place in memory. Sigmoid and
# the like are approximations, which may fall by a rounding.
_ACTIVATIONS = {
    "relu": _Activation(keeps_gradients=True),
    "threshold": _Activation(
        ("threshold", "value"), lambda a: a["value"] == 0 <= a["threshold"], True
    ),
    "leaky_relu": _Activation(("negative_slope",), lambda a: 1e-7 < a.get("negative_slope", 1) < 2),
    "relu6": _Activation(),
    "hardsigmoid": _Activation(),
    "hardtanh": _Activation(("min_val", "max_val"), _is_finite),
    "clamp": _Activation(("min", "max"), _is_finite),
    "clip": _Activation(("min", "max"), _is_finite),
    "clamp_min": _Activation(("min",), _is_finite),
    "clamp_max": _Activation(("max",), _is_finite),
}
_PADS = {"pad": ("pad", "mode", "value"), "constant_pad_nd": ("pad", "value")}


def follow_in_place_activations(graph: Graph) -> Iterator[str]:
    """After `x.relu_()`, a read of x is a read of the activation. This shows the rules so."""
    for node in graph.nodes:
        if captured.operator_name(node) in _ACTIVATIONS and node.args:
            x = node.args[0]
            if isinstance(x, Node) and example(x) is example(node):
                for user in [user for user in x.users if user > node]:
                    user.replace_input_with(x, node)
    yield from ()


def fold_pads(graph: Graph) -> Iterator[str]:
    """pool(pad(x)) is a padded pool of x, where the pad's value counts as padding does."""
    for call in captured.pool_calls(graph):
        pad = call.input
        names = _PADS.get(captured.operator_name(pad))
        given = names and captured.arguments(pad, *names)
        if not given or given.get("mode", "constant") != "constant" or not _can_bypass(call):
            continue
        keywords = call.has_fixed_window and _own_padding(call, given["pad"])
        if keywords and _counts_as_padding(call, given.get("value") or 0, given["pad"]):
            pad.append(call.node)
            call.change(pad.all_input_nodes[0], **keywords)
            graph.erase_node(pad)
            keep_layout(call.node)  # padding a signal makes it contiguous
            yield "a pad folded into its pool"


class _Axis(NamedTuple):
    length: Any
    kernel: int
    stride: int
    padding: int
    surplus: int
    """How much more than `padding` the far end has."""

    def keeps_count(self, surplus: int) -> bool:
        """Whether this surplus gives as many windows, at each length that the graph serves."""
        room = self.length + 2 * self.padding - self.kernel
        return surplus == self.surplus or statically_known_true(
            (room + surplus) // self.stride == (room + self.surplus) // self.stride
        )


def _own_padding(call: PoolCall, pads: list[int]) -> dict[str, Any] | None:
    """The keywords with which the pool pads so itself."""
    kernel, stride, own = map(call.per_axis, ("kernel_size", "stride", "padding"))
    if min(pads, default=0) < 0 or any(pads[2 * call.rank :]):
        return None
    if call.keywords["ceil_mode"] or set(call.per_axis("dilation")) != {1}:
        return None
    pads = [*pads, *[0] * 2 * call.rank][: 2 * call.rank]
    before, after = pads[-2::-2], pads[::-2]  # `pad` lists the last axis first
    padding = [p + added for p, added in zip(own, before, strict=True)]
    if any(2 * p > k for k, p in zip(kernel, padding, strict=True)):
        return None
    # From the pad's example: its input's may have been transposed in place since.
    padded = example(call.input).shape[-call.rank :]
    lengths = [n - near - far for n, near, far in zip(padded, before, after, strict=True)]
    # PyTorch's 3-D average refuses an axis that is shorter than its kernel, whatever the padding.
    least = kernel if (call.family, call.rank) == ("avg_pool", 3) else [1] * call.rank
    if not all(map(statically_known_true, map(operator.ge, lengths, least))):
        return None
    surplus = map(operator.sub, after, before)
    axes = list(map(_Axis, lengths, kernel, stride, padding, surplus))
    as_floor = all(axis.keeps_count(0) for axis in axes)
    if call.family == "avg_pool":
        counted = call.keywords["count_include_pad"] or not any(own)
        return {"padding": padding, "count_include_pad": True} if counted and as_floor else None
    if as_floor:
        return {"padding": padding}
    # Ceil mode pads the far end by stride - 1 more, unless a window would start in the padding.
    as_ceil = all(a.keeps_count(a.stride - 1) and a.padding + a.stride <= a.kernel for a in axes)
    return {"padding": padding, "ceil_mode": True} if as_ceil else None


def _counts_as_padding(call: PoolCall, value: float, pads: list[int]) -> bool:
    if call.family == "avg_pool":
        return value == 0
    source = call.input.all_input_nodes[0]
    if (
        captured.operator_name(source) == "relu"
        and captured.is_read_only_by(source, call.input)
        and captured.can_follow(call.input, source)  # under `no_grad`, `relu_` masks nothing
    ):
        return value <= 0  # it ties only with zeros, through which a ReLU passes no gradient
    # A pad that comes first in a window of -inf wins it, and takes the gradient with it.
    return value == -math.inf and not (captured.has_gradient(call) and any(pads[::2]))


def move_activations(graph: Graph) -> Iterator[str]:
    """max(f(x)) = f(max(x)) for a rising f, which then has fewer cells to work on and to save."""
    for call in captured.pool_calls(graph):
        while _commutes(call):
            pool, activation = call.node, call.input
            name, x = captured.operator_name(activation), activation.all_input_nodes[0]
            saved = captured.has_gradient(call) and captured.may_change(pool)
            activation.prepend(pool)
            pool.replace_all_uses_with(activation)
            call.change(x)
            activation.update_arg(0, pool)
            captured.set_example(activation, pool)
            if name == "relu":
                activation.op, activation.target = "call_function", torch.relu_
                activation.args, activation.kwargs = (pool,), {}
            if saved:  # the gradient reads the activation's result, where it never read the pool's
                captured.pass_through(activation, torch.clone)
            yield f"{name} moved behind its max pool"


def _commutes(call: PoolCall) -> bool:
    name = captured.operator_name(call.input)
    if "max_pool" not in call.family or name not in _ACTIVATIONS:
        return False
    activation = _ACTIVATIONS[name]
    given = captured.arguments(call.input, *activation.parameters)
    if given is None or not activation.rises(given):
        return False
    if captured.has_gradient(call) and not activation.keeps_gradients:
        return False
    if call.family == "max_pool":
        # A dilated window may hold only padding, and its -inf must stay.
        if not call.has_fixed_window:
            return False
        if max(call.per_axis("dilation")) > 1 and any(call.per_axis("padding")):
            return False
    if call.family == "fractional_max_pool" and call.node.prev is not call.input:
        return False  # it draws random numbers, so it keeps its turn
    # Autocast may widen the pool, and the activation would then round otherwise.
    same_type = name == "relu" or example(call.node).dtype == example(call.input).dtype
    return same_type and _can_bypass(call)


def _can_bypass(call: PoolCall) -> bool:
    """Whether the pool may move up and read the input of its input, which nothing else sees."""
    step = call.input
    x = step.all_input_nodes[0]
    return (
        captured.is_plain(x)
        and suggest_memory_format(example(x)) == suggest_memory_format(example(step))
        and captured.is_read_only_by(step, call.node)
        and captured.can_follow(call.node, step)
    )


def share_windows(graph: Graph) -> Iterator[str]:
    """At stride 1, a maximum of 9 is one of 5 over maxima of 5: SPP's 5, 9 and 13 are three 5s.

    Ties would then go to other cells, so this is only for pools without a gradient.
    """
    groups = defaultdict(list)
    for call in captured.pool_calls(graph):
        sharable = call.family == "max_pool" and call.has_fixed_window
        dense = sharable and {*call.per_axis("stride"), *call.per_axis("dilation")} == {1}
        if dense and not captured.has_gradient(call):
            groups[call.input].append(call)
    for x, (first, *others) in groups.items():
        done = [first]
        for call in others:
            passed = list(captured.between(first.node, call.node))
            if captured.can_follow(call.node, first.node) and not captured.may_change(x, passed):
                done.append(call)
        yield from _chain(done)


def _chain(calls: list[PoolCall]) -> Iterator[str]:
    """Run the calls together where the first is, each from the widest one before it that fits."""
    first = calls[0].node
    calls = sorted(calls, key=lambda call: math.prod(call.per_axis("kernel_size")))
    steps = {
        call.node: next(filter(None, (_rest(call, c) for c in reversed(calls[:number]))), None)
        for number, call in enumerate(calls)
    }
    if not any(steps.values()):
        return
    last = first.prev
    for call in calls:
        if last.next is not call.node:
            last.append(call.node)
        last = call.node
        if step := steps[call.node]:
            call.change(step[0], **step[1])
            yield "a max pool made from a smaller one"


def _rest(wide: PoolCall, narrow: PoolCall) -> tuple[Node, dict[str, Any]] | None:
    """The input and the keywords that make `wide` from the result of `narrow`, if any do."""
    if wide.rank != narrow.rank or example(wide.node).dtype != example(narrow.node).dtype:
        return None
    kernel, padding = (
        [w - n + extra for w, n in zip(wide.per_axis(key), narrow.per_axis(key), strict=True)]
        for key, extra in (("kernel_size", 1), ("padding", 0))
    )
    if not all(k >= 1 and 0 <= 2 * p <= k for k, p in zip(kernel, padding, strict=True)):
        return None
    return narrow.node, {"kernel_size": kernel, "stride": 1, "padding": padding}


RULES = (follow_in_place_activations, fold_pads, move_activations, share_windows)
