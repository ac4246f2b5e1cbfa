"""Seeded pools, lowered for every target, and run against the reference."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import reference, rewrite
from poolsmith.api.operator import describe
from poolsmith.core.dtypes import is_float
from poolsmith.core.errors import NoExactAnswerError
from poolsmith.core.reductions import Max, Norm
from tests.rewrite import cases
from tests.rewrite.cases import STRICT

# Those left out differ from one of these in their judge alone.
TARGETS = sorted({*rewrite.target_names()} - {"ethos-u65", "cv181x", "cv180x", "rk3568"})


def pools_for(name, seed, count):
    rng = np.random.default_rng([seed, *name.encode()])
    dtypes = (
        ("int8", "uint8", "int16") if "ethos" in name else ("float32", "float32", "float16", "int8")
    )
    for _ in range(count):
        indices = name in ("portable", "timvx") and rng.random() < 0.3
        pool = cases.random_pool(rng, cases.pick(rng, *dtypes), indices=indices)
        yield pool, cases.random_input(rng, pool.inputs[0])


def is_owed_a_rewrite(pool, target):
    """The exceptions are those of docs/targets.md."""
    if isinstance(pool.reduction, Norm) and "power" not in target.steps:
        return False
    if pool.numbering and target.name == "timvx":
        return all(w.taps(0).step == 1 for w in pool.windows)
    if target.judge and target.judge.compiler == "rknn":
        plain = (
            len(pool.shape) == 4 and pool.axes == (2, 3) and not isinstance(pool.reduction, Norm)
        )
        occupied = not any(w.empty() or w.taps(0).step > w.size for w in pool.windows)
        return plain and occupied and (is_float(pool.dtype) or isinstance(pool.reduction, Max))
    return True


@pytest.mark.parametrize("name", TARGETS)
def test_rewrites_exist_are_legal_and_keep_to_their_grade(name):
    target = rewrite.load_target(name)
    for pool, x in pools_for(name, 1, 40):
        try:
            graph = rewrite.lower(pool, target)
        except NoExactAnswerError:
            assert not is_owed_a_rewrite(pool, target), pool
            continue
        cases.assert_legal(graph, target)
        cases.assert_as_graded(graph.grade, cases.run_plainly(graph, x), reference.run(pool, x))


@pytest.mark.parametrize("name", TARGETS)
def test_onnx_runtime_keeps_to_the_grade(name):
    target = rewrite.load_target(name)
    for pool, x in pools_for(name, 2, 15):
        if is_owed_a_rewrite(pool, target):
            graph = rewrite.lower(pool, target)
            results = cases.run_onnx(graph.to_onnx(), x)
            cases.assert_as_graded(graph.grade, results, reference.run(pool, x))


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 19, 22])
def test_every_opset(opset):
    rng = np.random.default_rng(opset)
    target = rewrite.for_opset(rewrite.load_target(STRICT), opset)
    for _ in range(10):
        pool = cases.random_pool(rng, "float32")
        graph, x = rewrite.lower(pool, target), cases.random_input(rng, pool.inputs[0])
        results = cases.run_onnx(graph.to_onnx(opset), x)
        cases.assert_as_graded(graph.grade, results, reference.run(pool, x))


@pytest.mark.parametrize("name", [STRICT, "tosa-8k", "cv183x"])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(name):
    rng = np.random.default_rng(3)
    for _ in range(25):
        pool = cases.random_pool(rng, "float32")
        if isinstance(pool.reduction, Norm):
            pool = replace(pool, reduction=Max(), divisor=None)
        x = cases.random_input(rng, pool.inputs[0])
        x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        graph = rewrite.lower(pool, rewrite.load_target(name))
        cases.assert_as_graded(graph.grade, cases.run_plainly(graph, x), reference.run(pool, x))


@pytest.mark.parametrize("name", [STRICT, "tosa-8k", "portable"])
def test_a_graph_with_a_dynamic_batch_holds_for_any_batch(name):
    rng, held = np.random.default_rng(4), 0
    for _ in range(15):
        pool = cases.random_pool(rng, cases.pick(rng, "float32", "int8"))
        if 0 in pool.axes:
            continue
        graph = rewrite.lower(pool, rewrite.load_target(name), dynamic=[0])
        other = replace(pool, shape=(5, *pool.shape[1:]))
        x = cases.random_input(rng, other.inputs[0])
        results = cases.run_plainly(graph.at(other.shape), x)
        cases.assert_as_graded(graph.grade, results, reference.run(other, x))
        held += 1
    assert held > 5


def lower_dynamic(text, target):
    op = ps.parse(text)
    pool, target = describe(op, (1, 2, 20, 20)), rewrite.load_target(target)
    return op, rewrite.lower(pool, target, dynamic=[0, 2, 3], describe=partial(describe, op))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("max_pool(13, 1, 6)", STRICT),
        ("max_pool(3, 9)", STRICT),
        ("lp_pool(2, 3, 2)", STRICT),
        ("avg_pool(3, 1, 1)", "tosa-8k"),
        ("max_pool(3, 2, 1, ceil_mode=True)", "portable"),
    ],
)
def test_a_graph_with_dynamic_sizes_holds_for_any_size(text, target):
    op, graph = lower_dynamic(text, target)
    model, rng = graph.to_onnx(), np.random.default_rng(5)
    for shape in [(1, 2, 3, 4), (3, 2, 31, 8), (1, 2, 64, 101)]:
        x = rng.standard_normal(shape, "float32")
        cases.assert_as_graded(graph.grade, cases.run_onnx(model, x), [op.reference(x)])


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("avg_pool(3, 1, 1, count_include_pad=False)", STRICT),
        ("adaptive_avg_pool(3)", "portable"),
        ("max_pool(3, 2, 'same')", "portable"),
    ],
)
def test_a_rewrite_that_depends_on_a_dynamic_size_is_refused(text, target):
    with pytest.raises(rewrite.NeedsSizeError, match="dynamic"):
        lower_dynamic(text, target)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "text", ["max_pool(9, 2, 4)", "avg_pool(3, 1, 1, count_include_pad=False)"]
)
def test_scales_are_kept(text, dtype):
    op, scales = (
        ps.parse(text),
        {"input_quant": ps.Quant(0.25, 7), "output_quant": ps.Quant(0.5, 2)},
    )
    graph = op.lower(STRICT, (1, 2, 9, 9), dtype=dtype, **scales)
    x = cases.random_input(np.random.default_rng(6), graph.inputs[0])
    for results in ([graph(x)], cases.run_onnx(graph.to_onnx(), x)):
        cases.assert_as_graded(graph.grade, results, [op.reference(x, **scales)])


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "float64"])
@pytest.mark.parametrize("text", ["global_max_pool()", "max_pool(9, 2, 4)"])
def test_onnx_runtime_runs_a_max_of_wide_types(text, dtype):
    op = ps.parse(text)
    graph = op.lower(STRICT, (1, 2, 9, 9), dtype=dtype)
    x = cases.random_input(np.random.default_rng(7), graph.inputs[0])
    cases.assert_as_graded(graph.grade, cases.run_onnx(graph.to_onnx(), x), [op.reference(x)])
