"""The values of a node's constant inputs."""

from collections.abc import Sequence

import onnx_ir as ir

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant


def constant(operand: Sequence[ir.Value | None]) -> Array | None:
    """An optional input's values in a row, if they are constant."""
    tensor = ir.convenience.get_const_tensor(operand[0]) if operand and operand[0] else None
    return None if tensor is None else tensor.numpy().ravel()


def integers(operand: Sequence[ir.Value | None]) -> list[int] | None:
    return None if (values := constant(operand)) is None else list(map(int, values))


def quant_of(operands: Sequence[ir.Value | None]) -> Quant | None:
    """A scale and zero point, if they are constants that serve the whole tensor."""
    tensors = [ir.convenience.get_const_tensor(v) for v in operands if v is not None]
    scalars = [t for t in tensors if t is not None and t.size == 1]
    if not scalars or len(scalars) < len(tensors) or scalars[0].dtype != ir.DataType.FLOAT:
        return None
    try:
        return Quant(*(tensor.numpy().item() for tensor in scalars))
    except PoolingError:
        return None
