"""Reading a graph that torch.compile captured: its calls, and who may see or change a tensor.

The graph is PyTorch as the user wrote it, with views and in-place operators. Each node has an
example of its result, without data, and examples share storage as the real tensors will.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, is_concrete_int
from torch.fx.node import map_arg

from poolsmith.torch import _private, functional
from poolsmith.torch._interception import each

_SIZES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# An example may be a copy where the real call hands back its input.
_MAY_RETURN_INPUT = re.compile(r".*dropout.*|contiguous|flatten|reshape.*|to")
_READS_ONLY = re.compile(r"i?(add|sub|mul|(true)?div)|matmul|m(ax|in)imum|where|cat|.*_as")


class PoolCall(NamedTuple):
    """A call of `functional` on one plain CPU tensor, with one result."""

    node: Node
    family: str
    rank: int
    keywords: dict[str, Any]
    """Every parameter but the input."""

    @property
    def input(self) -> Node:
        return self.node.all_input_nodes[0]

    def per_axis(self, keyword: str) -> list[int]:
        """A window attribute, for a call that `has_fixed_window`."""
        value = self.keywords.get(keyword, 1)
        if keyword == "stride" and not value:
            return self.per_axis("kernel_size")
        entries = list(each(value, self.rank))
        return entries * (self.rank // len(entries))

    @property
    def has_fixed_window(self) -> bool:
        return self.family in ("max_pool", "avg_pool") and not _nodes_in(self.keywords)

    def change(self, source: Node, **keywords: Any) -> None:
        self.node.args, self.node.kwargs = (source,), {**self.keywords, **keywords}


def pool_call(node: Node) -> PoolCall | None:
    name = getattr(node.target, "__name__", "")
    if node.target is not getattr(functional, name, None) or not is_plain(node):
        return None
    bound = inspect.signature(getattr(functional, name)).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    keywords = {key: _constant(value) for key, value in bound.arguments.items()}
    source = keywords.pop("input")
    if not is_plain(source):
        return None
    call = PoolCall(node, name[:-2], int(name[-2]), keywords)
    call.change(source)  # one spelling, so that its input comes first
    return call


def pool_calls(graph: Graph) -> list[PoolCall]:
    return list(filter(None, map(pool_call, graph.nodes)))


def operator_name(node: Node) -> str:
    """One name for `F.relu`, `torch.relu_` and `x.relu()`; empty unless it is PyTorch's own."""
    if node.op == "call_method":
        return str(node.target).strip("_")
    if getattr(node.target, "__module__", "") in {*_private.FUNCTION_MODULES, "_operator"}:
        return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")
    return ""


def arguments(node: Node, *names: str) -> dict[str, Any] | None:
    """What a call gives after its first argument, by name; None unless all are constants."""
    given = _constant({**dict(zip(names, node.args[1:], strict=False)), **node.kwargs})
    return dict(given) if node.args and not _nodes_in(given) else None


def example(node: Node) -> Any:
    return node.meta.get(_private.EXAMPLE_KEY)


def set_example(node: Node, like: Node) -> None:
    node.meta[_private.EXAMPLE_KEY] = example(like)


def pass_through(node: Node, function: Callable[[Tensor], Tensor]) -> None:
    """Give the node's readers `function(node)`, which has the same values, in its place."""
    with node.graph.inserting_after(node):
        passed = node.graph.call_function(function, (node,))
    node.replace_all_uses_with(passed, lambda user: user is not passed)
    set_example(passed, node)


def is_plain(node: Node) -> bool:
    value = example(node)
    return _private.is_plain_example(value) and value.is_cpu and value.is_floating_point()


def has_gradient(call: PoolCall) -> bool:
    # Either may be detached in place later, which its example would show.
    return bool(example(call.node).requires_grad or example(call.input).requires_grad)


def is_in_place(node: Node) -> bool:
    returned = {id(tensor) for tensor in _tensors(node)}
    return any(id(t) in returned for source in node.all_input_nodes for t in _tensors(source))


def is_read_only_by(node: Node, reader: Node) -> bool:
    """Whether nothing else, in the graph or outside, can see what `node` wrote."""
    if list(node.users) != [reader]:
        return False
    if not is_in_place(node):
        return True
    return all(
        not _comes_from_outside(alias) and all(u <= node or u is reader for u in alias.users)
        for alias in _aliases(node)
    )


def may_change(node: Node, during: Sequence[Node] | None = None) -> bool:
    """Whether the node's memory may be written by these nodes; by default, ever again."""
    aliases = _aliases(node)
    later = [other for other in node.graph.nodes if other > node] if during is None else during
    # A function that is not PyTorch's own may hold the memory of an input under another name.
    exposed = any(map(_comes_from_outside, aliases))
    return any(
        _may_write(other, aliases)
        for other in later
        if aliases.intersection(other.all_input_nodes) or (exposed and _is_foreign_call(other))
    )


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def can_follow(node: Node, earlier: Node) -> bool:
    """Whether `node` may move up to just after `earlier`, if its first input allows."""
    # Switches of autocast or of the gradient mode are the calls that have no result.
    same_modes = all(example(other) is not None for other in between(earlier, node))
    return same_modes and all(source < earlier for source in node.all_input_nodes[1:])


def _constant(value: Any) -> Any:
    """With dynamic shapes, numbers are nodes: integers even once they are known to be fixed.

    A float, such as a slope, is fixed here, and PyTorch compiles again if it ever changes.
    """

    def known(node: Node) -> Any:
        number = example(node)
        if isinstance(number, torch.SymFloat) and not has_free_unbacked_symbols(number):
            return float(number)
        return int(number) if isinstance(number, torch.SymInt) and is_concrete_int(number) else node

    return map_arg(value, known)


def _nodes_in(value: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(value, nodes.append)
    return nodes


def _tensors(node: Node) -> list[Tensor]:
    return [leaf for leaf in _private.tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def _comes_from_outside(node: Node) -> bool:
    """An input, a constant, or whatever a function that is not PyTorch's own returns."""
    ours = getattr(node.target, "__module__", "").startswith("poolsmith.")
    return not (operator_name(node) or ours)


def _is_foreign_call(node: Node) -> bool:
    return node.op.startswith("call") and _comes_from_outside(node)


def _may_write(node: Node, aliases: set[Node]) -> bool:
    results = _private.tree_leaves(example(node))
    if all(isinstance(result, _SIZES) for result in results) and results:
        return False
    if _comes_from_outside(node) or not _tensors(node) or is_in_place(node):
        return True
    # Nothing declares that a norm updates its statistics, or an embedding its weights. So only the
    # first argument is taken for a mere input.
    others = _nodes_in((node.args[1:], {k: v for k, v in node.kwargs.items() if k != "input"}))
    return bool(aliases.intersection(others)) and not _READS_ONLY.fullmatch(operator_name(node))


def _shares_memory(source: Node, user: Node) -> bool:
    if _MAY_RETURN_INPUT.fullmatch(operator_name(user)) or _comes_from_outside(user):
        return bool(_tensors(source) and _tensors(user))
    pairs = [(a, b) for a in _tensors(source) for b in _tensors(user)]
    return any(
        not (_private.is_plain_example(a) and _private.is_plain_example(b))
        or a.untyped_storage() is b.untyped_storage()
        for a, b in pairs
    )


def _aliases(node: Node) -> set[Node]:
    """The nodes that may share its memory. Any two of the graph's inputs may."""
    found, waiting = set(), [node]
    while waiting:
        if (alias := waiting.pop()) not in found:
            found.add(alias)
            waiting += [s for s in alias.all_input_nodes if _shares_memory(s, alias)]
            waiting += [u for u in alias.users if _shares_memory(alias, u)]
            if alias.op == "placeholder":
                waiting += set(node.graph.find_nodes(op="placeholder")) - found
    return found
