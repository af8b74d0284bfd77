"""How the workers share a weight gradient, whichever algorithm computes it.

Every pixel adds to every weight, so workers must not share sums. Either each takes some of the
weights and goes through all the pixels, or each takes some of the pixels and keeps its own sums.
Both add in a fixed order: the same call gives the same bits.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from convpool.cpu.conv.problem import Problem
from convpool.cpu.tiles.axes import ceil_div, full_width
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.prefetching import expecting
from convpool.cpu.tiles.product import panel_width
from convpool.cpu.tiles.sums import total
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Run, Span, Tile, View, extremes, recorder, repeat, round_up, runs, tiles

Pair = tuple[View, View | None]  # for the weights and for the bias
Cuts = dict[str, list[Run]]


@dataclass
class WeightSums(ABC):
    """Fills `problem.w` and `db`, where `problem.y` is the upstream gradient."""

    problem: Problem
    db: View | None
    lanes: str
    sums_per_pair: Sizes  # the axes of the running sums for one input and one output channel
    sums_budget: int  # the most bytes of them that a worker holds at a time

    @abstractmethod
    def pixel_tile(self, block: Sizes, balanced: bool) -> Sizes:
        """Shrink a block of channels with all of its pixels to a tile."""

    @abstractmethod
    def accumulate(self, sums: View, bias_sums: View | None, tile: Tile) -> None:
        """Add what one tile of pixels contributes."""

    def finish(self, dw: View, sums: View) -> None:
        """Add up the workers' and the lanes' sums."""
        total(dw, sums)

    def record(self) -> None:
        extent = self.problem.extent
        block = self._channel_block()
        size = self.pixel_tile(block, balanced=False)
        by_weights = block != extent or is_balanced({a: extent[a] for a in "gkc"}, size)
        by_weights = by_weights and not recorder().track.alone  # there, more pixels will follow
        if not by_weights:
            size = self.pixel_tile(block, balanced=True)

        blocks, pixels = (self.problem.cuts(size, self.lanes, axes) for axes in ("gkc", "nhw"))
        if self.db:  # the first block of input channels alone sums the bias gradient
            blocks["c"] = [Run(0, size["c"]), *runs(extent["c"] - size["c"], size["c"], size["c"])]
        (self._share_weights if by_weights else self._share_pixels)(blocks, pixels)

    def _channel_block(self) -> Sizes:
        extent, width = self.problem.extent, full_width(self.problem.w)
        channels = {axis: extent[axis] for axis in "gkc"}
        per_pair = math.prod(self.sums_per_pair.values()) * self.problem.w.dtype.itemsize

        def fits(block: Sizes) -> bool:
            return per_pair * math.prod(block[axis] for axis in channels) <= self.sums_budget

        # Adding up every worker's sums is work too, if they outnumber the pixels.
        all_sums = per_pair * math.prod(channels.values()) * recorder().workers
        if fits(extent) and all_sums <= 2 * self.problem.input_bytes(extent) + (64 << 10):
            return extent
        # Blocks stay about square, so that the pixels are copied as few times as can be.
        multiples = {"k": panel_width(extent["k"], width) if self.lanes == "k" else 4, "c": 1}
        sides = [Shrink(a, side, multiples[a]) for side in (256, 128, 64, 32, 8, 1) for a in "kc"]
        groups = Shrink("g", multiple=width if self.lanes == "g" else 1)
        return shrink(extent, [groups, *sides], lambda b: fits(b) and is_balanced(channels, b))

    def _share_weights(self, blocks: Cuts, pixels: Cuts) -> None:
        for block in tiles(blocks, parallel=True):
            self.sum_block(block, pixels)

    def sum_block(self, block: Tile, pixels: Cuts) -> None:
        """One worker finds the gradient of a block of weights, from all the pixels."""
        gradients = _part((self.problem.w, self.db), block)
        sums = self._allocate(gradients)
        for view in filter(None, sums):
            fill(view)
        with expecting(gradients[0]):
            for tile in tiles(pixels):
                self.accumulate(*sums, {**block, **tile})
        self._finish(gradients, sums)

    def _share_pixels(self, blocks: Cuts, pixels: Cuts) -> None:
        program, dw = recorder(), self.problem.w
        with program.beforehand():
            sums = self._allocate((dw, self.db), program.threads)
            with repeat([program.threads], parallel=True) as (worker,):
                for view in filter(None, sums):
                    fill(view.at(q=worker))

        own = sums[0].at(q=program.worker), sums[1] and sums[1].at(q=program.worker)
        for tile in tiles({**pixels, **blocks}, parallel=True):
            block = {axis: tile[axis] for axis in blocks}
            if self.lanes in block:
                start, size = block[self.lanes]
                block[self.lanes] = Span(start, round_up(size, full_width(dw)))
            self.accumulate(*_part(own, block), tile)

        axis = "g" if dw.shape["g"] > 1 else "k"
        share = round_up(ceil_div(dw.shape[axis], program.threads), 16)
        with program.afterwards():
            for block_tile in tiles({axis: runs(dw.shape[axis], share)}, parallel=True):
                self._finish(_part((dw, self.db), block_tile), _part(sums, block_tile))

    def _allocate(self, gradients: Pair, workers: int = 0) -> Pair:
        """Running sums, in whole vectors. With `workers`, each has its own along the axis q."""

        def allocate(view: View, inner: Sizes) -> View:
            sizes = {**({"q": workers} if workers else {}), **view.shape, **inner}
            shape = {axis: sizes[axis] for axis in self.order_of_sums() if axis in sizes}
            if self.lanes in shape:
                shape[self.lanes] = round_up(shape.pop(self.lanes), full_width(view))
            return recorder().allocate(view.dtype, shape, shared=workers > 0)

        dw, db = gradients
        return allocate(dw, self.sums_per_pair), db and allocate(
            db, {"l": full_width(db)} if self.lanes == "n" else {}
        )

    def order_of_sums(self) -> str:
        """Like the weights', so that the last copy is one long transpose."""
        return "q" + self.problem.w.order.replace("k", "") + "kl"

    def _finish(self, gradients: Pair, sums: Pair) -> None:
        (dw, db), (weight_sums, bias_sums) = gradients, sums
        self.finish(dw, weight_sums.crop({axis: dw.shape[axis] for axis in "gk"}))
        if db and bias_sums:
            total(db, bias_sums.crop(db.shape))


def _part(pair: Pair, block: Tile) -> Pair:
    weights, bias = pair
    is_first = "c" not in block or extremes(block["c"].start)[1] == 0
    return weights[block], bias[block] if bias and is_first else None
