"""The tables that tell the product kernel where its operands lie."""

import functools
import math
from typing import NamedTuple

import numpy as np


class Walk(NamedTuple):
    """One axis of places or of taps, and its strides in the two arrays that it runs through."""

    name: str
    size: int
    step: int
    strides: tuple[int, int]


class Real(NamedTuple):
    """Along one axis of an image, position p and tap t meet a real cell, not padding, when
    p × stride + t × dilation is in `cells`."""

    position: str
    tap: str
    stride: int
    dilation: int
    cells: range

    def mask(self, positions: np.ndarray, taps: np.ndarray) -> np.ndarray:
        cell = positions * self.stride + taps * self.dilation
        return np.asarray((cell >= self.cells.start) & (cell < self.cells.stop))


class Tables(NamedTuple):
    places: np.ndarray  # for each block of places, their offsets in `a` and in `out`
    taps: np.ndarray  # offsets in `a` and in `b`
    ends: np.ndarray  # for each block, its first tap and the end of them


@functools.lru_cache(maxsize=64)
def tables(
    places: tuple[Walk, ...], taps: tuple[Walk, ...], rows: int, real: tuple[Real, ...]
) -> Tables:
    """A block of places gets only the taps at which one of them, at least, meets a real cell."""
    place_offsets, place_at = _offsets(places, multiple=rows)
    tap_offsets, tap_at = _offsets(taps)
    ends = np.tile([0, len(tap_offsets)], (len(place_offsets) // rows, 1))
    if real:
        at = {**{name: p[:, None] for name, p in place_at.items()}, **tap_at}
        meets = functools.reduce(np.logical_and, [r.mask(at[r.position], at[r.tap]) for r in real])
        wanted = np.logical_or.reduce(meets.reshape(len(ends), rows, -1), axis=1)
        lists: dict[bytes, tuple[int, int]] = {}
        chosen: list[np.ndarray] = []
        for block, mask in enumerate(wanted):
            if (key := mask.tobytes()) not in lists:
                first = sum(map(len, chosen))
                chosen.append(tap_offsets[mask])
                lists[key] = first, first + len(chosen[-1])
            ends[block] = lists[key]
        tap_offsets = np.concatenate([*chosen, tap_offsets[:1]])  # never empty

    # Small entries keep the tables out of the way in cache.
    reach = max(sum(walk.size * abs(walk.strides[i]) for walk in places + taps) for i in (0, 1))
    dtype = np.int32 if reach < 2**31 else np.int64
    return Tables(place_offsets.reshape(-1, rows, 2).astype(dtype), tap_offsets.astype(dtype), ends)


def _offsets(
    walks: tuple[Walk, ...], multiple: int = 1
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Every position's two offsets, and its coordinates. The last repeats to make a `multiple`."""
    axes = [np.minimum(np.arange(0, size, step), size - step) for _, size, step, _ in walks]
    # Walk forwards through memory, even where the view goes backwards.
    axes = [
        axis[:: -1 if walk.strides[1] < 0 else 1] for axis, walk in zip(axes, walks, strict=True)
    ]
    count = math.prod(map(len, axes))
    flat = np.minimum(np.arange(count + -count % multiple), count - 1)
    indices = np.unravel_index(flat, [len(axis) for axis in axes]) if axes else ()
    at = {walk.name: axis[index] for walk, axis, index in zip(walks, axes, indices, strict=True)}
    offsets = np.zeros((len(flat), 2), np.int64)
    for walk in walks:
        if walk.size > 1:
            offsets += at[walk.name][:, None] * np.array(walk.strides, np.int64)
    return offsets, at
