"""Windows and reductions that no NPU path knows are refused by name, never taken for plain ones."""

import pytest

import poolsmith as ps
import poolsmith.npu
from poolsmith import rewrite
from poolsmith.api.operator import describe

SHAPE = (1, 2, 8, 8)


@pytest.mark.parametrize(
    ("text", "name", "plain"),
    [
        ("max_pool(3, 1, 1, pad_mode='reflect')", "pad_mode='reflect'", "max_pool(3, 1, 1)"),
        ("avg_pool(3, 1, 1, pad_mode='wrap')", "pad_mode='wrap'", "avg_pool(3, 1, 1)"),
        ("max_pool([[True, False], [True, True]], 2)", "a footprint", "max_pool(2)"),
        ("weighted_pool([1, 2, 1], 1, 1)", "a weighted window", "avg_pool(3, 1, 1)"),
        ("area_pool(3)", "an exact area", "adaptive_avg_pool(3)"),
        ("median_pool(2)", "median", "max_pool(2)"),
        ("quantile_pool(0.3, 2)", "quantile", "max_pool(2)"),
        ("var_pool(2)", "variance", "avg_pool(2)"),
        ("std_pool(2)", "standard deviation", "avg_pool(2)"),
        ("max_pool(3, 1, 1, min_count=5)", "min_count", "max_pool(3, 1, 1)"),
        ("avg_pool(3, 1, 1, min_count=5)", "min_count", "avg_pool(3, 1, 1)"),
    ],
)
def test_lower_the_prover_and_tile_name_what_they_refuse(text, name, plain):
    op = ps.parse(text)
    with pytest.raises(ps.PoolingError, match=f"{name}.* is not offered by targets"):
        op.lower("portable", SHAPE)
    with pytest.raises(ps.PoolingError, match=f"{name}.* is not offered by the chip"):
        poolsmith.npu.compile(op, SHAPE, dtype="bfloat16")
    grade = rewrite.prove(describe(op, SHAPE), ps.parse(plain).lower("portable", SHAPE))
    assert grade.kind == "unproven"
    assert name in grade.reason
