import numpy as np
import pytest

from poolsmith.bench.floor import WAYS, Floor


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("read", "written"), [(51200, 12800), (1536, 35840), (3584, 3584)])
def test_every_way_reads_each_word_once_a_pass_and_writes_them_all(read, written, threads):
    floor, generator = Floor(read, written, threads), np.random.default_rng(0)
    assert sum(a.nbytes for a in floor.sources) == read
    assert sum(a.nbytes for a in floor.targets) == written
    for source in floor.sources:
        source[...] = generator.integers(0, 256, source.size)
    words = sum(int(source.view(np.uint64).sum()) for source in floor.sources)
    for way in WAYS:
        for target in floor.targets:
            target.base[...] = 0
        assert floor.run(way) == words * floor.passes % 2**64
        for target in floor.targets:
            assert target.all() and np.count_nonzero(target.base) == target.size
