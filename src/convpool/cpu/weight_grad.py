"""The weight and bias gradients of a direct convolution.

    dw[g, k, c, i, j] = Σ over n, h, w of  dy[n, g, k, h, w] × x[n, g, c, row(h, i), column(w, j)]

Every pixel adds to every weight, so workers must not share sums. Either each takes some of the
weights and goes through all the pixels, or each takes some of the pixels and keeps its own sums.
Both add in a fixed order: the same call gives the same bits.
"""

import math

from convpool.cpu import cost
from convpool.cpu.axes import ceil_div, full_width
from convpool.cpu.elementwise import fill
from convpool.cpu.problem import Problem
from convpool.cpu.product import multiply, panel_width
from convpool.cpu.staging import staged_input, staged_window
from convpool.cpu.stencil import slide_over_gradient
from convpool.cpu.sums import total
from convpool.cpu.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Run, Span, Tile, View, extremes, recorder, repeat, round_up, runs, tiles

Sums = tuple[View, View | None]  # for the weights and for the bias


def weight_grad(problem: Problem, db: View | None) -> str:
    """Record the steps that fill `problem.w` and `db`, where `problem.y` is the gradient."""
    problem = problem.simplified()
    cycles = cost.estimates(problem.x, problem.w, problem.y, problem.sweeps, weight_grad=True)
    lanes = min(cycles, key=cycles.__getitem__)
    size, by_weights = _tile_size(problem, lanes)
    blocks = problem.cuts(size, lanes, "gkc")
    if db and size["c"] < problem.extent["c"]:  # the first block alone sums the bias gradient
        blocks["c"] = [
            Run(0, size["c"]),
            *runs(problem.extent["c"] - size["c"], size["c"], size["c"]),
        ]
    share = _share_weights if by_weights else _share_pixels
    share(problem, db, lanes, blocks, problem.cuts(size, lanes, "nhw"))
    return f"{'stencil' if cost.is_depthwise(problem.w) else 'direct product'}, {cost.describe(cycles)}"


Cuts = dict[str, list[Run]]


def _share_weights(
    problem: Problem, db: View | None, lanes: str, blocks: Cuts, pixels: Cuts
) -> None:
    for block in tiles(blocks, parallel=True):
        gradients = _part((problem.w, db), block)
        sums = _allocate(gradients, lanes)
        for view in filter(None, sums):
            fill(view)
        for tile in tiles(pixels):
            _accumulate(problem, sums, {**block, **tile}, lanes)
        _finish(gradients, sums)


def _share_pixels(
    problem: Problem, db: View | None, lanes: str, blocks: Cuts, pixels: Cuts
) -> None:
    program = recorder()
    sums = _allocate((problem.w, db), lanes, program.workers)
    with repeat([program.workers], parallel=True) as (worker,):
        for view in filter(None, sums):
            fill(view.at(q=worker))

    own = sums[0].at(q=program.worker), sums[1] and sums[1].at(q=program.worker)
    for tile in tiles({**pixels, **blocks}, parallel=True):
        block = {axis: tile[axis] for axis in blocks}
        if lanes in block:
            block[lanes] = Span(
                block[lanes].start, round_up(block[lanes].size, full_width(problem.w))
            )
        _accumulate(problem, _part(own, block), tile, lanes)
    program.barrier()

    axis = "g" if problem.w.shape["g"] > 1 else "k"
    share = round_up(ceil_div(problem.w.shape[axis], program.workers), 16)
    for block in tiles({axis: runs(problem.w.shape[axis], share)}, parallel=True):
        _finish(_part((problem.w, db), block), _part(sums, block))


def _part(pair: Sums, block: Tile) -> Sums:
    weights, bias = pair
    is_first = "c" not in block or extremes(block["c"].start)[1] == 0
    return weights[block], bias[block] if bias and is_first else None


def _allocate(gradients: Sums, lanes: str, workers: int = 0) -> Sums:
    """Running sums, in whole vectors. With `workers`, each has its own along the axis q."""

    def allocate(view: View, lanes_apart: bool) -> View:
        shape = {"q": workers} if workers else {}
        shape |= {axis: view.shape[axis] for axis in view.order if axis not in ("k", lanes)}
        shape["k"] = view.shape["k"]
        if lanes in view.shape:
            shape[lanes] = round_up(view.shape[lanes], full_width(view))
        elif lanes_apart:
            shape["l"] = full_width(view)
        return recorder().allocate(view.dtype, shape, shared=workers > 0)

    dw, db = gradients
    return allocate(dw, lanes_apart=True), db and allocate(db, lanes_apart=False)


def _accumulate(problem: Problem, sums: Sums, tile: Tile, lanes: str) -> None:
    whole = lanes != "w"
    windows = staged_window(problem.x, tile, problem.sweeps, lanes, whole)
    for axis, tap_axis in ("hi", "wj"):
        sweep = problem.sweeps[axis]
        windows = sweep.windows(windows, axis, tap_axis, sweep.phases[0], tile[axis].size)
    dy = staged_input(problem.y[tile], lanes, whole)

    weight_sums, bias_sums = sums
    if bias_sums:
        total(bias_sums, dy, add=True)
    if cost.is_depthwise(problem.w):
        slide_over_gradient(weight_sums, windows, dy, lanes)
    else:
        multiply(weight_sums, windows, dy, lanes, add=True)


def _finish(gradients: Sums, sums: Sums) -> None:
    """Add up the workers' and the lanes' sums, and leave out the spare lanes."""
    for gradient, partial in zip(gradients, sums, strict=True):
        if gradient and partial:
            total(gradient, partial.crop(gradient.shape))


def _tile_size(problem: Problem, lanes: str) -> tuple[Sizes, bool]:
    """The size of a tile, and whether the workers share out the weights or the pixels."""
    extent, dw, width = problem.extent, problem.w, full_width(problem.w)
    budget = recorder().machine.l2_bytes // (4 if cost.is_depthwise(dw) else 2)
    channels = {axis: extent[axis] for axis in "gkc"}
    per_pair = dw.shape["i"] * dw.shape["j"] * dw.dtype.itemsize * (width if lanes in "wn" else 1)

    def sums_fit(tile: Sizes) -> bool:
        return per_pair * math.prod(tile[axis] for axis in channels) <= budget

    def pixels_fit(tile: Sizes) -> bool:
        return problem.input_bytes(tile) + problem.output_bytes(tile) <= budget

    block = extent
    if not sums_fit(extent):
        panel = panel_width(extent["k"], width) if lanes == "k" else 4
        groups = Shrink("g", multiple=width if lanes == "g" else 1)
        # Blocks stay about square, so that the pixels are copied as few times as can be.
        sides = [
            Shrink(axis, side, panel if axis == "k" else 1)
            for side in (256, 128, 64, 32, 8, 1)
            for axis in "kc"
        ]
        block = shrink(extent, [groups, *sides], lambda t: sums_fit(t) and is_balanced(channels, t))

    steps = problem.pixel_shrinks(lanes)
    tile = shrink(block, steps, pixels_fit)
    if is_balanced(channels, tile) or not sums_fit(extent):
        return tile, True
    return shrink(tile, steps, lambda tile: is_balanced(extent, tile)), False
