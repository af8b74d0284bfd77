"""`gather`: each pixel of the result is a weighted sum of a few pixels of the source."""

from typing import NamedTuple

import numpy as np

from convpool.cpu.tiles.axes import fitting_width, full_width
from convpool.cpu.tiles.tiling import Shrink, is_balanced, shrink
from convpool.simd import (
    Array,
    Lanes,
    Variable,
    View,
    constant,
    cover,
    kernel,
    loop,
    recorder,
    run,
    runs,
    tiles,
)


class Links(NamedTuple):
    """Along one axis, targets[i] receives weights[i] × sources[i]."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    def reversed(self) -> "Links":
        return Links(self.sources, self.targets, self.weights)


@kernel("hwc HWc hx i i wx j j", fixed="cx")
def _gather(out: Array, x: Array, *tables: Array, width: int, vectors: int) -> None:
    row_ends, rows, row_weights, column_ends, columns, column_weights = tables
    height, breadth, channels = out.shape
    with loop(height) as h, loop(breadth) as w, cover(channels, vectors * width) as c:
        lanes = [Lanes(c + v * width, width) for v in range(vectors)]
        sums = [Variable(constant(0, out.dtype, width)) for _ in lanes]
        with (
            loop(row_ends[h, 1], start=row_ends[h, 0]) as i,
            loop(column_ends[w, 1], start=column_ends[w, 0]) as j,
        ):
            weight = row_weights[i] * column_weights[j]
            for v, total in zip(lanes, sums, strict=True):
                total.add_product(x[rows[i], columns[j], v], weight)
        for v, total in zip(lanes, sums, strict=True):
            out[h, w, v] = total.value


def gather(out: View, x: View, rows: Links, columns: Links) -> None:
    """Both have the axes n, c, h and w."""
    tables = [*_tables(rows, out, x, "h", "i"), *_tables(columns, out, x, "w", "j")]
    width = fitting_width(out.shape["c"], full_width(out))
    vectors = fitting_width(out.shape["c"] // width, 4)
    extent = {axis: out.shape[axis] for axis in "nh"}
    size = shrink(extent, [Shrink("n"), Shrink("h")], lambda tile: is_balanced(extent, tile))
    for tile in tiles({axis: runs(extent[axis], size[axis]) for axis in extent}, parallel=True):
        operands = (view[tile] for view in (out, x.rename("hw", "HW"), *tables))
        run(_gather, *operands, width=width, vectors=vectors)


def _tables(links: Links, out: View, x: View, axis: str, entry: str) -> list[View]:
    """Each target's first entry and the end of them; each entry's source; and its weight."""
    if links.sources.min() < 0 or links.sources.max() >= x.shape[axis]:
        raise IndexError(f"a link leads outside an axis of {x.shape[axis]} cells")
    by_target = np.argsort(links.targets, kind="stable")
    edges = np.searchsorted(links.targets[by_target], np.arange(out.shape[axis] + 1))
    table = recorder().table
    return [
        table(axis + "x", np.column_stack([edges[:-1], edges[1:]]).astype(np.int64)),
        table(entry, links.sources[by_target].astype(np.int64)),
        table(entry, links.weights[by_target].astype(out.dtype)),
    ]
