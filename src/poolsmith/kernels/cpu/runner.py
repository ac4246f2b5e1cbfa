"""An operation bound to the layouts of its NumPy arrays, with its outputs allocated."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from poolsmith.core.dtypes import Array
from poolsmith.core.operations import (
    Adjoint,
    Fractional,
    Gradient,
    Mask,
    Operation,
    Totals,
    Unmask,
    Unpool,
)
from poolsmith.core.regions import Regions, RegionsGradient
from poolsmith.kernels.cpu.backward import gradient, masks, scatter
from poolsmith.kernels.cpu.backward.adjoint import bind_adjoint
from poolsmith.kernels.cpu.direct import fractional
from poolsmith.kernels.cpu.forward import bind_forward
from poolsmith.kernels.cpu.regions.binding import bind_regions, bind_regions_gradient
from poolsmith.kernels.cpu.runtime.launch import Launch
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.cpu.runtime.native import Shortcut
from poolsmith.kernels.cpu.separable import pooling
from poolsmith.kernels.layout import Layout, fresh_outputs, require_shapes

Runner: TypeAlias = Callable[..., tuple[Array, ...]]

_BINDERS: dict[type, Callable[[Any, Sequence[Layout]], pooling.BoundKernel]] = {
    Adjoint: bind_adjoint,
    Totals: pooling.bind_totals,
    Unpool: scatter.bind_unpool,
    Gradient: gradient.bind_gradient,
    Mask: masks.bind_mask,
    Unmask: masks.bind_unmask,
    Fractional: fractional.bind_fractional,
    Regions: bind_regions,
    RegionsGradient: bind_regions_gradient,
}


def prepare(
    operation: Operation,
    inputs: Sequence[Array],
    out: Sequence[Array] | None = None,
    *,
    fresh: bool = False,
) -> Runner:
    """See `kernels.prepare`."""
    sources = [Layout.of(array) for array in inputs]
    targets = [Layout.of(array) for array in out] if out else fresh_outputs(operation, sources[0])
    require_shapes(operation, [*sources, *targets])
    makers = [] if out else [allocator(target, is_output=True) for target in targets]
    bind = _BINDERS.get(type(operation), bind_forward)  # which refuses unknown windows by name
    step = bind(operation, [*sources, *targets]) if targets[0].nbytes else lambda *_: None
    if out:
        into = _into(None if fresh else operation, step, len(inputs))
        vars(into)["launch"] = step if fresh and isinstance(step, Launch) else None
        return into
    new_outputs = _all_of(makers)

    def run(*arrays: Array) -> tuple[Array, ...]:
        results = new_outputs(arrays[0])
        step(*arrays, *results)
        return results

    if isinstance(step, Launch) and len(sources) == 1:
        alone = len(makers) == 1
        vars(run)["shortcut"] = step.shortcut(
            sources[0], makers[0] if alone else new_outputs, alone
        )
    return run


def shortcut_of(runner: Runner) -> Shortcut | None:
    """A quicker way to make most of a runner's calls. It takes any ndarray, or returns False.

    A lone output comes back as it is, and not in a tuple.
    """
    return getattr(runner, "shortcut", None)


def launch_of(runner: Runner) -> Launch | None:
    """The one launch that is all of a call into fresh outputs. It takes addresses for arrays."""
    return getattr(runner, "launch", None)


def _all_of(makers: Sequence[Callable[..., Array]]) -> Callable[[Array], tuple[Array, ...]]:
    if len(makers) == 1:
        (make,) = makers
        return lambda beside: (make(beside),)
    return lambda _: tuple([make() for make in makers])


def _into(operation: Operation | None, step: pooling.BoundKernel, inputs: int) -> Runner:
    unpool = operation if isinstance(operation, Unpool) else None
    if isinstance(operation, Adjoint) or (
        isinstance(operation, Gradient) and operation.pool.numbering
    ):
        unpool = operation.routing()

    def into(*arrays: Array) -> tuple[Array, ...]:
        if unpool is not None:  # a refusal must leave the caller's array as it was
            scatter.refuse_bad_indices(unpool, arrays[inputs - 1])
        elif isinstance(operation, RegionsGradient) and operation.forward.indexed:
            operation.check_indices(arrays[inputs - 1])
        step(*arrays)
        return arrays[inputs:]

    return into
