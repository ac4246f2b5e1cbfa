"""Random pools that no single command can do, and so go through the rewrite rules."""

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.npu.chip import Chip, Limits
from tests.npu.support import TINY, assert_same_bytes, assert_within_error, random_quant

BARE = Chip("bare", lanes=1, lane_bytes=2048, unit_bytes=2, limits=Limits(pad=0, stride=1))

pytestmark = [
    pytest.mark.parametrize("chip", ["cv183x", TINY, BARE], ids=["cv183x", "tiny", "bare"]),
    pytest.mark.parametrize("seed", range(6)),
]


def awkward_pool(rng, name, **attributes):
    """An operator and a shape: any rank and layout, with dilation, ceil mode and uneven pads."""
    rank = int(rng.integers(1, 4))
    kernel, stride, dilation = rng.integers(1, [[3 if rank == 3 else 5], [6], [3]], (3, rank))
    size = kernel * dilation + rng.integers(0, 24 // rank, rank)
    axes, first = "DHW"[-rank:], rng.integers(2)
    layout, shape = (f"NC{axes}", (2, 4, *size)) if first else (f"N{axes}C", (2, *size, 4))
    padding = [rng.integers(0, k, 2) for k in kernel]
    attributes |= {"dilation": dilation, "ceil_mode": bool(rng.integers(2)), "layout": layout}
    return ps.operator("array", name, kernel, stride, padding, **attributes), shape


def test_max_pools_give_the_same_bytes(seed, chip):
    op, shape = awkward_pool(np.random.default_rng([0, seed]), "max_pool")
    assert_same_bytes(op, shape, chip=chip, dtype=("int8", "bfloat16")[seed % 2])


def test_averages_stay_within_their_stated_error(seed, chip):
    rng = np.random.default_rng([1, seed])
    op, shape = awkward_pool(rng, "avg_pool", count_include_pad=seed < 3)
    options = ({}, {"dtype": "bfloat16"}, {"input_quant": random_quant(rng)})[seed % 3]
    assert assert_within_error(op, shape, chip=chip, **options).max_error <= 3


def test_the_cvitek_average_stays_exact_past_the_limits(seed, chip):
    rng = np.random.default_rng([2, seed])
    strides, pads = rng.integers(16, 20, 2), rng.integers(0, 20, 4)
    op = ps.operator("cvitek", "PoolAvg2D", *rng.integers(1, 7, 2), *strides, *pads)
    assert assert_same_bytes(op, (1, 4, 40, 45), chip=chip).max_error == 0
