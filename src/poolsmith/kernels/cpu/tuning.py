"""Every measured threshold that shapes a plan or a loop, as one record for each machine.

A value follows from what a processor has, never from its name. None changes a result's meaning,
but some change the order in which floats are added.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from poolsmith.kernels.codegen.machine import Machine

PAGE = 4096


@dataclass(frozen=True, eq=False)
class Tuning:
    # Tiles.
    cached_bytes: int = 16 << 10
    """The most partial results of one tile, which share the level-1 cache with its arrays."""
    ring_bytes: int = 256 << 10
    """Rows in pieces stream badly, which costs more than a ring in the level-2 cache."""
    tile_cells: int = 1 << 15
    """Input of one tile, where scratch does not limit it: small enough to share among threads."""
    even_tasks: int = 32
    least_tile_cells: int = 1 << 13
    """Threads end together if there are so many tasks, so planes are shared out down to this."""
    shortest_row: int = 4096
    """Rows are not cut into pieces of fewer elements, which would not stream well."""
    streams: int = 4
    """Planes that are read together from main memory."""
    most_scratch: int = 2 << 20
    """Bytes. Beyond them, windows that hardly overlap are read whole."""
    heavy_overlap: int = 6
    """From this many windows to a cell, sharing their partial results pays."""
    most_channels: int = 4
    """More interleaved channels than this fill enough of a vector on their own."""

    # Loops.
    most_taps: int = 32
    """Written out in one loop body."""
    most_loads: int = 48
    """Written out for one row."""
    few_taps: int = 3
    """A loop over no more taps, rows or windows is written out."""
    few_rows: int = 4
    few_windows: int = 8
    chains: int = 4
    """Vectors that one step handles together, so that their merges overlap."""
    far_chains: int = 16
    """The same, down rows that are dear to visit."""
    spare_registers: int = 4
    """Left free when rows are held in registers."""
    strided_lanes: int = 4
    """Of a vector whose lanes are loaded one by one."""
    store_cost: int = 2
    """Of a partial result, in loads."""

    # Bands of output rows.
    most_band_taps: int = 9
    tallest_band: int = 4
    small_plane: int = 8
    """Steps of a plane whose bands are written out, which turns their borders into numbers."""

    # Down a ring.
    longest_ring: int = 7
    widest_ring: int = 3
    """Taps along the row. With more, the merges that a network shares outweigh its shifts."""
    widest_ring_of_bytes: int = 5
    """The same for their sums, whose narrow lanes take two instructions to shift."""
    widest_ring_of_pixels: int = 3
    """The same for wide lanes with channels. It is 0 where each load splits a cache line."""
    short_row: int = 8
    """Vectors in a row so short that its plane stays cached while it is taken by columns."""

    # From a pivot.
    held_suffixes: int = 13
    """Windows whose suffixes fit in registers."""
    longest_held_row: int = 256
    longest_prefetched: int = 32
    shortest_scan: int = 32

    # Along the row.
    longest_network_stride: int = 16
    """Half as long for pixels of three channels, which take three vectors at a time."""
    network_spare_registers: int = 6
    most_carried: int = 16
    """Steps that a network keeps. With more, moving them on costs more than a scan would."""
    reloads_beat_shifts: bool = False
    """Whether loading a vector again, a few lanes on, is cheaper than shifting it."""
    longest_levels_stride: int = 8
    longest_strided_levels: int = 128
    most_top_taps: int = 7
    shortest_fold: int = 8
    fold_group: int = 8
    """Rows whose vectors are folded together."""
    longest_grouped_fold: int = 32
    """Vectors in a window; beyond that its folding hardly counts."""

    # The direct kernel.
    staged_bytes: int = 24 << 10
    """The staged cells that one group of windows reads."""
    staged_rows: int = 8
    longest_upright_stride: int = 4
    """Along the row. Beyond it, each lane takes a tile of its own."""
    longest_upright_block: int = 4
    """The same for windows that do not overlap. It is longer where any byte can move anywhere."""
    staged_overlaps: int = 6
    """A tile is at least so many times as long as what it shares with the next."""
    least_in_place: int = 8
    """Steps in a row that is read in place, though its ends must be staged."""
    row_in_place: int = 1024
    """Elements of such a row in one tile."""
    most_staged: int = 56 << 20
    """Bytes of scratch. Beyond them tiles shrink, and then vectors."""
    least_running: int = 7
    """The shortest side of a box of integers that takes running sums."""
    area_run: int = 1024
    """Elements of a row that an exact area takes at a time."""


USUAL = Tuning()


def tuning_for(machine: Machine) -> Tuning:
    return _adapted(USUAL, machine)


@lru_cache(16)
def _adapted(usual: Tuning, machine: Machine) -> Tuning:
    caches, split = machine.caches, machine.has_split_vectors
    return replace(
        usual,
        cached_bytes=min(usual.cached_bytes, caches.first // 4),
        staged_bytes=min(usual.staged_bytes, caches.first // 2),
        ring_bytes=caches.second // 4,
        widest_ring=5 if split else usual.widest_ring,
        widest_ring_of_pixels=5
        if split
        else usual.widest_ring_of_pixels * (machine.vector_bits < 512),
        reloads_beat_shifts=split,
        longest_upright_block=8 if machine.has("avx512vbmi") else usual.longest_upright_block,
    )
