"""Winograd's forward pass, and through a turned kernel the input gradient.

Transforms and products alternate on a few dozen patches at a time, which stay in cache.
"""

import math
from typing import NamedTuple

from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.weights import (
    allocate_panels,
    pack,
    panel_span,
    panels_of,
    prepare,
    spans_of,
)
from convpool.cpu.conv.winograd import transforms
from convpool.cpu.conv.winograd.guard import PatchGuard, find_gains
from convpool.cpu.conv.winograd.patches import (
    CHAIN,
    POINTS,
    multiply_by_point,
    patch_shape,
    patches_of,
    pixel_tile,
    transformed_input,
    transforms_on_the_spot,
    whole_patches,
)
from convpool.cpu.tiles.axes import even_share, full_width
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import Function
from convpool.cpu.tiles.multiplying import Product
from convpool.cpu.tiles.prefetching import expecting, following
from convpool.cpu.tiles.product import panel_width
from convpool.cpu.tiles.staging import is_fit, scratch_like, staged_input
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Run, Tile, View, extremes, only_if, recorder, round_up, runs, tiles

# Weights that are transformed on the spot go by so many input channels at a time, to stay in cache.
CHUNK = 32


class Weights(NamedTuple):
    points: View
    gains: View  # for the guard

    def part(self, tile: Tile) -> "Weights":
        panels = panel_span(self.points, tile)
        return Weights(*(view[panels] for view in self))


def convolve(problem: Problem, bias: View | None) -> None:
    w, y, finish = problem.w, problem.y, problem.epilogue.in_registers
    size = _tile_size(problem)
    one_tile = all(size[axis] == y.shape[axis] for axis in "nhw")
    on_the_spot = transforms_on_the_spot(problem)
    plain = prepare(w, "k", phased=False) if w.buffer.is_table or not on_the_spot else w
    if not on_the_spot:
        shared = recorder().prepare(w, "winograd", lambda: _transform_all(problem, plain))

    for tile in tiles(problem.cuts(size, "k", "nghwk"), parallel=True):
        with recorder().once(only_if=one_tile and y.shape["g"] == 1):
            source, points = transformed_input(problem, tile)
            guard = PatchGuard(source, tile["h"].size, tile["w"].size)
        k = round_up(tile["k"].size, full_width(points))
        products = recorder().allocate(
            points.dtype, {"g": 1, **POINTS, **patch_shape(tile), "k": k}
        )
        if on_the_spot:
            gains = _multiply_in_chunks(problem, products, points, plain, tile)
        else:
            weights, gains = shared.part(tile)
            multiply_by_point(products, points, weights)

        start = bias and staged_input(bias[tile], "k", whole=True)
        target = y[whole_patches(tile)]
        staged = target.shape != y[tile].shape or not is_fit(target, "k", whole=True)
        if staged:
            target = scratch_like(target, "k", whole=True)
        transforms.transform(transforms.outputs, patches_of(target), products, "hwk", start, finish)
        flags = guard.doubtful_patches(gains)
        with only_if(guard.any_doubt):
            _redo_directly(
                target, source, _turned(problem, _panels(plain, tile)), start, flags, finish
            )
        if staged:
            copy(y[tile], target.crop(y[tile].shape))
        problem.epilogue.follow(tile)


def _panels(weights: View, tile: Tile) -> View:
    """A tile's weights in panels, whether or not they were packed beforehand."""
    if "p" in weights.shape:
        return panels_of(weights, tile)
    return pack(weights[{axis: tile[axis] for axis in "gk"}])


def _turned(problem: Problem, w: View) -> View:
    """With the taps in the order in which they meet the input: backwards, for a gradient."""
    for axis, tap_axis in ("hi", "wj"):
        taps = problem.sweeps[axis].phases[0].taps
        w = w.part(tap_axis, taps.start, 3, taps.step)
    return w


def _transform(problem: Problem, weights: Weights, panels: View) -> None:
    find_gains(weights.gains, panels)
    transforms.transform(transforms.taps, weights.points, _turned(problem, panels), "pck")


def _transform_all(problem: Problem, plain: View) -> Weights:
    points = allocate_panels(problem.w, {**POINTS, "c": plain.shape["c"]}, shared=True)
    gains = recorder().allocate(plain.dtype, {a: plain.shape[a] for a in "gpc"}, shared=True)
    for panel in tiles({axis: runs(plain.shape[axis], 1) for axis in "gp"}, parallel=True):
        _transform(problem, Weights(points[panel], gains[panel]), plain[panel])
    return Weights(points, gains)


def _multiply_in_chunks(
    problem: Problem, products: View, points: View, plain: View, tile: Tile
) -> View:
    """At each of the 36 points, sum over the input channels. Returns the weights' gains."""
    channels, allocate = plain.shape["c"], recorder().allocate
    gains = allocate(plain.dtype, {"g": 1, "p": 1, "c": channels})
    # Each chunk also passes over all the products, which are large if the patches are many.
    size = even_share(channels, CHUNK if math.prod(patch_shape(tile).values()) <= 32 else CHAIN)
    for chunk in tiles({"c": [Run(0, size), *runs(channels - size, size, size)]}):
        panels = _panels(plain[chunk], tile)
        shape = {"g": 1, "p": 1, **POINTS, "c": chunk["c"].size, "k": panels.shape["k"]}
        weights = Weights(allocate(plain.dtype, shape), gains[chunk])
        _transform(problem, weights, panels)
        with expecting(following(plain[spans_of(plain, tile)], chunk, "c")):
            is_later = extremes(chunk["c"].start)[1] > 0
            multiply_by_point(products, points[chunk], weights.points, add=is_later)
    return gains


def _redo_directly(
    target: View, source: View, w: View, start: View | None, flags: View, finish: Function
) -> None:
    windows = source.windows("h", "i", 3, 1).windows("w", "j", 3, 1)
    for patch in tiles(
        {"n": runs(target.shape["n"], 1), **{a: runs(target.shape[a], 4) for a in "hw"}}
    ):
        place = {axis: span.start // span.size for axis, span in patch.items()}
        with only_if(flags.at(**place)):
            Product(target[patch], windows[patch], w, start, finish).record("k")


def _tile_size(problem: Problem) -> Sizes:
    extent, w = problem.extent, problem.w
    panel = panel_width(extent["k"], full_width(w))
    if transforms_on_the_spot(problem):
        tile = {**extent, "k": min(panel, extent["k"])}
        return shrink(
            tile, [Shrink("n"), Shrink("h", 4, 4)], lambda tile: is_balanced(extent, tile)
        )
    tile = pixel_tile(problem, extent, balanced=True)
    return shrink(tile, [Shrink("k", multiple=panel)], lambda tile: is_balanced(extent, tile))
