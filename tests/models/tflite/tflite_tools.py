"""TFLite models of independent pools, and the two tools that judge them: LiteRT and Vela."""

import re
import subprocess
import sys
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

ACCELERATORS = {
    "ethos-u55": "ethos-u55-128",
    "ethos-u65": "ethos-u65-256",
    "ethos-u85": "ethos-u85-256",
}
MAX, AVERAGE, L2 = "MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"


@dataclass(frozen=True)
class Case:
    kind: str
    shape: tuple
    kernel: tuple
    stride: tuple = (1, 1)
    padding: str = "VALID"
    activation: str = "NONE"
    dtype: str = "int8"
    zero_point: int = -3
    dynamic: tuple = ()

    @property
    def output_shape(self):
        batch, *sizes, channels = self.shape
        reach = (1, 1) if self.padding == "SAME" else self.kernel
        counts = [(n - k) // s + 1 for n, k, s in zip(sizes, reach, self.stride, strict=True)]
        return batch, *counts, channels


def _tensor(case, name, shape):
    tensor = schema.TensorT(list(shape), getattr(schema.TensorType, case.dtype.upper()), 0, name)
    if case.dtype != "float32":
        tensor.quantization = schema.QuantizationParametersT(
            scale=[0.05], zeroPoint=[case.zero_point]
        )
    if case.dynamic:
        tensor.shapeSignature = [-1 if a in case.dynamic else n for a, n in enumerate(shape)]
    return tensor


def build(cases):
    """A model in which pool n reads input `x{n}` and makes output `y{n}`."""
    graph = schema.SubGraphT([], [], [], [], "main")
    model = schema.ModelT(3, [], [graph], "pools", [schema.BufferT()])
    codes = {}
    for n, case in enumerate(cases):
        code = getattr(schema.BuiltinOperator, case.kind)
        version = {"int8": 2, "int16": 3}.get(case.dtype, 1)
        options = schema.Pool2DOptionsT(
            getattr(schema.Padding, case.padding),
            *case.stride[::-1],
            *case.kernel[::-1],
            getattr(schema.ActivationFunctionType, case.activation),
        )
        index = codes.setdefault((code, version), len(codes))
        kind = schema.BuiltinOptions.Pool2DOptions
        graph.operators.append(schema.OperatorT(index, [2 * n], [2 * n + 1], kind, options))
        graph.tensors.append(_tensor(case, f"x{n}", case.shape))
        graph.tensors.append(_tensor(case, f"y{n}", case.output_shape))
        graph.inputs.append(2 * n)
        graph.outputs.append(2 * n + 1)
    model.operatorCodes = [schema.OperatorCodeT(c, None, version, c) for c, version in codes]
    return model


def write(model, path):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def read(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def inputs_for(cases, rng):
    """Random codes. Every other channel is all but the lowest, where wrong padding would show."""
    arrays = []
    for case in cases:
        if case.dtype == "float32":
            arrays.append(rng.normal(-1, 2, case.shape).astype("float32"))
            continue
        info = np.iinfo(case.dtype)
        x = rng.integers(info.min, info.max, case.shape, case.dtype, endpoint=True)
        x[..., 1::2] = info.min + (x[..., 1::2] % 64 == 0)
        arrays.append(x)
    return arrays


def litert(path, inputs):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    numbers = [detail["index"] for detail in interpreter.get_input_details()]
    for number, x in zip(numbers, inputs, strict=True):
        interpreter.resize_tensor_input(number, x.shape, strict=True)
    interpreter.allocate_tensors()
    for number, x in zip(numbers, inputs, strict=True):
        interpreter.set_tensor(number, x)
    interpreter.invoke()
    return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]


def _vela(path, target):
    """Its report, and the model that it makes."""
    folder = path.parent / f"vela-{target}"
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", folder]
    command += ["--accelerator-config", ACCELERATORS[target]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout, read(folder / f"{path.stem}_vela.tflite")


def placed(path, target):
    """The numbers of operators that Vela makes for the "CPU" and the "NPU"."""
    counts = re.findall(r"(CPU|NPU) operators = (\d+)", _vela(path, target)[0])
    return {place: int(count) for place, count in counts}


def left_on_cpu(path, target):
    """The outputs' names of the operators that Vela does not put on the NPU."""
    _, model = _vela(path, target)
    return {
        graph.tensors[op.outputs[0]].name.decode()
        for graph in model.subgraphs
        for op in graph.operators
        if model.operatorCodes[op.opcodeIndex].customCode != b"ethos-u"
    }


def random_case(rng, dtype="int8"):
    """A pool near or past the Ethos-U's limits, with few enough outputs to compile quickly."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def between(low, high):
        return int(rng.integers(low, high + 1))

    kind, padding = pick(MAX, AVERAGE), "SAME"
    family = pick("stride", "stride", "wide", "tall")
    if family == "stride":
        kernel, stride = (between(2, 8), between(2, 8)), (between(1, 7), between(4, 7))
        sizes = between(5, 30), between(5, 30)
    elif family == "wide":
        kind, kernel = AVERAGE, (between(9, 12), between(1, 11))
        stride, sizes = (between(1, 4), between(2, 5)), (between(4, 20), between(4, 20))
    else:
        kernel, stride = (between(257, 330), between(1, 3)), (between(1, 60), between(1, 2))
        sizes, padding = (kernel[0] + between(0, 40), between(3, 5)), "VALID"
    if family != "tall" and pick(True, False):
        kernel, stride, sizes = kernel[::-1], stride[::-1], sizes[::-1]
    activation = pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")
    zero_point = {"int8": between(-128, 60), "uint8": between(0, 200), "int16": 0}[dtype]
    shape = (1, *sizes, between(1, 5))
    return Case(kind, shape, kernel, stride, padding, activation, dtype, zero_point)
