"""A graph's steps as standard ONNX operators, at any opset from 7, for any graph builder."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from poolsmith.core.dtypes import DType, Shape, finite_range, is_bfloat16, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.finish import divisors
from poolsmith.core.pool import Pool
from poolsmith.core.quant import Quant, Rounding
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.rewrite import steps
from poolsmith.rewrite.graph import Graph, Node
from poolsmith.rewrite.measures import PoolMeasures, Written
from poolsmith.rewrite.onnx.indices import renumbered
from poolsmith.rewrite.onnx.ops import DILATED_SINCE, OnnxWriter, Ops, V

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_OPERATORS = {Max: "MaxPool", Mean: "AveragePool", Norm: "LpPool"}


def emit_onnx(
    graph: Graph,
    writer: OnnxWriter[V],
    inputs: Sequence[V],
    opset: int,
    quant: tuple[Quant, Quant] | None = None,
) -> list[V]:
    """Write the nodes of a graph lowered `for_opset(target, opset)`; return its outputs.

    For a pool between DequantizeLinear and QuantizeLinear, lower the integer pool and give the
    two nodes' scales as `quant`. The input and the output are then the float32 tensors next to
    the pool: both nodes stay, and a pair of them is written after every step but the last.
    """
    return _Emitter(graph, Ops(writer, opset), quant).run(inputs)


class _Emitter(Generic[V]):
    def __init__(self, graph: Graph, ops: Ops[V], quant: tuple[Quant, Quant] | None) -> None:
        self._graph, self._ops, self._quant = graph, ops, quant
        self._dtype = graph.inputs[0].dtype
        self._carrier = _FLOAT32 if quant else _carrier(graph, ops.opset)
        self._indices = {1} if graph.inputs[1:] and not is_float(graph.inputs[1].dtype) else set()

    def run(self, inputs: Sequence[V]) -> list[V]:
        graph, ops = self._graph, self._ops
        casts = self._carrier != self._dtype and not self._quant
        values = {
            n: ops.cast(x, self._carrier) if casts and n not in self._indices else x
            for n, x in enumerate(inputs)
        }
        for node in graph.nodes:
            results = self._step(node, *(values[value] for value in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
            first, *more = node.outputs
            self._indices.update(node.outputs if node.inputs[0] in self._indices else more)
            if self._quant and first not in self._indices and first not in graph.outputs:
                values[first] = ops.requantised(values[first], self._scale(first), self._dtype)
        return [
            ops.cast(values[n], self._dtype) if casts and n not in self._indices else values[n]
            for n in graph.outputs
        ]

    def _step(self, node: Node, x: V, *others: V) -> Sequence[V]:
        ops, step, (made, *_) = self._ops, node.step, node.outputs
        dtype = self._held(made)
        match step:
            case steps.PoolStep():
                return self._pool(step, node, x)
            case steps.Pad(pads, value):
                return [ops.pad(x, pads, self._real(value, made), dtype)]
            case steps.Slice(cuts):
                return [ops.slice(x, cuts, self._graph.signatures[made])]
            case steps.Gather(axis, positions):
                return [ops("Gather", x, ops.constant(positions), axis=axis)]
            case steps.Concat(axis):
                return [ops("Concat", x, *others, axis=axis)]
            case steps.Reshape(shape):
                return [ops("Reshape", x, ops.constant(shape))]
            case steps.Transpose(order):
                return [ops("Transpose", x, perm=list(order))]
            case steps.Scale():
                return [ops.times(x, step.constant(), dtype)]
            case steps.Add() | steps.Maximum():
                name = "Add" if isinstance(step, steps.Add) else "Max"
                for other in others[:-1]:
                    x = ops(name, x, other)
                    if self._quant:  # or a compiler would leave the integers
                        x = ops.requantised(x, self._scale(node.inputs[0]), self._dtype)
                return [ops(name, x, others[-1])]
            case steps.Blend():
                return [self._blend(step, node, (x, *others))]
            case steps.Power():
                odd = step.absolute and step.p % 2 != 0
                return [ops.power(ops("Abs", x) if odd else x, step.exponent, dtype)]
            case steps.Cast():
                return [ops.cast(x, dtype)]
        assert isinstance(step, steps.Scatter)
        signature = self._graph.signatures[made]
        base = ops.filled(self._real(step.fill, made), dtype, signature, like=x)
        wide = self._graph.specs[node.inputs[1]].dtype in ("int32", "int64")
        indices = others[0] if wide else ops.cast(others[0], np.dtype("int64"))
        return [ops.scatter(base, indices, x, len(signature) - 1, add=step.add)]

    def _blend(self, step: steps.Blend, node: Node, parts: Sequence[V]) -> V:
        ops, dtype, total = self._ops, self._held(node.outputs[0]), sum(step.weights)
        if not self._quant:
            zero = ops.constant(step.rounding.input_zero, dtype)
            pairs = zip(parts, step.weights, strict=True)
            terms = (ops("Mul", ops("Sub", x, zero), ops.constant(w, dtype)) for x, w in pairs)
            mean = ops("Div", ops("Add", *terms), ops.constant(total, dtype))
            return ops.clip(
                self._rounded(mean, step.rounding, dtype), finite_range(self._dtype), dtype
            )
        source, shares = self._scale(node.inputs[0]), []
        for x, weight in zip(parts, step.weights, strict=True):
            # The product's scale shrinks with it, so that its codes stay as they are.
            share, one = weight / total, ops.constant([1], self._dtype)
            factor = ops("DequantizeLinear", one, *ops.scales(Quant(share), self._dtype))
            scaled = Quant(source.scale * share, source.zero_point)
            shares.append(ops.requantised(ops("Mul", x, factor), scaled, self._dtype))
        return ops("Add", *shares)

    def _pool(self, step: steps.PoolStep, node: Node, x: V) -> Sequence[V]:
        ops, source, made = self._ops, node.inputs[0], node.outputs[0]
        if step.rounding.reciprocal:
            raise PoolingError("ONNX has no average that divides by a rounded reciprocal")
        dtype, rank = self._held(made), len(step.axes) + 2
        codes = not self._quant and not is_float(self._dtype)
        rounds = codes and not (step.reduction.selects and step.rounding.keeps_codes)
        if rounds and step.rounding.input_zero:
            x = ops("Sub", x, ops.constant(step.rounding.input_zero, dtype))
        channels_last = step.axes[0] == 1 and not isinstance(step, steps.ChannelMean)
        if channels_last:
            x = ops("Transpose", x, perm=[0, rank - 1, *step.axes])
        y, *indices = self._bare_pool(step, x, source, dtype)
        if rounds and step.rounding.inverse:
            y = self._by_inverse(y, step.describe(self._graph.specs[source]), dtype)
        elif rounds:
            y = self._rounded(y, step.rounding, dtype)
        if rounds or step.limits:
            bounds = step.describe(self._graph.specs[source]).bounds
            y = ops.clip(y, [self._real(bound, made) for bound in bounds], dtype)
        results = [y, *(renumbered(ops, step, self._graph, source, x, i) for i in indices)]
        if channels_last:
            return [ops("Transpose", y, perm=[0, *range(2, rank), 1]) for y in results]
        return results

    def _bare_pool(self, step: steps.PoolStep, x: V, source: int, dtype: DType) -> Sequence[V]:
        """The one pooling operator, channels first, and the factor for a given divisor."""
        ops, reduction = self._ops, step.reduction
        if isinstance(step, steps.ChannelMean):
            return [self._convolved(x, self._graph.specs[source].shape, dtype)]
        name = reduction.pick("ONNX", _OPERATORS)
        attributes: dict[str, Any] = {}
        if isinstance(reduction, Norm):
            measures = PoolMeasures(step.describe(self._graph.specs[source]), Written())
            if measures.norm() == "rms":
                squares = replace(step, reduction=Mean())
                return [ops("Sqrt", *self._bare_pool(squares, ops("Mul", x, x), source, dtype))]
            if measures.norm() != "plain":
                raise PoolingError("ONNX has no such norm: lower it for the target 'portable'")
            attributes = {"p": int(reduction.p)}
        sizes = tuple(self._graph.signatures[source][axis] for axis in step.axes)
        is_global = sizes == step.kernel and not (step.padded or step.numbering)
        # ONNX Runtime has no global pool of float64, and from opset 22 no GlobalLpPool.
        if is_global and is_float(dtype) and dtype != _FLOAT64 and name != "LpPool":
            results = ops.node(f"Global{name}", [x], attributes)
        else:
            results = ops.node(
                name, [x], attributes | _windows(step, name, ops), 1 + bool(step.numbering)
            )
        if name == "AveragePool" and isinstance(step.divisor, int):
            return [ops.times(results[0], np.array(math.prod(step.kernel) / step.divisor), dtype)]
        return results

    def _convolved(self, x: V, shape: Shape, dtype: DType) -> V:
        ops, count, kernel = self._ops, shape[1], [1] * len(shape[2:])
        ones = np.ones((1, count, *kernel))
        if self._quant:
            scales = ops.scales(Quant(1 / count), np.dtype("int8"))
            weights = ops("DequantizeLinear", ops.constant(ones, "int8"), *scales)
            return ops("Conv", x, weights, kernel_shape=kernel)
        if is_float(self._dtype):
            return ops("Conv", x, ops.constant(ones / count, dtype), kernel_shape=kernel)
        total = ops("Conv", x, ops.constant(ones, dtype), kernel_shape=kernel)
        return ops("Div", total, ops.constant(count, dtype))  # so that a tie stays one

    def _by_inverse(self, mean: V, pool: Pool, dtype: DType) -> V:
        """`quant.by_inverse`, rounded. The mean is channels first."""
        ops, how = self._ops, pool.rounding
        assert how.inverse
        counts = divisors(pool)
        counts = counts.reshape([n for axis, n in enumerate(counts.shape) if axis in pool.axes])
        total = ops.cast(ops("Round", ops("Mul", mean, ops.constant(counts, dtype))), _FLOAT64)
        y = ops("Mul", total, ops.constant(1 / counts.astype("f"), _FLOAT64))
        if how.inverse == "float32":
            y = ops.cast(ops.cast(y, np.dtype("float32")), _FLOAT64)
        else:
            y = ops("Sub", y, ops.constant(0.25 * (counts == 2), _FLOAT64))
        return ops.cast(self._rounded(y, how, _FLOAT64), dtype)

    def _rounded(self, y: V, how: Rounding, dtype: DType) -> V:
        ops = self._ops
        if how.ratio != 1:
            y = ops("Mul", y, ops.constant(how.ratio, dtype))
        if how.ties == "even":
            y = ops("Round", y)
        elif how.ties == "odd":
            one = ops.constant(1, dtype)
            y = ops("Sub", ops("Round", ops("Add", y, one)), one)
        else:
            size = y if how.ties == "up" else ops("Abs", y)
            if how.ties != "truncate":
                size = ops("Sub" if how.ties == "inward" else "Add", size, ops.constant(0.5, dtype))
            whole = ops("Ceil" if how.ties == "inward" else "Floor", size)
            y = whole if how.ties == "up" else ops("Mul", whole, ops("Sign", y))
        if how.output_zero:
            y = ops("Add", y, ops.constant(how.output_zero, dtype))
        if how.then:
            y = ops("Sub", y, ops.constant(how.then.input_zero, dtype))
            return self._rounded(y, how.then, dtype)
        return y

    def _held(self, value: int) -> DType:
        """The type in which a value travels."""
        dtype = self._graph.specs[value].dtype
        return self._carrier if dtype == self._dtype and value not in self._indices else dtype

    def _scale(self, value: int) -> Quant:
        assert self._quant is not None
        return self._quant[value in self._graph.requantised]

    def _real(self, code: float, value: int) -> float:
        if not self._quant:
            return code
        return (code - self._scale(value).zero_point) * self._scale(value).scale


def _windows(step: steps.PoolStep, name: str, ops: Ops[V]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"kernel_shape": list(step.kernel), "strides": list(step.stride)}
    if step.padded:
        attributes["pads"] = [pair[end] for end in (0, 1) for pair in step.pads]
        if name == "AveragePool":
            attributes["count_include_pad"] = int(step.divisor != "valid")
    if max(step.dilation) > 1:
        ops.require(DILATED_SINCE[name], f"a dilated {name}")
        attributes["dilations"] = list(step.dilation)
    if step.numbering:
        ops.require(8, "a MaxPool with indices")
    return attributes


def _carrier(graph: Graph, opset: int) -> DType:
    """The type to compute in: ONNX pools no integers, but for 8-bit maxima from opset 12."""
    dtype = graph.inputs[0].dtype
    pools = [step for step in graph.steps if isinstance(step, steps.PoolStep)]
    if is_float(dtype):
        return _FLOAT32 if is_bfloat16(dtype) and opset < 22 else dtype
    sums = [pool for pool in pools if pool.reduction.sums]
    plain = not sums and all(pool.rounding.keeps_codes for pool in pools)
    # ONNX Runtime pads no 16-bit integers, and its Max takes few integer types.
    moves = not pools and dtype.itemsize > 2
    merges = any(isinstance(step, steps.Maximum) for step in graph.steps)
    if not merges and (moves or (plain and dtype in ("int8", "uint8") and opset >= 12)):
        return dtype
    if dtype.itemsize == 8:
        raise PoolingError(f"dtype {dtype} cannot be pooled exactly in ONNX")
    low, high = finite_range(dtype)
    counts = [sum(step.weights) for step in graph.steps if isinstance(step, steps.Blend)]
    largest = (high - low) * max([1, *counts, *(math.prod(pool.kernel) for pool in sums)])
    return _FLOAT32 if largest < 2**24 else _FLOAT64
