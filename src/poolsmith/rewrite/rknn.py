"""How rknn-toolkit2 2.5.0 takes a pool apart, as far as its verdicts show.

The compiler ends most large pools with a convolution that does the striding, and a convolution's
stride has a register of three bits. Whether a pool fits therefore depends on how its kernel and
stride factor, which no bound on either can say.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from poolsmith.core.pool import Pool
from poolsmith.core.windows import Sliding, ceil_div, sliding

_MOST = 7
"""The longest kernel side of the pooling unit, and the largest stride of a convolution."""
_LONGEST_CONVOLUTION = 16
_CHANNEL_BLOCK = 8


class _Link(NamedTuple):
    """One axis of one pool in a chain."""

    size: int
    kernel: int
    pads: tuple[int, int]


def stride_left(pool: Pool, windows: Sequence[Sliding], *, may_fold: bool) -> int:
    """The largest stride that one convolution is left to take.

    An average `may_fold` its windows into the channels if it has no pads, and no steps round it.
    """
    if may_fold and pool.reduction.sums:
        channels = pool.shape[1 if pool.axes[0] == 2 else -1]
        if _become_channels(windows, channels):
            return 1
    return max(map(_odd_part, convolution_strides(pool, windows)), default=1)


def convolution_strides(pool: Pool, windows: Sequence[Sliding]) -> list[int]:
    """The strides that convolutions take, before any is split into its factors."""
    if pool.reduction.selects:
        splits = zip(windows, _shares(windows), strict=True)
        pairs = [(w.stride // first, first // last) for w, (first, last) in splits if not _fills(w)]
        return list(itertools.chain(*pairs))
    return [w.stride for w in windows if not _fills(w)]


def loses_a_window(windows: Sequence[Sliding], overhangs: Sequence[int]) -> bool:
    """Whether ceil mode's last window is lost: a maximum rounds up by its share of the stride."""
    pairs = zip(overhangs, _shares(windows), strict=True)
    return any(overhang >= share for overhang, (_, share) in pairs)


def _shares(windows: Sequence[Sliding]) -> list[tuple[int, int]]:
    """What a maximum keeps of each stride, at first and once it is a chain of short pools.

    A pool may not skip cells, so a convolution takes the rest of the stride each time.
    """
    earlier = max(max(w.kernel for w in windows) - 2, 0) // (_MOST - 1)
    firsts = [_pools_share(w.kernel, w.stride) for w in windows]
    lasts = [max(w.kernel - earlier * (_MOST - 1), 1) for w in windows]
    return [(first, _pools_share(k, first)) for first, k in zip(firsts, lasts, strict=True)]


def _pools_share(kernel: int, stride: int) -> int:
    if stride <= kernel:
        return stride
    if stride % 2 and stride % kernel:
        return 1
    return max(share for share in range(1, kernel + 1) if stride % share == 0)


def _become_channels(windows: Sequence[Sliding], channels: int) -> bool:
    """Whether abutting windows are moved into the channels, by steps that the NPU runs."""
    abut = all(w.kernel == w.stride <= _LONGEST_CONVOLUTION and not w.after for w in windows)
    square = len({w.kernel for w in windows}) == 1 and all(w.count > 1 for w in windows)
    return abut and square and len(windows) == 2 and channels % _CHANNEL_BLOCK == 0


def _fills(w: Sliding) -> bool:
    return w.kernel == w.size and w.count == 1 and not w.before


def _odd_part(stride: int) -> int:
    """A large stride is split into factors of 2 and 4, and what remains."""
    return stride if stride <= _MOST else stride // (stride & -stride)


def pad_reaches_kernel(windows: Sequence[Sliding]) -> bool:
    """Whether the last pool of a maximum's chain is left with a pad that it cannot take."""
    *earlier, last = _chain(windows)
    if any(
        link.pads[0] != link.pads[1] and link.size + link.pads[0] < link.kernel for link in last
    ):
        return True
    return bool(earlier) and any(max(link.pads) >= link.kernel for link in last)


def overruns(windows: Sequence[Sliding]) -> bool:
    """Whether building a maximum for the RK3576 corrupts the compiler's memory."""
    if len(windows) > 2:
        return False
    windows = [sliding(1, 1), *windows][-2:]
    chain = _chain(windows)
    dense = chain if max(last for _, last in _shares(windows)) == 1 else chain[:-1]
    return any(_too_many_tiles(width, height.kernel) for height, width in dense)


def _chain(windows: Sequence[Sliding]) -> list[list[_Link]]:
    """A long maximum is a chain of short ones. All but the last pad no more than half a kernel."""
    rest = [_Link(w.size, w.kernel, (max(w.before, 0), max(w.after, 0))) for w in windows]
    chain = []
    while max(link.kernel for link in rest) > _MOST:
        heads, rest = map(list, zip(*map(_head_and_rest, rest), strict=True))
        chain.append(heads)
    return [*chain, rest]


def _head_and_rest(link: _Link) -> tuple[_Link, _Link]:
    size, kernel, (before, after) = link
    side = min(kernel, _MOST)
    first, second = min(before, side // 2), min(after, side // 2)
    rest = _Link(
        size + first + second - side + 1, kernel - side + 1, (before - first, after - second)
    )
    return _Link(size, side, (first, second)), rest


def _too_many_tiles(width: _Link, height: int) -> bool:
    """A row is pooled in tiles, in a table that allows each twice the cells that the row loses.

    The allocator rounds that length up to an odd one, and so hides some overruns.
    """
    tile, lost = 256 >> (height - 1).bit_length(), width.kernel - 1 - sum(width.pads)
    if lost <= 0:
        return False
    room = max(ceil_div(width.size, tile + 2 * lost) | 1, 3)
    return ceil_div(width.size - lost, tile) > room


def is_gather(windows: Sequence[Sliding]) -> bool:
    """Whether a maximum only picks every n-th cell of one axis, whose length n divides."""
    strided = [w for w in windows if w.stride > 1]
    single = all(w.kernel == 1 for w in windows)
    return single and len(strided) == 1 and strided[0].size % strided[0].stride == 0
