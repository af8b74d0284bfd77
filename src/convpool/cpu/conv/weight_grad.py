"""The weight and bias gradients of a direct convolution.

    dw[g, k, c, i, j] = Σ over n, h, w of  dy[n, g, k, h, w] × x[n, g, c, row(h, i), column(w, j)]

These are the forward pass's kernels on the forward pass's windows, summed over other axes.
"""

from convpool.cpu.conv import cost
from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.weight_sums import WeightSums
from convpool.cpu.conv.weights import pack
from convpool.cpu.tiles.axes import full_width
from convpool.cpu.tiles.multiplying import Product, each_panel
from convpool.cpu.tiles.sliding import slide_over_gradient
from convpool.cpu.tiles.staging import is_fit, staged_input
from convpool.cpu.tiles.sums import total
from convpool.cpu.tiles.tiling import Sizes, is_balanced, shrink
from convpool.simd import Tile, View, recorder


def weight_grad(problem: Problem, db: View | None, lanes: str) -> None:
    direct_sums(problem, db, lanes).record()


def direct_sums(problem: Problem, db: View | None, lanes: str) -> WeightSums:
    per_pair = {axis: problem.w.shape[axis] for axis in "ij"}
    if lanes in "wn":  # the lanes hold different pixels, and their sums stay apart until the end
        per_pair["l"] = full_width(problem.w)
    # The product loads and stores its sums once a tile, so it gains from larger tiles.
    budget = recorder().machine.l2_bytes // (4 if cost.uses_stencil(problem.w, lanes) else 2)
    return _DirectSums(problem, db, lanes, per_pair, budget)


class _DirectSums(WeightSums):
    def pixel_tile(self, block: Sizes, balanced: bool) -> Sizes:
        problem = self.problem

        def is_good(tile: Sizes) -> bool:
            fits = problem.input_bytes(tile) + problem.output_bytes(tile) <= self.sums_budget
            return fits and (not balanced or is_balanced(problem.extent, tile))

        return shrink(block, problem.pixel_shrinks(self.lanes), is_good)

    def accumulate(self, sums: View, bias_sums: View | None, tile: Tile) -> None:
        problem, lanes = self.problem, self.lanes
        source = problem.input_tile(tile, lanes, whole=lanes != "w", summed="w")
        phases = [sweep.phases[0] for sweep in problem.sweeps.values()]
        windows = problem.windows(source, phases, problem.y[tile].shape, lanes)
        dy = self._gradient_tile(tile)

        if bias_sums:
            columns = dy.shape["k"] if "p" in dy.shape else bias_sums.shape["k"]
            for panel, dy_panel in each_panel(dy, bias_sums.shape["k"], columns):
                terms = dy_panel.split("n", "l", full_width(dy)) if lanes == "n" else dy_panel
                total(bias_sums[panel], terms, add=True)
        if cost.uses_stencil(problem.w, lanes):
            slide_over_gradient(sums, windows, dy, lanes)
        else:
            real = problem.real_cells(tile, phases, lanes)
            Product(sums, windows, dy, add=True, real=real).record(lanes)

    def _gradient_tile(self, tile: Tile) -> View:
        """Here dy has the part that the weights have in the forward pass, and is packed alike."""
        dy = self.problem.y[tile]
        uses = self.problem.w.size // self.problem.extent["k"]
        if self.lanes == "k" and (uses > 64 or not is_fit(dy, "k", whole=True)):
            return pack(dy)
        return staged_input(dy, self.lanes, whole=self.lanes != "w")
