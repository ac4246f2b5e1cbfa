"""A sweep's network reads exactly its window's cells, in few merges."""

import itertools
from collections import Counter

import pytest

from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stages.network import Network


def cells(network, level, position, tap=0):
    """The (cell, tap) pairs that reach one position of a level."""
    if level == 0:
        return [(position, tap)]
    return [
        pair
        for term in network.levels[level]
        for pair in cells(network, term.level, position * term.step + term.offset, tap + term.tap)
    ]


@pytest.mark.parametrize("overlap", [False, True])
def test_each_tap_is_merged_and_for_a_sum_only_once(overlap):
    for kernel, stride, dilation in itertools.product(range(1, 40), (1, 2, 3, 4), (1, 2, 3)):
        before = kernel // 3
        network = Network(Form(True, kernel, stride, dilation), before, overlap)
        found = Counter(cells(network, len(network.levels) - 1, 5))
        assert set(found) == {(5 * stride - before + t * dilation, t) for t in range(kernel)}
        assert overlap or set(found.values()) == {1}


@pytest.mark.parametrize(("kernel", "for_max", "for_sum"), [(3, 2, 2), (7, 3, 4), (63, 6, 10)])
def test_merges_grow_with_the_logarithm(kernel, for_max, for_sum):
    networks = [Network(Form(True, kernel, 1), 0, overlap) for overlap in (True, False)]
    assert [len(network.levels) - 1 for network in networks] == [for_max, for_sum]
