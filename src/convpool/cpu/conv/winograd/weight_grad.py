"""Winograd's weight gradient: the forward pass's transforms, transposed.

The gradient of the 36 transformed weights is summed over all patches, and transformed back once.
"""

from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.weight_grad import direct_sums
from convpool.cpu.conv.weight_sums import Cuts, WeightSums
from convpool.cpu.conv.weights import allocate_panels
from convpool.cpu.conv.winograd import transforms
from convpool.cpu.conv.winograd.guard import flag_doubtful_taps
from convpool.cpu.conv.winograd.patches import (
    POINTS,
    multiply_by_point,
    patch_shape,
    patches_of,
    pixel_tile,
    transformed_input,
    whole_patches,
)
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.multiplying import each_panel
from convpool.cpu.tiles.staging import clear_once, is_fit, scratch_like
from convpool.cpu.tiles.sums import total
from convpool.cpu.tiles.tiling import Sizes
from convpool.simd import INT, Tile, View, only_if, recorder

# Beyond the second-level cache, since smaller blocks would transform each pixel more often.
SUMS_BUDGET = 3 << 20


def weight_grad(problem: Problem, db: View | None) -> None:
    """A doubtful block is computed again, directly. If workers share it, that takes an alarm."""
    _WinogradSums(problem, db, "k", POINTS, SUMS_BUDGET).record()


class _WinogradSums(WeightSums):
    doubt: View | None = None  # a flag for a doubtful result, if that can be mended on the spot

    def sum_block(self, block: Tile, pixels: Cuts) -> None:
        self.doubt = recorder().allocate(INT, {})
        fill(self.doubt)
        super().sum_block(block, pixels)
        with only_if(self.doubt):
            direct = direct_sums(self.problem, None, "k")
            size = {**self.problem.extent, **{axis: span.size for axis, span in block.items()}}
            tile = direct.pixel_tile(size, balanced=False)
            direct.sum_block(block, self.problem.cuts(tile, "k", "nhw"))

    def order_of_sums(self) -> str:
        return "qgijck"

    def pixel_tile(self, block: Sizes, balanced: bool) -> Sizes:
        return pixel_tile(self.problem, block, balanced)

    def accumulate(self, sums: View, bias_sums: View | None, tile: Tile) -> None:
        _, points = transformed_input(self.problem, tile)
        dy = self._gradient_tile(tile)
        if bias_sums:
            total(bias_sums, dy, add=True)
        gradients = allocate_panels(dy, {**POINTS, **patch_shape(tile)})
        for panel, target in each_panel(gradients, dy.shape["k"], gradients.shape["k"]):
            transforms.transform(transforms.output_gradients, target, patches_of(dy[panel]), "hwk")
        multiply_by_point(sums, points, gradients, add=True)

    def _gradient_tile(self, tile: Tile) -> View:
        """dy in whole patches and whole vectors, filled up with zeros."""
        dy, whole = self.problem.y[tile], self.problem.y[whole_patches(tile)]
        if dy.shape == whole.shape and is_fit(dy, "k", whole=True):
            return dy
        padded = scratch_like(whole, "k", whole=True)
        if padded.size > dy.size:
            clear_once(padded)
        copy(padded.crop(dy.shape), dy)
        return padded

    def finish(self, dw: View, sums: View) -> None:
        if sums.shape.get("q", 1) > 1:
            total(sums.at(q=0), sums.part("q", 1, sums.shape["q"] - 1), add=True)
        result = scratch_like(dw, "k")
        transforms.transform(transforms.tap_gradients, result, sums.at(q=0), "gck")
        flag_doubtful_taps(self.doubt or recorder().alarm, result)
        copy(dw, result)
