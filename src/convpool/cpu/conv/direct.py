"""Direct convolution, tile by tile: the forward pass, and through phases the input gradient."""

import itertools

from convpool.cpu.conv import cost
from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.weights import is_used_once, pack, panels_of, prepare
from convpool.cpu.tiles.axes import ceil_div, full_width
from convpool.cpu.tiles.elementwise import apply, number
from convpool.cpu.tiles.multiplying import Product
from convpool.cpu.tiles.prefetching import expecting
from convpool.cpu.tiles.product import panel_width
from convpool.cpu.tiles.sliding import slide
from convpool.cpu.tiles.staging import is_fit, staged_input, staged_output
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Span, Tile, View, recorder, round_up, runs, tiles


def convolve(problem: Problem, bias: View | None, lanes: str) -> None:
    """Record the steps that fill `problem.y`."""
    w, y = problem.w, problem.y
    whole = lanes in "kn"  # these are rounded up to whole vectors; the others overlap
    size = _tile_size(problem, lanes)

    one_tile = all(size[axis] == y.shape[axis] for axis in "nhw")
    phased = any(sweep.period > 1 for sweep in problem.sweeps.values())
    weights = w if is_used_once(w, y, size) else prepare(w, lanes, phased)
    for tile in tiles(problem.cuts(size, lanes, "nghwk"), parallel=True):
        with recorder().once(only_if=one_tile and size["g"] == y.shape["g"]):
            source = problem.input_tile(tile, lanes, whole, summed="c")
        first, count = tile["k"]
        for channels in tiles({"k": runs(count, _channels_at_once(problem, lanes, count))}):
            part = {**tile, "k": Span(channels["k"].start + first, channels["k"].size)}
            start = bias and staged_input(bias[part], lanes, whole)
            with staged_output(y[part], lanes, _needs_whole_vectors(y, lanes)) as target:
                taps = _tile_of(weights, part, lanes, phased)
                with expecting(*problem.upcoming(part, size, weights)):
                    _convolve_tile(problem, tile, target, source, taps, start, lanes)
            problem.epilogue.follow(part)


def _needs_whole_vectors(y: View, lanes: str) -> bool:
    """The product can store part of a vector of channels, but scratch is better off aligned."""
    return lanes == "n" or (lanes == "k" and not y.contiguous_along("k"))


def _channels_at_once(problem: Problem, lanes: str, count: int) -> int:
    """Results that have to be transposed go out a few panels at a time, while they are in cache."""
    if lanes == "k" and not problem.y.contiguous_along("k"):
        return min(count, round_up(32, panel_width(problem.extent["k"], full_width(problem.w))))
    return count


def _tile_of(weights: View, tile: Tile, lanes: str, phased: bool) -> View:
    channels = {axis: tile[axis] for axis in "gk"}
    if "p" in weights.shape:
        return panels_of(weights, channels)
    return (
        pack(weights[channels], phased=phased)
        if lanes == "k"
        else staged_input(weights[channels], lanes)
    )


def _convolve_tile(
    problem: Problem,
    tile: Tile,
    target: View,
    source: View,
    weights: View,
    start: View | None,
    lanes: str,
) -> None:
    finish = problem.epilogue.in_registers
    every = [sweep.phases[: target.shape[axis]] for axis, sweep in problem.sweeps.items()]
    if not all(phase.taps for phases in every for phase in phases):
        # A stride longer than the kernel leaves cells that no window covers.
        bias = start.crop(target.shape) if start else number(0, target.dtype)
        apply(finish, target, bias)
    working = ([(i, phase) for i, phase in enumerate(phases) if phase.taps] for phases in every)
    for phases in itertools.product(*working):
        out, taps = target, weights
        for axis, tap_axis, (index, phase) in zip("hw", "ij", phases, strict=True):
            period = problem.sweeps[axis].period
            out = out.part(axis, index, ceil_div(target.shape[axis] - index, period), period)
            taps = taps.part(tap_axis, phase.taps.start, len(phase.taps), phase.taps.step)
        both = [phase for _, phase in phases]
        windows = problem.windows(source, both, out.shape, lanes)

        if cost.uses_stencil(problem.w, lanes):
            slide(out, windows, taps, lanes, start, finish)
        elif lanes == "k" and cost.slides_channels(taps, out):
            slide(out, windows, taps.at(p=0), lanes, start, finish)
        else:
            real = problem.real_cells(tile, both, lanes)
            Product(out, windows, taps, start, finish, real=real).record(lanes)


def _tile_size(problem: Problem, lanes: str) -> Sizes:
    """The largest tile whose scratch stays in cache, and that keeps all workers busy."""
    extent, w = problem.extent, problem.w
    budget = recorder().machine.l2_bytes // 4
    whole = _needs_whole_vectors(problem.y, lanes)
    staged = problem.epilogue.then is not None or not is_fit(problem.y, lanes, whole)
    at_once = _channels_at_once(problem, lanes, extent["k"])
    panel = panel_width(extent["k"], full_width(w)) if lanes == "k" else 1
    channels = Shrink("k", multiple=panel)

    def weight_bytes(tile: Sizes) -> int:
        return w.size // extent["k"] * tile["k"] * w.dtype.itemsize

    def weights_fit(tile: Sizes) -> bool:
        return weight_bytes(tile) <= budget and is_balanced(extent, tile)

    # With more weights than pixels, it is the weights that should pass through the cache once.
    heavy = extent["g"] == 1 and weight_bytes(extent) >= problem.input_bytes(extent)
    if lanes == "k" and heavy and extent["k"] >= panel * recorder().workers:
        tile = shrink(extent, [channels], weights_fit)
        # An odd number of panels is shared out by cutting the pixels too.
        return shrink(tile, problem.pixel_shrinks(lanes), lambda tile: is_balanced(extent, tile))

    def is_good(tile: Sizes) -> bool:
        scratch = problem.input_bytes(tile) + staged * problem.output_bytes({**tile, "k": at_once})
        return scratch <= budget and is_balanced(extent, tile)

    tile = shrink(extent, problem.pixel_shrinks(lanes), is_good)
    return shrink(tile, [channels], lambda tile: is_balanced(extent, tile))
