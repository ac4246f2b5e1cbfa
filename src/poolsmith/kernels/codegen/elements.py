"""Reading and writing an array's elements, whatever their type, byte order and spacing."""

from typing import NamedTuple

from poolsmith.core.dtypes import DType, is_bfloat16, is_float
from poolsmith.kernels.codegen import numerics, ragged
from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.vector import F32, Int, Kind, Value, join, known, select


class Element(NamedTuple):
    """How an array holds its elements. Half floats are float32 once loaded."""

    dtype: DType
    dense: bool = True
    """Whether neighbouring lanes are neighbours in memory."""
    mirror: tuple[int, int, int] | None = None
    """For lanes that are neighbours in another order: the elements in a pixel, and whether pixels
    and their channels each run forwards, 1, or backwards, -1. Vectors then start at a pixel."""

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def kind(self) -> Kind:
        if is_float(self.dtype):
            return Kind("f", max(8 * self.size, 32))
        return Kind("i" if self.dtype.kind == "i" else "u", 8 * self.size)

    @property
    def unit(self) -> int:
        """The elements that a load must not split."""
        return self.mirror[0] if self.mirror else 1

    def offset(self, number: Int, step: Int) -> Int:
        """The bytes from a row's first element to another. `step` is that of `load`."""
        if self.mirror is None:
            return number * step
        pixel, pixels, channels = self.mirror
        first = number // pixel * pixel
        return (first * pixels + (number - first) * channels) * self.size

    def load(
        self, code: Code, address: Int, lanes: int = 1, step: Int = 0, count: "Int | None" = None
    ) -> Value:
        """`step` is the bytes between lanes that lie apart; neighbours may end at `count`."""
        stored = self._stored_kind()

        def neighbours(start: Int, lanes: int, last: bool = False) -> Value:
            if count is not None and _ends_early(lanes, count):
                return ragged.load_part(code, start, stored, lanes, count, last)
            return code.load(start, stored, lanes)

        if self.dense:
            raw = neighbours(address, lanes)
        elif self.mirror:
            pixel, pixels, channels = self.mirror
            places = [n // pixel * pixel * pixels + n % pixel * channels for n in range(lanes)]
            first, held = min(places), max(places) - min(places) + 1
            raw = neighbours(address + first * self.size, held, pixels < 0)
            raw = raw.pick([n - first for n in places])
        else:
            raw = join([code.load(address + step * lane, stored) for lane in range(lanes)])
        if not self.dtype.isnative:
            raw = raw.intrinsic("bswap")
        if self._is_half():
            if is_bfloat16(self.dtype):
                return numerics.from_bfloat16(raw)
            return numerics.from_float16(raw, code.machine)
        if self.dtype.kind == "b":  # any byte but 0 is true, and Pillow's masks hold 255
            truth: Value = select(raw > 1, 1, raw)
            return truth
        return raw.bits_as(self.kind)

    def store(
        self, code: Code, address: Int, value: Value, step: Int = 0, count: "Int | None" = None
    ) -> None:
        value = value.cast(self.kind)
        if not self._is_half():
            raw = value.bits_as(self._stored_kind())
        elif is_bfloat16(self.dtype):
            raw = numerics.to_bfloat16(value)
        else:
            raw = numerics.to_float16(value, code.machine)
        if not self.dtype.isnative:
            raw = raw.intrinsic("bswap")
        if count is not None and _ends_early(raw.lanes, count):
            ragged.store_first(code, address, raw, count)
        elif self.dense:
            code.store(address, raw)
        else:
            for lane in range(raw.lanes):
                code.store(address + step * lane, raw.pick([lane]))

    def _is_half(self) -> bool:
        return self.kind == F32 and self.size == 2

    def _stored_kind(self) -> Kind:
        as_is = self.dtype.isnative and not self._is_half()
        return self.kind if as_is else Kind("u", 8 * self.size)


def mirror_of(
    size: int, stride: int, pixel: int = 1, channel_stride: int = 0
) -> tuple[int, int, int] | None:
    """As `Element` has it, for a row with these strides in bytes."""
    channels = channel_stride // size if pixel > 1 else 1
    if abs(stride) != pixel * size or abs(channels) != 1 or min(stride, channels) > 0:
        return None
    return pixel, stride // abs(stride), channels


def _ends_early(lanes: int, count: Int) -> bool:
    return lanes > 1 and not known(count, lanes)
