"""How large a tile is, and how an axis is cut into tiles."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from convpool.cpu.tiles.axes import ceil_div
from convpool.simd import Run, recorder, round_up, runs

Sizes = dict[str, int]

# Workers that are busy for less of the time than this are worth smaller tiles.
GOOD_BALANCE = 0.9


class Shrink(NamedTuple):
    """Permission to shrink tiles along an axis, down to `least`, in multiples of `multiple`."""

    axis: str
    least: int = 1
    multiple: int = 1


def shrink(extent: Sizes, steps: Iterable[Shrink], is_good: Callable[[Sizes], bool]) -> Sizes:
    """Start with everything, and halve along each axis in turn until the tile is good."""
    tile = dict(extent)
    for axis, least, multiple in steps:
        while not is_good(tile):
            half = round_up(ceil_div(tile[axis], 2), multiple)
            if half < least or half >= tile[axis]:
                break
            tile[axis] = half
    return tile


def is_balanced(extent: Mapping[str, int], tile: Sizes) -> bool:
    """Whether tiles of this size keep all the workers busy."""
    workers = recorder().workers
    tasks = math.prod(ceil_div(size, tile[axis]) for axis, size in extent.items())
    busiest = ceil_div(tasks, workers) * math.prod(tile[axis] for axis in extent)
    return tasks >= 8 * workers or math.prod(extent.values()) >= GOOD_BALANCE * busiest * workers


def cut(total: int, size: int, *zones: range) -> list[Run]:
    """Cut an axis into spans. Those within one of the zones are all alike; others stand alone."""
    found: list[Run] = []
    done = 0
    for zone in sorted(zones, key=lambda zone: zone.start):
        first = max(round_up(zone.start, size), done)
        if (alike := (zone.stop - first) // size) > 0:
            found += [Run(start, size) for start in range(done, first, size)]
            found.append(Run(first, size, alike))
            done = first + alike * size
    return found + [Run(start, min(size, total - start)) for start in range(done, total, size)]


def cut_around(total: int, size: int, interior: range, rim: int, multiple: int) -> list[Run]:
    """Like `cut`, but with thin tiles at the ends, so that most of the axis needs no padding."""
    first = interior.start and round_up(max(interior.start, rim), multiple)
    end = (
        total if interior.stop == total else min(interior.stop, total - rim) // multiple * multiple
    )
    if end <= first:
        return cut(total, size, interior)
    share = round_up(ceil_div(end - first, ceil_div(end - first, size)), multiple)
    trailing = [run._replace(start=run.start + end) for run in cut(total - end, size)]
    return cut(first, size) + runs(end - first, share, first) + trailing
