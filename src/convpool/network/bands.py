"""Cache first, across a window: a chain such as expand, depthwise, project goes band by band.

The wide values in the middle then exist only as a few rows in one worker's cache. Windows at a
band's edge reach into its neighbours, so those rows are computed twice.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convpool.cpu.tiles.tiling import is_balanced
from convpool.network.graph import Node
from convpool.network.layer import BATCH, CHANNELS, ROWS, Band
from convpool.network.steps import Step
from convpool.simd import Run, recorder

# Computing some rows twice may cost this many multiply-adds for each number that stays in cache.
MOST_EXTRA_WORK = 8


class Chain(NamedTuple):
    steps: Sequence[Step]  # each one's image is the result of the one before
    height: int  # of a band of the last result

    def bands(self, rows: range) -> list[Band]:
        """What each step does towards these rows of the last result."""
        found: list[Band] = []
        for step in reversed(self.steps):
            band = step.layer and step.layer.band(rows)
            assert band
            found.insert(0, band)
            rows = band.reads
        return found

    def runs(self) -> list[Run]:
        """The bands. Those that meet no padding are alike, and are recorded once."""
        total = self.steps[-1].shape[ROWS]
        spans = (
            range(total)[first : first + self.height] for first in range(0, total, self.height)
        )
        groups = itertools.groupby(spans, lambda rows: [band.layer for band in self.bands(rows)])
        return [Run(rows.start, len(rows), 1 + len(rest)) for _, (rows, *rest) in groups]


def find_chains(steps: Sequence[Step], uses: Counter[Node]) -> Iterator[Step | Chain]:
    """`uses` counts the steps that touch each node's memory."""
    linked: list[list[Step]] = []
    for step in steps:
        if linked and _feeds(linked[-1][-1], step, uses) and not _second_window(linked[-1], step):
            linked[-1].append(step)
        else:
            linked.append([step])
    for group in linked:
        chain = _in_bands(group) if any(map(_has_window, group[1:])) else None
        yield from [chain] if chain else group


def _has_bands(step: Step) -> bool:
    """A node that it reads twice would need two different bands."""
    is_plain = (
        len(step.shape) == 4 and not step.byproducts and len({*step.reads}) == len(step.reads)
    )
    return bool(is_plain and step.layer and step.layer.band(range(1)))


def _has_window(step: Step) -> bool:
    middle = step.shape[ROWS] // 2
    band = step.layer.band(range(middle, middle + 1)) if step.layer else None
    return band is not None and len(band.reads) > 1


def _second_window(group: Sequence[Step], step: Step) -> bool:
    return _has_window(step) and any(map(_has_window, group[1:]))


def _feeds(maker: Step, reader: Step, uses: Counter[Node]) -> bool:
    """Whether one makes just an image, too large for the cache, which only the other reads."""
    if not (reader.head and _has_bands(maker) and _has_bands(reader)):
        return False
    x = reader.head.operands[0]
    is_own = maker.writes == [x] and uses[x] == 2
    is_large = x.nbytes // x.shape[BATCH] > recorder().machine.l2_bytes
    return is_own and is_large


def _in_bands(steps: Sequence[Step]) -> Chain | None:
    """With the highest bands that stay in cache and keep all workers busy, unless they are thin."""
    images, _, total, _ = steps[-1].shape
    room = recorder().machine.l2_bytes * 3 // 4
    for height in range(total // 2, 0, -1):
        chain = Chain(steps, height)
        middle = (total - height) // 2
        made = list(zip(steps, chain.bands(range(middle, middle + height))[1:], strict=False))
        size = sum(_row_bytes(step) * len(band.reads) for step, band in made)
        if size <= room and is_balanced({"n": images, "h": total}, {"n": 1, "h": height}):
            extra = max(
                (len(band.reads) * total / height / step.shape[ROWS] - 1) * _taps(step)
                for step, band in made
            )
            return chain if extra <= MOST_EXTRA_WORK and _reach_the_image(chain) else None
    return None


def _reach_the_image(chain: Chain) -> bool:
    """Whether no band lies wholly in the padding."""
    total = chain.steps[-1].shape[ROWS]
    return all(band.reads for row in (0, total - 1) for band in chain.bands(range(row, row + 1)))


def _row_bytes(step: Step) -> int:
    (result,) = step.writes
    return result.nbytes // (result.shape[BATCH] * result.shape[ROWS])


def _taps(step: Step) -> int:
    assert step.layer
    return step.layer.weight_bytes // (4 * step.shape[CHANNELS])
