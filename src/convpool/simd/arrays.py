"""Memory inside a kernel: strided arrays that are read and written a vector at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convpool.simd.values import (
    Number,
    Type,
    Value,
    constant,
    instruction,
    like,
    listing,
    shuffle,
    statement,
    vector,
)

# Up to this stride, loading whole vectors and shuffling beats loading lane by lane.
LONGEST_SHUFFLED_STRIDE = 4


class Lanes(NamedTuple):
    """An index that takes `width` neighbours at once, like the slice `start : start + width`."""

    start: Number
    width: int
    used: Number | None = None  # if given, the other lanes load zeros and store nothing

    @property
    def mask(self) -> Value:
        assert self.used is not None
        index = np.dtype(np.int32)
        numbers = vector([constant(lane, index) for lane in range(self.width)])
        return numbers < like(constant(0), self.used).to(index)


Key = Number | Lanes | tuple[Number | Lanes, ...]


@dataclass(frozen=True)
class Array:
    """`x[i, j]` loads a scalar and `x[i, Lanes(j, 8)]` a vector. Assigning to either stores.

    The stride under the lanes decides the instruction: 1 is a plain load, 0 is a broadcast.
    """

    pointer: str
    dtype: np.dtype
    shape: tuple[Number, ...] = (0,)
    strides: tuple[Number, ...] = (1,)

    @staticmethod
    def at_address(address: Value, dtype: np.dtype) -> Array:
        return Array(instruction(f"inttoptr {address} to ptr"), dtype)

    @staticmethod
    def on_stack(length: int, dtype: np.dtype) -> Array:
        name = f"%{listing.get().fresh_name()}"
        listing.get().variables.append(f"{name} = alloca [{length} x {Type(dtype)}]")
        return Array(name, dtype, (length,))

    @property
    def address(self) -> Value:
        return Value(constant(0).type, instruction(f"ptrtoint ptr {self.pointer} to i64"))

    def shift(self, elements: Number) -> Array:
        """The same array, starting so many elements further on in memory."""
        if isinstance(elements, int) and elements == 0:
            return self
        offset = like(constant(0), elements)
        moved = instruction(f"getelementptr {Type(self.dtype)}, ptr {self.pointer}, {offset}")
        return replace(self, pointer=moved)

    def from_(self, *corner: Number) -> Array:
        """The part that starts at `corner`, like `x[i:, j:]`."""
        moving: list[tuple[Number, Number]] = []
        fixed: list[tuple[Number, Number]] = []
        for index, stride in zip(corner, self.strides, strict=False):
            base, offset = index.as_sum or (index, 0) if isinstance(index, Value) else (0, index)
            moving.append((base, stride))
            fixed.append((offset, stride))
        part = self
        for index, stride in moving + fixed:
            if not any(isinstance(factor, int) and factor == 0 for factor in (index, stride)):
                part = part.shift(index * stride)
        return part

    def __getitem__(self, key: Key) -> Value:
        first, lanes, stride = self._locate(key)
        width = lanes.width
        if not width:
            return first._load(0)
        if lanes.used is not None and _known(stride) != 0:
            return first._load_some(lanes, stride)
        if isinstance(stride, int) and stride in (0, 1):
            return first._load(width) if stride else first._load(0).splat(width)
        if isinstance(stride, int) and 1 < stride <= min(width, LONGEST_SHUFFLED_STRIDE):
            return first._load_spaced(width, stride)
        return vector([first.shift(lane * stride)._load(0) for lane in range(width)])

    def __setitem__(self, key: Key, number: Number) -> None:
        first, lanes, stride = self._locate(key)
        width = lanes.width
        value = like(constant(0, self.dtype, width), number).to(self.dtype)
        if lanes.used is not None:
            first._store_some(value, lanes, stride)
        elif not width or (isinstance(stride, int) and stride == 1):
            first._store(value)
        else:
            for lane in range(width):
                first.shift(lane * stride)._store(value.lane(lane))

    def prefetch(self, ahead: int = 0, level: int = 1) -> None:
        """Start fetching what lies so many bytes ahead, into a level of cache. A harmless hint."""
        pointer = self.shift(ahead // self.dtype.itemsize).pointer
        listing.get().declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        statement(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {4 - level}, i32 1)")

    def _locate(self, key: Key) -> tuple[Array, Lanes, Number]:
        """The first element that `key` names, the lanes that it takes, and their stride."""
        indices = key if isinstance(key, tuple) and not isinstance(key, Lanes) else (key,)
        corner: list[Number] = []
        lanes = Lanes(0, 0)
        lane_stride: Number = 0
        for index, stride in zip(indices, self.strides, strict=True):
            if isinstance(index, Lanes):
                lanes, lane_stride = index, stride
            corner.append(index.start if isinstance(index, Lanes) else index)
        return self.from_(*corner), lanes, lane_stride

    def _load(self, width: int) -> Value:
        type = Type(self.dtype, width)
        return Value(
            type, instruction(f"load {type}, ptr {self.pointer}, align 1", repeatable=False)
        )

    def _load_spaced(self, width: int, stride: int) -> Value:
        # The last load is pulled back, so that it ends on the last element that we want.
        starts = [min(i * width, (width - 1) * stride + 1 - width) for i in range(stride)]
        loaded = [start + lane for start in starts for lane in range(width)]
        vectors = [self.shift(start)._load(width) for start in starts]
        return shuffle(vectors, [loaded.index(lane * stride) for lane in range(width)])

    def _store(self, value: Value) -> None:
        statement(f"store {value}, ptr {self.pointer}, align 1")

    def _load_some(self, lanes: Lanes, stride: Number) -> Value:
        assert _known(stride) == 1, "only neighbours can be masked"
        zeros, mask = constant(0, self.dtype, lanes.width), lanes.mask
        function = f"{zeros.type} @llvm.masked.load.{zeros.type.suffix}.p0"
        listing.get().declarations[f"declare {function}(ptr, i32, {mask.type}, {zeros.type})"] = (
            None
        )
        text = f"call {function}(ptr {self.pointer}, i32 1, {mask}, {zeros})"
        return Value(zeros.type, instruction(text, repeatable=False))

    def _store_some(self, value: Value, lanes: Lanes, stride: Number) -> None:
        assert _known(stride) == 1, "only neighbours can be masked"
        mask, function = lanes.mask, f"void @llvm.masked.store.{value.type.suffix}.p0"
        listing.get().declarations[f"declare {function}({value.type}, ptr, i32, {mask.type})"] = (
            None
        )
        statement(f"call {function}({value}, ptr {self.pointer}, i32 1, {mask})")


def _known(number: Number) -> int | None:
    """The number, if it is known while the kernel is written."""
    return number if isinstance(number, int) else None
