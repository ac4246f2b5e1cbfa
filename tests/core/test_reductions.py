"""Every reduction, given to every reader: the answer is NumPy's, or a refusal that names it."""

import re
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
import pytest
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view

import poolsmith as ps
from poolsmith import kernels, reference, rewrite
from poolsmith.api.operator import definition_of
from poolsmith.chunked import graph as chunked
from poolsmith.core import compare
from poolsmith.core.dtypes import finite_range, is_float
from poolsmith.core.operations import Gradient, Mask
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import (
    JOINT,
    LARGER,
    SMALLER,
    SUM,
    Magnitude,
    Max,
    Mean,
    MeanAs,
    Min,
    Missing,
    Mode,
    Norm,
    Reduction,
    Skipping,
    Sum,
    Variance,
)
from poolsmith.core.windows import sliding
from poolsmith.dialects.definition import Call, Definition
from poolsmith.dialects.registry import TRANSLATED
from poolsmith.dialects.translate import translate
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine
from poolsmith.report import explanation
from tests.rewrite.cases import run_onnx


class Lowest(Reduction):
    name, merges, selects = "lowest", (SMALLER,), True


class Total(Reduction):
    name, merges, linear = "total", (SUM,), True


class Energy(Reduction):
    name, merges, divides = "energy", (SUM,), True

    def lift(self, cells, maths):
        return (maths.power(cells, 2),)


class Peak(Reduction):
    """It merges as a maximum does, but selects no cell."""

    name, merges = "peak", (LARGER,)

    def lift(self, cells, maths):
        return (abs(cells),)


class Spread(Reduction):
    """Two fields."""

    name, merges = "spread", (LARGER, SMALLER)

    def lift(self, cells, maths):
        return cells, cells

    def finish(self, fields, divisor, scale, maths):
        return (fields[0] - fields[1]) * scale


class Scatter(Reduction):
    """Three fields that merge jointly: a count, a mean, and the squares about it."""

    name, merges = "made-up variance", (JOINT,) * 3

    def lift(self, cells, maths):
        return 1, cells, 0

    def merge(self, a, b, maths):
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / maths.where(count > 0, count, 1)
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    def finish(self, fields, divisor, scale, maths):
        return fields[2] / fields[0]


class Median(Reduction):
    name, merges = "median", ()


WINDOW = (-2, -1)
OFFERED = {
    Max(): lambda cells: cells.max(WINDOW),
    Max("skip"): lambda cells: cells.max(WINDOW),
    Max("ignore"): lambda cells: cells.max(WINDOW),
    Mean(): lambda cells: cells.mean(WINDOW),
    Norm(2.0): lambda cells: np.sqrt((cells**2).mean(WINDOW)),
}
MADE_UP = {
    Lowest(): lambda cells: cells.min(WINDOW),
    Total(): lambda cells: cells.sum(WINDOW),
    Energy(): lambda cells: (cells**2).mean(WINDOW),
    Peak(): lambda cells: abs(cells).max(WINDOW),
    Spread(): lambda cells: np.ptp(cells, WINDOW),
    Scatter(): lambda cells: cells.var(WINDOW),
    Median(): lambda cells: np.median(cells, WINDOW),
}


def present(name):
    return lambda cells: getattr(np.ma.masked_equal(cells, NODATA), name)(WINDOW).filled(NODATA)


NODATA = 3
GAPS = Missing(nan=False, value=NODATA)
FORWARD_ONLY = {
    Min(): lambda cells: cells.min(WINDOW),
    Variance(): lambda cells: cells.var(WINDOW),
    Sum(): lambda cells: cells.sum(WINDOW),
    MeanAs(np.dtype("float64")): lambda cells: cells.mean(WINDOW),
    Magnitude(): lambda cells: abs(cells).max(WINDOW),
    Magnitude(largest=False): lambda cells: abs(cells).min(WINDOW),
    Mode(): lambda cells: scipy.stats.mode(cells, WINDOW).mode,
    Skipping(Max(), GAPS): present("max"),
    Skipping(Min(), GAPS): present("min"),
    Skipping(Sum(), GAPS): present("sum"),
    Skipping(Mean(), GAPS): present("mean"),
}
UNLISTED = FORWARD_ONLY | MADE_UP
"""Those that gradients, rules and chips do not know."""
ORACLES = OFFERED | UNLISTED
SHAPE, KERNEL, STRIDE = (1, 2, 13, 17), 9, 2


def pool_of(reduction, dtype=None, **rest):
    dtype = dtype or ("int8" if reduction == Mode() else "float32")
    windows = tuple(sliding(size, KERNEL, STRIDE) for size in SHAPE[2:])
    return Pool(SHAPE, np.dtype(dtype), (2, 3), windows, reduction, **rest)


def values(dtype):
    """A ramp with noise, so that no two reductions agree."""
    x = np.random.default_rng(0).uniform(-4, 4, SHAPE) + np.linspace(-9, 7, SHAPE[-1])
    x[..., ::3] = NODATA
    return x.astype(dtype)


def oracle(reduction, x):
    cells = sliding_window_view(x.astype(float), (KERNEL, KERNEL), (2, 3))[:, :, ::STRIDE, ::STRIDE]
    y = ORACLES[reduction](cells)
    dtype = reduction.result_type(x.dtype)
    if is_float(dtype):
        return y
    stepped = reduction.is_average and reduction.missing is not None  # no window is all gaps
    return np.clip(np.rint(y), *finite_range(dtype)) + stepped * (np.rint(y) == NODATA)


@dataclass(frozen=True)
class Given(Definition):
    """An operator that means one description, so that it can reach the readers of operators."""

    dialect, name = "test", "given"
    pool: Pool

    def describe(self, call):
        return self.pool


def on_dask(pool, x, chunks):
    array = da.from_array(x, chunks)
    return chunked.pooled(pool, chunked.Chunked(array.chunks, array.name, array))[0]


def lowered(pool, target):
    return rewrite.lower(pool, rewrite.load_target(target), allow_error=1)


def on_npu(pool, x):
    op = ps.Operator(Given(pool))
    return ps.npu.compile(op, SHAPE, dtype=x.dtype).run(x)


def translated(dialect):
    def read(pool, x):
        found = translate(Given(pool), dialect, Call.checked(SHAPE, x.dtype))
        op = ps.Operator(found.definition)
        if definition_of(op).channels_last:
            return np.moveaxis(op.reference(np.moveaxis(x, 1, -1)), -1, 1)
        return op.reference(x)

    return read


def as_onnx(pool, x):
    """One step that no rule has looked at, straight to the emitter."""
    builder = rewrite.Builder(*pool.inputs)
    graph = builder.graph(
        builder.add(
            step_of(pool.reduction, divisor=1 if isinstance(pool.reduction, Norm) else "valid"), 0
        )
    )
    (y,) = run_onnx(rewrite.Lowered(graph.inputs, graph.nodes, graph.outputs).to_onnx(), x)
    return y / KERNEL if isinstance(pool.reduction, Norm) else y  # ONNX's norm takes no mean


def step_of(reduction, **rest):
    geometry = (KERNEL,) * 2, (STRIDE,) * 2, ((0, 0),) * 2, (1, 1)
    return rewrite.PoolStep((2, 3), *geometry, reduction, **rest)


# Each reader, its dtypes, and the reductions that it must answer.
PLAIN, ALL = (Max, Mean), (Max, Mean, Norm)
COMPILED = (
    *ALL,
    Min,
    Sum,
    MeanAs,
    Mode,
    Skipping,
    Magnitude,
    Total,
    Energy,
    Lowest,
    Peak,
    Spread,
    Scatter,
    Variance,
)
BOTH = ("float32", "int8")
READERS = {
    "reference": (lambda pool, x: reference.run(pool, x)[0], BOTH, COMPILED),
    "kernels": (lambda pool, x: kernels.run(pool, x)[0], BOTH, COMPILED),
    "dask, gathering": (lambda pool, x: on_dask(pool, x, 9), BOTH, COMPILED),
    "dask, in a tree": (lambda pool, x: on_dask(pool, x, 2), BOTH, COMPILED),
    "rules": (lambda pool, x: lowered(pool, "rk3588")(x), ("float32",), ALL),
    "onnx emitter": (as_onnx, ("float32",), ALL),
    "npu": (on_npu, ("int8",), PLAIN),
    **{f"to {name}": (translated(name), ("float32",), (Max,)) for name in TRANSLATED},
}


@pytest.mark.parametrize("reduction", ORACLES, ids=repr)
@pytest.mark.parametrize(
    ("reader", "dtype"), [(name, t) for name, r in READERS.items() for t in r[1]]
)
def test_a_reader_is_right_or_refuses_by_name(reader, dtype, reduction):
    read, _, must_answer = READERS[reader]
    x = values(dtype)
    try:
        y = read(pool_of(reduction, dtype), x)
    except ps.PoolingError as refusal:
        assert type(reduction) not in must_answer or (reduction, dtype) == (Mode(), BOTH[0]), (
            refusal
        )
        # Of a reduction that it has, a dialect may name the divisor that differs.
        assert reduction.name in str(refusal) or (reduction in OFFERED and reader.startswith("to "))
    else:
        steps = 1 if reader == "npu" and reduction.divides else 0  # the chip has no divider
        np.testing.assert_allclose(
            np.asarray(y), oracle(reduction, x), rtol=2e-5, atol=steps + 2e-5
        )


@pytest.mark.parametrize("source", ORACLES, ids=repr)
def test_no_reduction_is_taken_for_another(source):
    for other in ORACLES:
        dtype = "int8" if Mode() in (source, other) else "float32"
        pool = pool_of(source, dtype)
        alike = other == source or type(other) is type(source) is Max
        try:
            assert (compare.mismatch(pool, pool_of(other, dtype), ("a", "b")) is None) == alike
        except ps.PoolingError as refusal:
            assert not alike and source.name in str(refusal)
        builder = rewrite.Builder(*pool.inputs)
        grade = rewrite.prove(pool, builder.graph(builder.add(step_of(other), 0)))
        assert grade.exact == (other == source and source in OFFERED), (other, grade)
        if source in UNLISTED and other == source:
            assert source.name in grade.reason


@pytest.mark.parametrize("reduction", UNLISTED, ids=repr)
@pytest.mark.parametrize(
    "read", [Gradient, Mask, lambda pool: rewrite.check(pool, rewrite.load_target("portable"))]
)
def test_readers_that_list_their_reductions_refuse_any_other(read, reduction):
    if read is Gradient and isinstance(reduction, Magnitude):
        assert read(pool_of(reduction)).outputs == pool_of(reduction).inputs
        return
    with pytest.raises(ps.PoolingError, match=re.escape(f"the {reduction.name} reduction")):
        read(pool_of(reduction))


@pytest.mark.parametrize("reduction", [Median(), Mode()], ids=repr)
def test_ahead_of_time_code_refuses_what_has_no_window_kernel(reduction):
    with pytest.raises(ps.PoolingError, match=f"the {reduction.name} reduction"):
        CFunction(pool_of(reduction), cross_machine(None, None), "pool")


@pytest.mark.parametrize("reduction", MADE_UP, ids=repr)
def test_explain_calls_it_by_its_name(reduction, capsys):
    explanation.show(Given(pool_of(reduction)), Call.checked(SHAPE), explanation.Console(width=400))
    assert f"value       the {reduction.name}\n" in capsys.readouterr().out


def test_any_selecting_reduction_has_indices():
    x = values("float32")
    y, indices = reference.run(pool_of(Lowest(), numbering=Numbering()), x)
    named = np.take_along_axis(x.reshape(1, 2, -1), indices.reshape(1, 2, -1), -1)
    np.testing.assert_array_equal(y, oracle(Lowest(), x))
    np.testing.assert_array_equal(named.reshape(y.shape), y)


def test_a_class_that_states_no_algebra_is_refused():
    class Min:
        pass

    with pytest.raises(ps.PoolingError, match=r"Min.* states no algebra"):
        replace(pool_of(Max()), reduction=Min())
