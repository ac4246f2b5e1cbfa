"""From an operation to a proven graph of steps that a target runs."""

from collections.abc import Callable, Collection

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import NoExactAnswerError
from poolsmith.core.operations import Operation
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.target import Target


class NeedsErrorAllowedError(NoExactAnswerError):
    """The best rewrite is off by more integer steps than were allowed. It is `graph`."""

    def __init__(self, message: str, graph: Graph) -> None:
        super().__init__(message)
        self.graph = graph


class NeedsSizeError(NoExactAnswerError):
    """A rewrite exists, but it depends on a size that is dynamic."""


def lower(
    operation: Operation,
    target: Target,
    *,
    allow_error: int = 0,
    dynamic: Collection[int] = (),
    describe: Callable[[Shape], Operation] | None = None,
) -> Graph:
    """The cheapest graph of steps, all legal on the target, that the prover finds equal.

    It takes a Pool, an Unpool or the Gradient of a max pool; its inputs and outputs are the
    operation's. A pool that is legal once its pads are explicit comes back as one step. Narrow
    the target with `for_format` if the graph is bound for an ONNX or TFLite file.

    `dynamic` names the input's axes whose lengths are only stand-ins; the graph then holds for
    any length there. If a pooled axis is among them, `describe` must give the operation at
    other shapes.

    Raises NoExactAnswerError with the reason, or one of its kinds: NeedsErrorAllowedError and
    NeedsSizeError.
    """
    raise NotImplementedError
