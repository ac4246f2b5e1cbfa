"""Loads and stores of a part of a vector, for the end of a row. No other byte is touched."""

from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.vector import BOOL, I32, Int, Kind, Value


def first_lanes(code: Code, count: Int, lanes: int, backwards: bool = False) -> Value:
    """True in `count` lanes from one end."""
    # The numbering runs on through the spare lanes of an odd length, which must be false.
    spare = range(lanes, 1 << (lanes - 1).bit_length())
    numbers = code.vector([*range(lanes)[:: -1 if backwards else 1], *spare], I32)
    return Value(code.builder, (numbers < code.value(count, I32)).node, BOOL, lanes)


def load_part(
    code: Code, address: Int, kind: Kind, lanes: int, count: Int, last: bool = False
) -> Value:
    """The first `count` lanes, or the last; from 1 to `lanes`. Others hold zeros or copies."""
    skipped = lanes - count if last else 0
    if code.machine.masks_loads(kind.bits):
        return code.load_masked(address, kind, first_lanes(code, count, lanes, last))
    if isinstance(count, int):
        piece = _piece(count)
        low, high = (
            code.load(address + (skipped + n) * kind.size, kind, piece) for n in (0, count - piece)
        )
        places = [lane if lane < piece else lane + 2 * piece - count for lane in range(count)]
        spare = [0] * (lanes - count)
        return low.pick(spare + places if last else places + spare, high)
    room = code.stack(-(-lanes * kind.size // 8))
    code.store(room, code.value(0, kind, lanes))
    start = skipped * kind.size
    _copy(code, address + start, room + start, kind, count, _piece(lanes - 1))
    return code.load(room, kind, lanes)


def store_first(code: Code, address: Int, value: Value, count: Int) -> None:
    """`count` is from 1 to the value's lanes."""
    kind = value.kind
    if isinstance(count, int) and (count == _piece(count) or not code.machine.masks_stores):
        piece = _piece(count)
        for lane in sorted({0, count - piece}):
            code.store(address + lane * kind.size, value.pick(range(lane, lane + piece)))
    elif code.machine.masks_stores:
        code.store_masked(address, value, first_lanes(code, count, value.lanes))
    else:
        whole = count >= value.lanes
        code.branch(
            whole, lambda: code.store(address, value), lambda: _spill(code, address, value, count)
        )


def _spill(code: Code, address: Int, value: Value, count: Int) -> None:
    room = code.stack(-(-value.lanes * value.kind.size // 8))
    code.store(room, value)
    _copy(code, room, address, value.kind, count, _piece(value.lanes - 1))


def _piece(count: int) -> int:
    """Two runs of this many lanes, a power of two, cover `count`."""
    return 1 << count.bit_length() - 1


def _copy(code: Code, source: Int, target: Int, kind: Kind, count: Int, piece: int) -> None:
    """From 1 to twice `piece` elements, as two runs that overlap."""

    def in_two() -> None:
        for offset in (0, (count - piece) * kind.size):
            code.store(target + offset, code.load(source + offset, kind, piece))

    def in_smaller() -> None:
        _copy(code, source, target, kind, count, piece // 2)

    code.branch(piece == 1 or count >= piece, in_two, in_smaller)
