"""Pooling and its gradient, tile by tile.

A small window is pooled in one pass. A large one goes axis by axis: a 13×13 maximum is a maximum
of 13 in each row, then one of 13 down each column, which is 26 comparisons instead of 169. Two
passes also serve a few large planes, which cannot fill the lanes: then the axis that is not being
pooled does.
"""

import math
import operator

import numpy as np

from convpool.cpu.pool import scatter, stencil
from convpool.cpu.pool.links import WindowLinks, counts, most_taps
from convpool.cpu.pool.passes import MOST_VECTORS, PoolingPass
from convpool.cpu.tiles.axes import full_width
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import apply, number
from convpool.cpu.tiles.staging import is_fit, scratch_like
from convpool.cpu.tiles.sums import total
from convpool.cpu.tiles.tiling import Shrink, Sizes, cut, is_balanced, shrink
from convpool.geometry import AdaptiveAxis, Axis, Pooling
from convpool.simd import INT, Tile, View, dense, recorder, runs, tiles

FEWEST_PLANES = 4  # with fewer than this in the lanes, rows and columns fill them better
EXTRA_PASS = 4  # what a second pass costs, in taps


def choices_layout(pool: Pooling, channels_last: bool, keep: str | None) -> tuple[np.dtype, int]:
    """The type and the number of the codes that max or min pooling keeps."""
    steps = _passes(pool, channels_last, keep, backward=False)
    codes = max(math.prod(most_taps(_axis(pool, axis)) for axis in step.axes) for step in steps)
    if keep == "choices" and codes > 2**31:
        raise ValueError(f"the gradient of pooling takes windows up to 2**31 long, not {codes}")
    dtype = INT if keep == "indices" else np.dtype(np.uint8 if codes <= 256 else np.int32)
    shapes = _choice_shapes(pool, steps, channels_last) if keep else []
    return dtype, sum(math.prod(shape.values()) for shape in shapes)


def record_pooling(
    pool: Pooling,
    source: View,
    target: View,
    kept: View | None,
    channels_last: bool,
    backward: bool,
) -> str:
    """Record pooling from x to y or, if `backward`, from dy to dx. `kept` is a flat array."""
    keep = None if kept is None else "indices" if kept.dtype == INT else "choices"
    steps = _passes(pool, channels_last, keep, backward)
    choices: list[View] = []
    if kept:
        for shape in _choice_shapes(pool, steps, channels_last):
            start = kept.offset + sum(view.size for view in choices)
            choices.append(View(kept.buffer, start, shape, dense(shape)))
    if is_global(pool):
        return _average_planes(pool, source, target, backward)
    if not backward and stencil.is_faster(pool, source, target):
        return stencil.average(pool, source, target)
    if backward and keep == "choices" and scatter.is_faster(pool, channels_last):
        return scatter.scatter(pool, source, target, choices, channels_last)
    return _pool_tiles(pool, source, target, steps, choices, backward)


def pool_keeping_choices(
    pool: Pooling, source: View, target: View, choices: View, backward: bool
) -> str:
    """Max pooling of small windows in channels-last, where `choices` is shaped like the output."""
    if backward and scatter.is_faster(pool, channels_last=True):
        return scatter.scatter(pool, source, target, [choices], channels_last=True)
    return _pool_tiles(
        pool, source, target, [PoolingPass("hw", "c", pool.mode, backward)], [choices], backward
    )


def is_global(pool: Pooling) -> bool:
    """Whether it is the average of each whole plane."""
    return pool.mode == "avg" and all(_is_whole(_axis(pool, axis)) for axis in "hw")


def _passes(
    pool: Pooling, channels_last: bool, keep: str | None, backward: bool
) -> list[PoolingPass]:
    """In forward order. Rows go first, so that ties fall to the first cell in reading order."""
    planes = pool.channels if channels_last else pool.channels * pool.batch
    rows, columns = most_taps(pool.height), most_taps(pool.width)
    in_two = columns * pool.height.size / pool.height.outputs + rows + EXTRA_PASS
    if keep == "indices":  # these need both coordinates at once
        steps = [("hw", "c")]
    elif planes < FEWEST_PLANES:
        steps = [("w", "h"), ("h", "w")]
    else:
        large = rows * columns > min(in_two, 256)  # a huge window is also best read row by row
        steps = [("w", "c"), ("h", "c")] if large else [("hw", "c")]
    return [PoolingPass(axes, lanes, pool.mode, backward) for axes, lanes in steps]


def _choice_shapes(
    pool: Pooling, steps: list[PoolingPass], channels_last: bool
) -> list[dict[str, int]]:
    """The shape of each pass's output, and so of its choices, outermost axis first."""
    shape = dict(zip("nchw", pool.input_shape, strict=True))
    shapes = []
    for step in steps:
        shape |= {axis: _axis(pool, axis).outputs for axis in step.axes}
        shapes.append({axis: shape[axis] for axis in ("nhwc" if channels_last else "nchw")})
    return shapes


def _pool_tiles(
    pool: Pooling,
    source: View,
    target: View,
    steps: list[PoolingPass],
    choices: list[View],
    backward: bool,
) -> str:
    absolute = any(view.dtype == INT for view in choices)
    row_step = pool.width.size if absolute else most_taps(pool.width) if len(steps) == 1 else 1
    links = {
        "h": WindowLinks(pool.height, backward, row_step, absolute),
        "w": WindowLinks(pool.width, backward, 1, absolute),
    }
    if all(view.can_merge("n", "c") for view in (source, target, *choices)):
        source, target, *choices = (view.merge("n", "c") for view in (source, target, *choices))

    size = _tile_size(source, target, links, steps[0].lane_axis)
    cuts = {axis: runs(target.shape[axis], size[axis]) for axis in size if axis not in links}
    cuts |= {
        axis: cut(link.targets, size[axis], link.far_from_edges) for axis, link in links.items()
    }
    order = list(enumerate(steps))[:: -1 if backward else 1]
    for tile in tiles(cuts, parallel=True):
        tables = {axis: link.link(tile[axis]) for axis, link in links.items()}
        before = {**tile, **{axis: table.source for axis, table in tables.items()}}
        outputs = before if backward else tile
        current = source[before]
        for turn, (index, step) in enumerate(order):
            after = {**before, **{axis: tile[axis] for axis in step.axes}}
            result = target[after] if turn == len(order) - 1 else _between(current, after, step)
            extra: View | None
            if choices:
                extra = choices[index][before if backward else after]
            else:
                divides = pool.mode == "avg" and index == len(steps) - 1
                extra = _divisors(pool, outputs, target.dtype, backward) if divides else None
            step.record(result, current, extra, tables)
            current, before = result, after

    how = "in one pass" if len(steps) == 1 else "axis by axis"
    lanes = "channels" if steps[0].lane_axis == "c" else "rows, then columns,"
    return f"{pool.mode} pooling {how}, {lanes} in the lanes"


def _is_whole(axis: Axis | AdaptiveAxis) -> bool:
    return axis.outputs == 1 and axis.window(0) == range(axis.size)


def _average_planes(pool: Pooling, source: View, target: View, backward: bool) -> str:
    """Global average pooling is a plain sum, and needs no planes side by side."""
    cells = number(pool.divisor or pool.height.size * pool.width.size, target.dtype)
    extent = {axis: target.shape[axis] for axis in "nc"}
    steps = [Shrink("n"), Shrink("c", multiple=16 if target.strides["c"] == 1 else 1)]
    size = shrink(extent, steps, lambda tile: is_balanced(extent, tile))
    for tile in tiles({axis: runs(extent[axis], size[axis]) for axis in "nc"}, parallel=True):
        means = (source if backward else target)[tile].only("nc")
        if backward:
            shares = scratch_like(means, "c")
            apply(operator.truediv, shares, means, cells)
            copy(target[tile], shares)
        else:
            total(means, source[tile])
            apply(operator.truediv, means, means, cells)
    return "avg pooling of whole planes, as a sum"


def _axis(pool: Pooling, name: str) -> Axis | AdaptiveAxis:
    return pool.height if name == "h" else pool.width


def _between(source: View, tile: Tile, step: PoolingPass) -> View:
    order = source.order.replace(step.lane_axis, "") + step.lane_axis
    return recorder().allocate(source.dtype, {axis: tile[axis].size for axis in order})


def _divisors(pool: Pooling, outputs: Tile, dtype: np.dtype, inverse: bool) -> View:
    rows, columns = (counts(_axis(pool, a), outputs[a], pool.count_include_pad) for a in "hw")
    if pool.divisor is not None:
        rows, columns = np.array([pool.divisor]), np.array([1])
    # Most tiles have one divisor throughout, and a view broadcasts along an axis that it lacks.
    rows, columns = (side[:1] if (side == side[0]).all() else side for side in (rows, columns))
    divisors = np.outer(rows, columns)
    divisors = np.where(divisors == 0, 1, divisors)  # an empty window's average is 0
    table = recorder().table("hw", (1 / divisors if inverse else divisors).astype(dtype))
    return table.only("".join(axis for axis in "hw" if table.shape[axis] > 1))


def _tile_size(source: View, target: View, links: dict[str, WindowLinks], lanes: str) -> Sizes:
    extent, width = dict(target.shape), full_width(target)
    rows, columns = links["h"], links["w"]
    in_place = is_fit(source, lanes) and is_fit(target, lanes)
    budget = recorder().machine.l2_bytes // (2 if in_place else 8)

    def is_good(tile: Sizes) -> bool:
        cells = math.prod(link.sources_read(tile[axis]) for axis, link in links.items())
        elements = (cells + tile["h"] * tile["w"]) * tile.get("n", 1) * tile["c"]
        return elements * target.dtype.itemsize <= budget and is_balanced(extent, tile)

    images = [Shrink("n")] if "n" in extent else []
    least_rows = max(most_taps(rows.axis) * rows.targets // rows.axis.size, 2 * rows.period)
    bands = Shrink("h", 2 * least_rows, rows.period)
    strips = Shrink("w", max(64, 2 * most_taps(columns.axis)), columns.period)
    planes = Shrink("c", multiple=MOST_VECTORS * width)
    if lanes != "c":
        bands = Shrink("h", max(2 * least_rows, 2 * width), rows.period)
        steps = [*images, *([] if target.contiguous_along("c") else [Shrink("c")]), bands, strips]
    elif target.contiguous_along("c"):
        steps = [*images, bands, strips, planes]
    else:
        steps = [*images, planes, bands, Shrink("c", multiple=width), strips]
    return shrink(extent, steps, is_good)
