"""Where the cells of a padded axis come from."""

from typing import NamedTuple

import numpy as np

from convpool.simd import Position, Span, extremes

NUMPY_MODES = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


class Segment(NamedTuple):
    """A tile's `size` cells from `offset` on are the image's from `start` on, `step` apart."""

    offset: int
    size: int
    start: Position
    step: int = 1


def is_inside(span: Span, size: int) -> bool:
    low, high = extremes(span.start)
    return low >= 0 and high + span.size <= size


def segments(span: Span, size: int, mode: str) -> list[Segment]:
    """The copies that fill `span` from an axis of `size` cells. What they leave out is zero."""
    if is_inside(span, size):
        return [Segment(0, span.size, span.start)]
    start, last_start = extremes(span.start)
    if mode == "zeros" and (last_start + span.size <= 0 or start >= size):
        return []
    assert start == last_start, "each tile that touches the padding is recorded on its own"
    stop = start + span.size
    if mode == "zeros":
        real = range(max(start, 0), min(stop, size))
        return [Segment(real.start - start, len(real), real.start)] if real else []
    before = max(-start, 0)
    padded = np.pad(np.arange(size), (before, max(stop - size, 0)), NUMPY_MODES[mode])  # type: ignore[call-overload]
    return _progressions(padded[before + start : before + stop].tolist())


def _progressions(cells: list[int]) -> list[Segment]:
    """Cut a list into runs that go up by one, go down by one or stand still."""
    found, offset = [], 0
    while offset < len(cells):
        end = offset + 1
        step = cells[end] - cells[offset] if end < len(cells) else 1
        step = step if abs(step) <= 1 else 1
        while end < len(cells) and cells[end] - cells[end - 1] == step:
            end += 1
        found.append(Segment(offset, end - offset, cells[offset], step))
        offset = end
    return found
