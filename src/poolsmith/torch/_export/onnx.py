"""One pool's way through either of PyTorch's ONNX exporters.

While the model is traced, the pool is a single opaque step. Only when that step is translated
are the opset and the dynamic axes known, so it is lowered then.
"""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from poolsmith import rewrite
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import NoExactAnswerError, import_extra
from poolsmith.core.operations import Operation
from poolsmith.dialects.definition import Call, Definition
from poolsmith.dialects.registry import define
from poolsmith.dialects.text import from_text, to_text
from poolsmith.torch._export.traced import TracedWriter, is_constant, is_length, known_lengths
from poolsmith.torch._interception import each
from poolsmith.torch._ops.launch import spec_of
from poolsmith.torch._private import example_length, is_exporting, translate_to_onnx

_Value = TypeVar("_Value")

_AXES_AS_INPUT = 18  # the opset from which a reduction's axes are no attribute


def exported_pool(name: str, x: Tensor, keywords: Mapping[str, Any]) -> list[Tensor]:
    """The outputs of `torch.nn.functional`'s pool of a batch, as a step that exports exactly."""
    computed: list[Tensor] = []
    example = list(map(example_length, x.shape))
    adaptive, spans = _as_adaptive(name, keywords, example)
    symbolic = any(isinstance(k, torch.SymInt) for k in spans.values())
    if symbolic and all(statically_known_true(k == x.shape[a]) for a, k in spans.items()):
        return list(_OPAQUE(x, adaptive, example))

    def fixed(value: Any) -> Any:
        if isinstance(value, Sequence):
            return [fixed(entry) for entry in value]
        if isinstance(value, torch.SymInt) and not is_concrete_int(value):
            raise _computed_attribute(name)
        if isinstance(value, Tensor):  # the TorchScript tracer's form of a size
            computed.append(value)
        return int(value) if isinstance(value, Tensor | torch.SymInt) else value

    text = to_text(define("torch", name, (), {key: fixed(v) for key, v in keywords.items()}))
    if is_exporting():
        return list(_OPAQUE(x, text, example))
    step = _TracedStep(text, example, x.dtype, adaptive, list(spans))
    outputs = _TracedPool.apply(x, step, *spans.values(), *computed)  # type: ignore[no-untyped-call]
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _as_adaptive(
    name: str, keywords: Mapping[str, Any], example: Sequence[int]
) -> tuple[str, dict[int, Any]]:
    """For a window that in the example spans some axes and is one cell on the others: the equal
    adaptive pool, and the window's length on each axis that it spans. Otherwise nothing."""
    rank = int(name[-2])

    def is_always(value: Any, number: int) -> bool:
        return all(type(entry) is int and entry == number for entry in each(value, 1))

    plain = is_always(keywords.get("padding", 0), 0) and is_always(keywords.get("dilation", 1), 1)
    special = keywords.get("return_indices") or keywords.get("divisor_override") is not None
    if name[:-2] not in ("max_pool", "avg_pool") or special or not plain:
        return "", {}
    kernel, stride = each(keywords["kernel_size"], rank), keywords.get("stride")
    strides = kernel if stride is None else each(stride, rank) or kernel
    spans = {}
    for axis in range(rank):
        k, s = kernel[axis % len(kernel)], strides[axis % len(strides)]
        if not is_always((k, s), 1):
            spans[2 + axis] = k
    if any(example_length(k) != example[axis] for axis, k in spans.items()):
        return "", {}
    size = [1 if 2 + axis in spans else None for axis in range(rank)]
    return to_text(define("torch", f"adaptive_{name}", (), {"output_size": size})), spans


def _computed_attribute(name: str) -> rewrite.NeedsSizeError:
    return rewrite.NeedsSizeError(
        f"cannot export {name}: an argument is computed from a dynamic size, but ONNX fixes a "
        "pool's window; fix that size, or use an adaptive pool to size 1 for global pooling"
    )


def _pool(x: Tensor, text: str, *_: Any) -> list[Tensor]:
    definition = from_text(text)
    function, keywords = getattr(torch.nn.functional, definition.name), definition.attributes
    # In these two cases PyTorch's own function pins a dynamic length to its example.
    if whole := _whole_axes(definition, x.dim()):
        return [(torch.amax if "max" in definition.name else torch.mean)(x, whole, keepdim=True)]
    if definition.name == "max_pool1d" and not keywords.get("return_indices"):
        return [function(x, **keywords, return_indices=True)[0]]
    outputs = function(x, **keywords)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _emit(
    writer: rewrite.OnnxWriter[_Value],
    x: _Value,
    lengths: Sequence[object],
    opset: int,
    definition: Definition,
    example: Sequence[int],
    dtype: torch.dtype,
) -> list[_Value]:
    """`lengths` is the exporter's knowledge of x: an integer for each axis that is fixed."""

    def describe(shape: Shape) -> Operation:
        return definition.describe(Call(*spec_of(shape, dtype)))

    dynamic = [axis for axis, length in enumerate(lengths) if not isinstance(length, int)]
    whole = _whole_axes(definition, len(example))
    family = "Max" if "max" in definition.name else "Average"
    # ONNX Runtime has no global pool of float64, and ONNX none of integers.
    if len(whole) == len(example) - 2 and dtype.is_floating_point and dtype.itemsize < 8:
        return list(writer.node(f"Global{family}Pool", [x], {}, 1))
    target = rewrite.for_opset(rewrite.load_target("portable"), opset)
    try:
        graph = rewrite.lower(describe(tuple(example)), target, dynamic=dynamic, describe=describe)
    except NoExactAnswerError as error:
        if whole:  # a reduction holds at any length, though fewer NPUs run it
            return _reduce(
                writer, x, "ReduceMax" if family == "Max" else "ReduceMean", whole, opset
            )
        shape = ", ".join("dynamic" if a in dynamic else str(n) for a, n in enumerate(example))
        message = f"cannot export {to_text(definition)} for an input of shape ({shape}): {error}"
        if isinstance(error, rewrite.NeedsSizeError):
            raise rewrite.NeedsSizeError(
                f"{message}, and ONNX fixes a pool's windows; export at a fixed size"
            ) from error
        raise NoExactAnswerError(message) from error
    outputs = rewrite.emit_onnx(graph, writer, [x], opset)
    # The exporters rename a step's outputs, so none may be its input.
    return [writer.node("Identity", [x], {}, 1)[0] if y is x else y for y in outputs]


def _whole_axes(definition: Definition, rank: int) -> list[int]:
    """The axes that an adaptive pool reduces to one cell, if it keeps the others as they are."""
    attributes = definition.attributes
    if not definition.adapts or attributes.get("return_indices"):
        return []
    sizes = each(attributes["output_size"], rank - 2)
    whole = [2 + axis for axis, size in enumerate(sizes) if size == 1]
    return whole if set(sizes) <= {1, None} else []


def _reduce(
    writer: rewrite.OnnxWriter[_Value], x: _Value, operator: str, axes: list[int], opset: int
) -> list[_Value]:
    if opset < _AXES_AS_INPUT:
        return list(writer.node(operator, [x], {"axes": axes}, 1))
    return list(writer.node(operator, [x, writer.constant(np.array(axes, np.int64))], {}, 1))


@dataclass(frozen=True)
class _TracedStep:
    text: str
    example: list[int]
    dtype: torch.dtype
    adaptive: str
    """What the pool equals, if its window is as long as each of the `spanned` axes."""
    spanned: list[int]


class _TracedPool(torch.autograd.Function):
    """The step for the TorchScript exporter (`dynamo=False`).

    Its further inputs are the window's length on each spanned axis, then the computed attributes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: _TracedStep, *_: Any) -> Any:
        outputs = _pool(x, step.text)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def symbolic(g: Any, x: Any, step: _TracedStep, *further: Any) -> Any:
        definition, example = from_text(step.text), step.example
        writer, spans = TracedWriter(g), zip(step.spanned, further, strict=False)
        try:
            if not all(map(is_constant, further[len(step.spanned) :])):
                if not step.spanned or not all(is_length(k, x, axis) for axis, k in spans):
                    raise _computed_attribute(definition.name)
                definition = from_text(step.adaptive)
            lengths = known_lengths(x, len(example))
            outputs = _emit(writer, x, lengths, g.opset, definition, example, step.dtype)
        except rewrite.NeedsSizeError:
            if not all(None not in known_lengths(value) for value in g.graph.inputs()):
                raise
            # No input is dynamic: this exporter has only lost track of the shape, as after `pad`.
            # Should the data decide it after all, the reshape fails, where the pool would be wrong.
            x = g.op("Reshape", x, writer.constant(np.array(example, np.int64)))
            outputs = _emit(writer, x, example, g.opset, definition, example, step.dtype)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


class _ScriptWriter:
    """Writes through onnxscript, which records nodes for the default exporter."""

    def __init__(self, opset: Any) -> None:
        self._opset = opset

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int
    ) -> Sequence[Any]:
        made = getattr(self._opset, op_type)(*inputs, **attributes)
        return made[:outputs] if isinstance(made, Sequence) else [made]

    def constant(self, value: Array) -> Any:
        return self._opset.Constant(value=import_extra("onnx_ir", "onnx").tensor(value))


def _translate(x: Any, text: str, example: Sequence[int]) -> list[Any]:
    opset = import_extra("onnxscript", "onnx").evaluator.default().opset
    dtype = getattr(torch, x.dtype.numpy().name)
    return _emit(_ScriptWriter(opset), x, x.shape, opset.version, from_text(text), example, dtype)


def _define_opaque() -> Any:
    """The step for the default exporter."""
    name = "poolsmith_export::pool"
    torch.library.define(name, "(Tensor x, str text, int[] example) -> Tensor[]")
    torch.library.impl(name, "default", _pool)
    torch.library.register_fake(name, _pool)
    op = torch.ops.poolsmith_export.pool.default
    # Without onnxscript that exporter cannot run, but the TorchScript one still can.
    if importlib.util.find_spec("onnxscript"):
        translate_to_onnx(op, _translate)
    return op


_OPAQUE = _define_opaque()
