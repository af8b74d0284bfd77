"""Pooling and its gradient, tile by tile.

A small window is pooled in one pass. A large one goes axis by axis: a 13×13 maximum is a maximum
of 13 in each row, then one of 13 down each column, which is 26 comparisons instead of 169. Two
passes also serve a few large planes, which cannot fill the lanes: then the axis that is not being
pooled does.
"""

import math
from dataclasses import dataclass

import numpy as np

from convpool.cpu import pool_kernels
from convpool.cpu.axes import ceil_div, fitting_width, full_width
from convpool.cpu.links import Links, Tables, counts, most_taps
from convpool.cpu.staging import is_fit, staged_input, staged_output
from convpool.cpu.tiling import Shrink, Sizes, cut, is_balanced, shrink
from convpool.geometry import AdaptiveAxis, Axis, Pooling
from convpool.simd import INT, Span, Tile, View, recorder, run, runs, tiles

MOST_VECTORS = 4
FEWEST_PLANES = 4  # with fewer than this in the lanes, rows and columns fill them better


@dataclass(frozen=True)
class Pass:
    """One pooling over some of the axes h and w, with the axis `lanes` in the lanes."""

    axes: str
    lanes: str


def passes(pool: Pooling, channels_last: bool, keep: str | None) -> list[Pass]:
    """The forward passes. Rows go first, so that ties fall to the first cell in reading order."""
    planes = pool.channels if channels_last else pool.channels * pool.batch
    if keep == "indices":  # these need both coordinates at once
        return [Pass("hw", "c")]
    if planes < FEWEST_PLANES:
        return [Pass("w", "h"), Pass("h", "w")]
    rows, columns = most_taps(pool.height), most_taps(pool.width)
    in_two = columns * pool.height.size / pool.height.outputs + rows + 8  # 8 for the extra pass
    return [Pass("w", "c"), Pass("h", "c")] if in_two < rows * columns else [Pass("hw", "c")]


def choice_shapes(pool: Pooling, steps: list[Pass], channels_last: bool) -> list[dict[str, int]]:
    """The shape of each pass's output, and so of its choices, outermost axis first."""
    shape = dict(zip("nchw", pool.input_shape, strict=True))
    shapes = []
    for step in steps:
        shape |= {axis: _axis(pool, axis).outputs for axis in step.axes}
        shapes.append({axis: shape[axis] for axis in ("nhwc" if channels_last else "nchw")})
    return shapes


def choice_type(pool: Pooling, steps: list[Pass], keep: str | None) -> np.dtype:
    codes = max(math.prod(most_taps(_axis(pool, axis)) for axis in step.axes) for step in steps)
    return INT if keep == "indices" else np.dtype(np.uint8 if codes <= 256 else np.int32)


def pool_tiles(
    pool: Pooling,
    source: View,
    target: View,
    steps: list[Pass],
    choices: list[View],
    backward: bool,
) -> str:
    """Record pooling from x to y or, if `backward`, from dy to dx."""
    absolute = any(view.dtype == INT for view in choices)
    row_step = pool.width.size if absolute else most_taps(pool.width) if len(steps) == 1 else 1
    links = {
        "h": Links(pool.height, backward, row_step, absolute),
        "w": Links(pool.width, backward, 1, absolute),
    }
    if all(view.can_merge("n", "c") for view in (source, target, *choices)):
        source, target, *choices = (view.merge("n", "c") for view in (source, target, *choices))

    size = _tile_size(source, target, links, steps[0].lanes)
    cuts = {axis: runs(target.shape[axis], size[axis]) for axis in size if axis not in links}
    cuts |= {axis: cut(link.targets, size[axis], link.interior) for axis, link in links.items()}
    order = list(enumerate(steps))[:: -1 if backward else 1]
    for tile in tiles(cuts, parallel=True):
        tables = {axis: link.tables(tile[axis]) for axis, link in links.items()}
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
            own_tables = {axis: tables[axis] for axis in step.axes}
            _pool_pass(pool.mode, backward, result, current, extra, own_tables, step.lanes)
            current, before = result, after

    how = "in one pass" if len(steps) == 1 else "axis by axis"
    lanes = "channels" if steps[0].lanes == "c" else "rows, then columns,"
    return f"{pool.mode} pooling {how}, {lanes} in the lanes"


def _axis(pool: Pooling, name: str) -> Axis | AdaptiveAxis:
    return pool.height if name == "h" else pool.width


def _between(source: View, tile: Tile, step: Pass) -> View:
    order = source.order.replace(step.lanes, "") + step.lanes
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


def _pool_pass(
    mode: str,
    backward: bool,
    out: View,
    x: View,
    extra: View | None,
    tables: dict[str, Tables],
    lanes: str,
) -> None:
    """`extra` holds the choices of max pooling, or the divisors of average pooling."""
    x = staged_input(x, lanes)
    with staged_output(out, lanes) as target:
        if extra is None or mode == "avg":
            _launch(mode, backward, target, x, extra, tables, lanes)
        elif backward:
            _launch(mode, backward, target, x, staged_input(extra, lanes), tables, lanes)
        else:
            with staged_output(extra, lanes) as choices:
                _launch(mode, backward, target, x, choices, tables, lanes)


def _launch(
    mode: str,
    backward: bool,
    out: View,
    x: View,
    extra: View | None,
    tables: dict[str, Tables],
    lanes: str,
) -> None:
    width = fitting_width(out.shape[lanes], full_width(out))
    block = pool_kernels.Block(min(ceil_div(out.shape[lanes], width), MOST_VECTORS), width)

    # An axis that this pass does not pool is one more axis of planes; its table links 0 to 0.
    others = sorted(
        set(out.shape) - set(tables) - {lanes}, key=lambda axis: (-out.shape[axis], axis)
    )
    old, new = lanes + "".join(others), "vaAB"[: 1 + len(others)]
    out, x = out.rename(old, new), x.rename(old, new).rename("hw", "HW")
    extra = extra and extra.rename(old, new).rename("hw", "HW" if backward else "hw")
    unit = Links(Axis(1, 1)).tables(Span(0, 1))
    rows, columns = tables.get("h", unit), tables.get("w", unit)
    links = (
        rows.ends.rename("t", "h"),
        rows.entries,
        columns.ends.rename("t", "w"),
        columns.entries.rename("e", "f"),
    )

    if mode == "avg":
        run(
            pool_kernels.spread if backward else pool_kernels.average,
            out,
            x,
            extra,
            *links,
            block=block,
        )
    elif backward:
        run(pool_kernels.route, out, x, extra, *links, block=block)
    else:
        run(pool_kernels.choose, out, x, extra, *links, block=block, largest=mode == "max")


def _tile_size(source: View, target: View, links: dict[str, Links], lanes: str) -> Sizes:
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
