"""The plain NumPy meaning of every operation: short, slow, and the oracle for the kernels."""

from dataclasses import replace

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import Array
from poolsmith.core.finish import along, stored
from poolsmith.core.footprints import Footprint
from poolsmith.core.operations import (
    Adjoint,
    Fractional,
    Gradient,
    Mask,
    Operation,
    Totals,
    Unmask,
    Unpool,
    gradient_of,
)
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.regions import Regions, RegionsGradient
from poolsmith.core.weights import Weighing
from poolsmith.reference import backward, forward, gathered, regions, weighing

__all__ = ["run"]


def run(operation: Operation, *inputs: Array) -> tuple[Array, ...]:
    """The operation's outputs, for inputs that match `operation.inputs`."""
    arrays = [
        array.astype(spec.dtype, copy=False)
        for array, spec in zip(inputs, operation.inputs, strict=True)
    ]
    with np.errstate(all="ignore"):
        match operation:
            case Pool():
                return forward.pool(operation, *arrays)
            case Bordered():
                return _bordered(operation, *arrays)
            case Footprint():
                return (gathered.pool(operation.box, arrays[0], operation.mask),)
            case Weighing():
                return (weighing.forward(operation, *arrays),)
            case Adjoint():
                return (stored(_adjoint(operation, *arrays), arrays[0].dtype),)
            case Totals():
                return forward.totals(operation.pool, *arrays)
            case Fractional():
                return forward.fractional(operation, *arrays)
            case Regions():
                return regions.forward(operation, *arrays)
            case RegionsGradient():
                return (regions.backward(operation, *arrays),)
            case Mask():
                return (backward.mask(operation, *arrays),)
            case Unmask():
                return (backward.unmask(operation, *arrays),)
            case Unpool():
                return (backward.unpool(operation, *arrays),)
            case Gradient():
                return (backward.gradient(operation, *arrays),)
        raise operation.refused_by("the reference")


def _bordered(operation: Bordered, x: Array) -> tuple[Array, ...]:
    inner = operation.inner
    if not isinstance(inner, Pool) or inner.numbering is None:
        return run(inner, operation.padded(x))
    values, places = run(replace(inner, numbering=Numbering()), operation.padded(x))
    cells = [along(axis, x.ndim, np.arange(n)) for axis, n in enumerate(values.shape)]
    for axis, border in reversed(list(zip(inner.axes, operation.borders, strict=True))):
        places, position = np.divmod(places, border.length)
        cells[axis] = border.cells(position)
    weights, offset = inner.index_weights()
    return values, np.asarray(offset + sum(w * c for w, c in zip(weights, cells, strict=True)))


def _adjoint(operation: Adjoint, x: Array, grad: Array, *indices: Array) -> Array:
    if isinstance(pooling := operation.forward, Weighing):
        return weighing.backward(pooling, grad)
    if routing := operation.routing():
        return backward.unpool(routing, grad, *indices)
    (padded,) = run(gradient_of(pooling.inner), pooling.padded(x), grad)
    return pooling.folded(padded.astype(float))
