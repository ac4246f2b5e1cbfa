"""Seeded cases for TIM-VX, and the library itself on VeriSilicon's simulator."""

import math
from itertools import product

import numpy as np

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.rewrite import steps
from tests.vendors.libraries.judging import VENDORS, Case, Draws, Driver, counted

_TYPES = ("MAX", "AVG", "L2", "AVG_ANDROID")
_RANKS = {"Pool1d": 1, "MaxPool3d": 3}
_INDEX_TYPES = {"MaxpoolWithArgmax": "uint8", "MaxpoolWithArgmax2": "int32"}
_RARER = ("MaxPool3d", *_INDEX_TYPES, "MaxUnpool2d", "MaxpoolGrad")


def draw(seed):
    draws = Draws(seed)
    name = draws.one(*["Pool2d"] * 12, *["Pool1d"] * 3, *_RARER)
    rank = _RANKS.get(name, 2)
    kind = draws.one(*_TYPES, "MAX") if name not in _RARER else "MAX"
    dtype = draws.one(*["float32"] * 4, *["float16", "int8"] * 2, *["uint8"] * 3, "int16")
    if (kind == "L2" or name == "MaxpoolGrad") and draws.chance(0.7):  # these are meant for floats
        dtype = draws.one("float32", "float16")
    kernel = [draws.between(1, 3 if rank == 3 else 4) for _ in range(rank)]
    stride = [draws.one(1, 1, 2, 2, 2, 3) for _ in kernel]
    if draws.chance(0.3):
        kernel, stride = [draws.one(2, 2, 3, 3, 5)] * rank, stride[:1] * rank
    if name in ("MaxpoolWithArgmax", "MaxUnpool2d"):
        kernel = stride = [2, 2]
    sizes = [k + draws.between(0, 3 if rank == 3 else 7) for k in kernel]
    attributes = {"ksize": kernel, "stride": stride}
    if name != "MaxUnpool2d":
        attributes["round_type"] = draws.one("FLOOR", "FLOOR", "CEILING")
        if name in _RARER[1:] or draws.chance(0.5):
            attributes["padding"] = draws.one("VALID", "SAME")
        else:
            extra = draws.chance(0.08)
            attributes["pad"] = [draws.between(0, k - 1 + extra) for k in kernel for _ in "ab"]
    if name not in _RARER:
        if draws.chance(0.1):
            attributes = {"input_size": sizes}
            if draws.chance(0.6):
                attributes["output_size"] = [draws.between(1, size) for size in sizes]
        attributes["type"] = kind
        if draws.chance(0.15):
            attributes["core"] = draws.one("VIP8000NANOSI_PID0XB5", "VIPNANOQ_PID0X82")
    shape = [draws.between(1, 2), draws.between(1, 4), *sizes[::-1]]
    if rank > 1 and draws.chance(0.25 if name == "Pool2d" else 0.04):
        attributes["layout"] = "CWHN" if rank == 2 else "CWHDN"
        shape.append(shape.pop(1))
    inputs = [draws.array(shape, dtype, 0.1)]
    if name == "MaxUnpool2d":
        inputs.append(draws.array(shape, "uint8") % 4)
        attributes["output_size"] = [2 * size - draws.chance(0.3) for size in sizes]
    if name == "MaxpoolGrad":
        pooled = ps.operator("timvx", "MaxpoolWithArgmax2", **attributes).output_shape(shape)
        inputs.append(draws.array(pooled, dtype, 0))
    options = draws.quants(dtype, 0 if name == "MaxUnpool2d" else 0.2)
    if dtype in ("int8", "int16") and draws.chance(0.5 if dtype == "int8" else 0.9):
        scales = {quant: draws.one(1.0, 0.5, 0.25) for quant in options.values()}
        options = {end: ps.Quant(scales[quant]) for end, quant in options.items()}
    return Case("timvx", name, attributes, tuple(inputs), options)


class Graph:
    """A request. Lengths and attributes are the library's: innermost first."""

    def __init__(self, dtype="float32", *quants):
        """Signed codes are dynamic fixed point where all can be: every operator takes that."""
        powers = all(not q.zero_point and math.log2(q.scale) % 1 == 0 for q in quants if q)
        self.fixed = np.dtype(dtype).kind == "i" and powers
        self.tensors, self.operations, self.outputs = [], [], []

    def tensor(self, role, dtype, shape=(), quant=None, data=None):
        """Without a shape, the library infers one."""
        scale = f"affine {quant.scale} {quant.zero_point}" if quant else "none"
        if quant and self.fixed:
            scale = f"fixed {-int(math.log2(quant.scale))}"
        contents = "-" if data is None else data.tobytes().hex()
        self.tensors.append([role, np.dtype(dtype).name, scale, *counted(shape[::-1]), contents])
        self.outputs += [dtype] * (role == "output")
        return len(self.tensors) - 1

    def holding(self, role, array, quant=None):
        return self.tensor(role, array.dtype, array.shape, quant, array)

    def add(self, name, words, inputs, outputs):
        self.operations.append([name, *words, *counted(inputs), *counted(outputs)])

    def words(self):
        for rows in (self.tensors, self.operations):
            yield len(rows)
            yield from (word for row in rows for word in row)


def _pool_words(attributes):
    given = attributes.get
    lists = ("ksize", "stride", "pad", "input_size", "output_size")
    return [
        _TYPES.index(given("type", "MAX")),
        ("AUTO", "VALID", "SAME").index(given("padding", "AUTO")),
        given("round_type") != "CEILING",
        given("layout", "W")[0] == "C",
        *(word for name in lists for word in counted(given(name, []))),
    ]


class Library:
    def __init__(self):
        (VENDORS / "timvx/driver").stat()
        self.drivers = {}

    def run(self, graph, infers_layout=False, core=None):
        sdk = VENDORS / "timvx/vsi_sdk/prebuilt-sdk/x86_64_linux"
        # The simulator has a mode that opens sockets, so it gets no network. It starts by filling
        # 4 GB unless told otherwise, and on some graphs takes all the memory that there is.
        confined = "prlimit", f"--as={2**30}", "unshare", "--map-root-user", "--net"
        driver = Driver(
            *confined,
            VENDORS / "timvx/driver",
            LD_LIBRARY_PATH=str(sdk / "lib"),
            VIVANTE_SDK_DIR=str(sdk),
            VSIMULATOR_CONTIGUOUS_SIZE=str(2**27),
            **({"VSIMULATOR_CONFIG": core} if core else {}),
        )
        driver = self.drivers.setdefault(core, driver)
        return driver.arrays(graph.outputs, infers_layout, *graph.words())

    def __call__(self, case):
        x, attributes = case.inputs[0], case.attributes
        last = attributes.get("layout", "W")[0] == "C"
        shape = ()
        if case.name == "MaxpoolGrad":
            shape = x.shape
        elif case.name == "MaxUnpool2d":
            size = attributes["output_size"][::-1]
            shape = (x.shape[0], *size, x.shape[3]) if last else (*x.shape[:2], *size)
        elif last:  # layout inference needs every shape, so the library is first asked for it
            moved = {name: value for name, value in attributes.items() if name != "layout"}
            first = self(case._replace(attributes=moved, inputs=(np.moveaxis(x, -1, 1),)))
            if isinstance(first, str):
                return first
            shape = np.moveaxis(first[0], 1, -1).shape
        results = self._run_case(case, shape, last)
        if not isinstance(results, str) and not results[0].itemsize:
            return self._run_case(case, results[0].shape, last)
        return results

    def _run_case(self, case, shape, last):
        x, attributes = case.inputs[0], case.attributes
        graph, source = Graph(x.dtype, *case.options.values()), case.options.get("input_quant")
        inputs = [
            graph.holding("input", array, None if n and case.name == "MaxUnpool2d" else source)
            for n, array in enumerate(case.inputs)
        ]
        outputs = [graph.tensor("output", x.dtype, shape, case.options.get("output_quant"))]
        if case.name in _INDEX_TYPES:
            outputs.append(graph.tensor("output", _INDEX_TYPES[case.name], shape))
        graph.add(case.name, _pool_words(attributes), inputs, outputs)
        return self.run(graph, last, attributes.get("core"))

    def lowered(self, lowering, *arrays):
        """A graph of float steps, each built from the library's operators."""
        graph, specs = Graph(), lowering.specs
        values = [graph.holding("input", array) for array in arrays]
        for step, inputs, outputs in lowering.nodes:
            for value in outputs:
                # An operator's unused output would be pruned together with the operator.
                used = any(value in node.inputs for node in lowering.nodes)
                role = "between" if used and value not in lowering.outputs else "output"
                shape, dtype = specs[value]
                values.append(graph.tensor(role, "int32" if dtype == "int64" else dtype, shape))
            ends = ([values[value] for value in side] for side in (inputs, outputs))
            _add_step(graph, step, specs[inputs[0]], *ends)
        results = self.run(graph, any(_is_last(step) for step in lowering.steps))
        return results if isinstance(results, str) else results[-len(lowering.outputs) :]


def _is_last(step):
    return isinstance(step, steps.PoolStep) and step.axes[0] == 1


def _add_step(graph, step, x, inputs, outputs):
    def lists(*rows):
        return [word for row in rows for word in counted(list(row)[::-1])]

    def constant(values):
        return graph.holding("constant", np.asarray(values, x.dtype))

    def through(name, shape, dtype=x.dtype, source=inputs[0]):
        made = graph.tensor("between", dtype, shape)
        graph.add(name, lists(shape) if name == "Reshape" else [], [source], [made])
        return made

    rank = len(x.shape)
    match step:
        case steps.PoolStep():
            name, words = _pool_step(step, x)
        case steps.Pad():
            name, words = "Pad", [*lists(*zip(*step.pads, strict=True)), step.value]
        case steps.Slice():
            cuts = ((run[0], run[-1] + 1, run.step) for run in step.ranges(x.shape))
            name, words = "StridedSlice", lists(*zip(*cuts, strict=True))
        case steps.Concat():
            name, words = "Concat", [rank - 1 - step.axis, len(inputs)]
        case steps.Reshape():
            name, words = "Reshape", lists(step.specs(x)[0].shape)
        case steps.Transpose():
            name, words = "Transpose", lists(rank - 1 - axis for axis in step.order)
        case steps.Scale():
            name, words, inputs = "Multiply", [], [*inputs, constant(step.constant())]
        case steps.Power():
            base = through("Abs", x.shape) if step.absolute else inputs[0]
            name, words, inputs = "Pow", [], [base, constant([step.exponent])]
        case steps.Cast():
            name, words = "DataConvert", []
        case steps.Scatter(add=True) if rank == 1:
            name, words, inputs = "ScatterND", lists([step.length]), inputs[::-1]
        case _:
            raise NotImplementedError(f"TIM-VX has no {step}")
    graph.add(name, words, inputs, outputs)


def _pool_step(step, x):
    assert set(step.dilation) == {1} and not step.limits
    rank = len(step.axes)
    attributes = {
        "ksize": step.kernel[::-1],
        "stride": step.stride[::-1],
        "pad": [side for pair in step.pads[::-1] for side in pair],
        "layout": "CWHN" if _is_last(step) else "WHCN",
    }
    averages = {"kernel": "AVG", "valid": "AVG_ANDROID"}
    if isinstance(step.reduction, Mean):
        attributes["type"] = averages[step.divisor]
    elif not isinstance(step.reduction, Max):
        assert (step.reduction, step.divisor) == (Norm(2.0), "valid")
        attributes["type"] = "L2"
    if step.numbering is None:
        return {1: "Pool1d", 2: "Pool2d", 3: "MaxPool3d"}[rank], _pool_words(attributes)
    assert step.numbering.scope == "tensor" and not _is_last(step)
    for padding, round_type in product(("VALID", "SAME"), ("FLOOR", "CEILING")):
        typed = attributes | {"pad": [0] * 4, "padding": padding, "round_type": round_type}
        pool = describe(ps.operator("timvx", "MaxpoolWithArgmax2", **typed), *x)
        if pool.windows == step.describe(x).windows:
            return "MaxpoolWithArgmax2", _pool_words(typed)
    raise NotImplementedError(f"TIM-VX's argmax cannot take the pads {step.pads}")
