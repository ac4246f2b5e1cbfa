"""Each stage, and each of its forms, is reached by a known pool and is right there."""

import pkgutil
from dataclasses import fields, replace

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.kernels.cpu import tuning
from poolsmith.kernels.cpu.runtime import launch
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.separable import stages
from poolsmith.kernels.cpu.separable.plan import plan
from poolsmith.kernels.cpu.separable.stage import Stage
from poolsmith.kernels.layout import Layout
from tests.kernels.cases import assert_matches_reference, is_exact, random_values

# A stage, the option that makes its form, and a float32 pool that reaches it with AVX-512.
FORMS = [
    ("DownPlain", None, "avg_pool(2, layout='HWC')", (8, 8, 32)),
    ("DownPlain", "flat", "max_pool((5, 3, 3), 1, layout='DHW')", (9, 9, 40)),
    ("DownPlain", "narrow", "avg_pool(2, layout='HWC')", (8, 8, 11)),
    ("DownPlain", "wide", "global_avg_pool(layout='HWC')", (7, 7, 200)),
    ("DownRing", "before", "max_pool(3, 1, 1)", (20, 50)),
    ("DownRing", "after", "avg_pool(3, 1, 1)", (20, 400)),
    ("DownRing", "band", "avg_pool(3, 1, 1, layout='HWC')", (9, 9, 64)),
    ("DownPivot", "wide", "max_pool(15, 1, 7, axis=0)", (60, 300)),
    ("DownPivot", "period", "avg_pool(9, 1, dilation=3, axis=0)", (90, 40)),
    ("AlongNetwork", "before", "max_pool(3, 2, 1)", (20, 90)),
    ("AlongNetwork", "band", "avg_pool(5, 1, 2)", (20, 90)),
    ("AlongNetwork", None, "max_pool(10)", (900,)),
    ("AlongNetwork", "narrow", "max_pool(2)", (20, 14)),
    ("AlongNetwork", "reloads", "max_pool(17, 1, 8)", (900,)),
    ("AlongLevels", None, "avg_pool(9, 2, dilation=40)", (900,)),
    ("AlongLevels", "levels", "max_pool(40, 1, dilation=9)", (2000,)),
    ("AlongPivot", None, "avg_pool(700, 1)", (3000,)),
    ("AlongPivot", "period", "max_pool(160, 19, dilation=2)", (3000,)),
    ("AlongFold", None, "adaptive_avg_pool(3)", (500,)),
    ("AlongFold", "grouped", "global_max_pool()", (1, 24, 7, 7)),
    ("AlongFold", "grouped", "avg_pool(20, axis=1)", (6, 100)),
    ("AlongTable", None, "adaptive_max_pool(50)", (6, 120)),
    ("AlongTable", "narrow", "adaptive_avg_pool(5)", (13, 13)),
]


def all_stages(kind=Stage):
    for module in pkgutil.iter_modules(stages.__path__, f"{stages.__name__}."):
        pkgutil.resolve_name(module.name)
    children = [leaf for child in kind.__subclasses__() for leaf in all_stages(child)]
    return children or [kind]


def test_the_table_has_every_stage_and_every_option():
    assert {name for name, *_ in FORMS} == {kind.__name__ for kind in all_stages()}
    options = {field.name for kind in all_stages() for field in fields(kind)}
    assert {option for _, option, *_ in FORMS} - {None} == options - {"dims", "pixels"}


@pytest.mark.parametrize(("name", "option", "text", "shape"), FORMS)
def test_a_form_is_reached_and_right(name, option, text, shape, monkeypatch):
    pool = describe(ps.parse(text), shape)
    layouts = [Layout.packed(*spec, range(len(shape))) for spec in (*pool.inputs, *pool.outputs)]
    # Any processor can run what is planned for another, since LLVM splits or joins the vectors.
    bits, features = (256, "+avx2") if option == "reloads" else (512, "+avx2,+avx512bw")
    planned = host()._replace(triple="x86_64", features=features, vector_bits=bits)
    recipe, work, _ = plan(pool, layouts, planned._replace(caches=type(planned.caches)()))
    (stage,) = [stage for stage in recipe.stages if type(stage).__name__ == name]
    defaults = {field.name: field.default for field in fields(stage)}
    assert option is None or getattr(stage, option) != defaults[option]

    monkeypatch.setattr(
        "poolsmith.kernels.cpu.separable.pooling.plan", lambda *_, **__: (recipe, work, None)
    )
    x = random_values(np.random.default_rng(0), *pool.inputs[0])
    for variant in ("never", "always"):
        monkeypatch.setattr(launch, "SPECIALISE", variant)
        assert_matches_reference(pool, [x], is_exact(pool))


def test_windows_too_large_for_scratch_take_one_stage(monkeypatch):
    pool = describe(ps.parse("adaptive_avg_pool(5)"), (40, 90))
    layouts = [Layout.packed(*spec, range(2)) for spec in (*pool.inputs, *pool.outputs)]
    assert len(plan(pool, layouts, host()).recipe.stages) == 2
    monkeypatch.setattr(tuning, "USUAL", replace(tuning.USUAL, most_scratch=0))
    assert [stage.dims for stage in plan(pool, layouts, host()).recipe.stages] == [(1, 2)]
