"""Shares elementwise work on whole arrays among the workers."""

import math
from collections.abc import Callable

from convpool.cpu.tiles.axes import simplify
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import View, recorder, runs, tiles

# Up to this many elements, waking another thread takes longer than the work.
MOST_FOR_ONE = 8192


def everywhere(action: Callable[..., None], *views: View) -> None:
    """Record `action` on tiles that cover the views, and whose scratch would stay in cache."""
    simple, axes = simplify(views)
    extent = {axis: next(v.shape[axis] for v in simple if axis in v.shape) for axis in axes}
    if math.prod(extent.values()) <= MOST_FOR_ONE:
        return action(*simple)

    # What has to be transposed needs some length along its own innermost axis.
    inner = {view.order[-1:] for view in simple if view.size > MOST_FOR_ONE}
    most = recorder().machine.l2_bytes // 32 if len(inner) > 1 else math.inf

    def is_good(tile: Sizes) -> bool:
        return math.prod(tile.values()) <= most and is_balanced(extent, tile)

    steps = [Shrink(axis, 64, 16) if axis in inner else Shrink(axis) for axis in axes]
    size = shrink(extent, steps, is_good)
    recorder().barrier()
    for tile in tiles({axis: runs(extent[axis], size[axis]) for axis in axes}, parallel=True):
        action(*(view[tile] for view in simple))
    recorder().barrier()
