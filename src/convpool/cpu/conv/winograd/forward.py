"""Winograd's forward pass, and through a turned kernel the input gradient.

Transforms and products alternate on a few dozen patches at a time, which stay in cache.
"""

from typing import NamedTuple

from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.weights import allocate_panels, is_used_once, pack, panel_span
from convpool.cpu.conv.winograd import transforms
from convpool.cpu.conv.winograd.guard import PatchGuard, find_gains
from convpool.cpu.conv.winograd.patches import (
    CHAIN,
    POINTS,
    by_point,
    count_patches,
    patch_shape,
    patches_of,
    pixel_tile,
    transformed_input,
    whole_patches,
)
from convpool.cpu.tiles.axes import full_width
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import Function
from convpool.cpu.tiles.multiplying import Product
from convpool.cpu.tiles.prefetching import expecting
from convpool.cpu.tiles.product import panel_width
from convpool.cpu.tiles.staging import is_fit, scratch_like, staged_input
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Tile, View, only_if, recorder, round_up, runs, tiles


class Weights(NamedTuple):
    plain: View  # for the patches that are computed directly
    points: View
    gains: View  # for the guard

    def part(self, tile: Tile) -> "Weights":
        panels = panel_span(self.plain, tile)
        return Weights(*(view[panels] for view in self))


def convolve(problem: Problem, bias: View | None) -> None:
    w, y, finish = problem.w, problem.y, problem.epilogue.in_registers
    size = _tile_size(problem)
    one_tile = all(size[axis] == y.shape[axis] for axis in "nhw")
    shared = None
    if not is_used_once(w, y, size):
        shared = recorder().prepare(w, "winograd", lambda: _transform_weights(problem, w, True))

    for tile in tiles(problem.cuts(size, "k", "nghwk"), parallel=True):
        with recorder().once(only_if=one_tile and y.shape["g"] == 1):
            source, points = transformed_input(problem, tile)
            guard = PatchGuard(source, tile["h"].size, tile["w"].size)
        if shared:
            weights = shared.part(tile)
        else:
            weights = _transform_weights(problem, w[{axis: tile[axis] for axis in "gk"}])
        flags = guard.doubtful_patches(weights.gains)
        start = bias and staged_input(bias[tile], "k", whole=True)

        target = y[whole_patches(tile)]
        staged = target.shape != y[tile].shape or not is_fit(target, "k", whole=True)
        if staged:
            target = scratch_like(target, "k", whole=True)
        with expecting(*problem.upcoming(tile, size, shared.points if shared else w)):
            products = _multiply(points, weights.points, tile)
        transforms.transform(transforms.outputs, patches_of(target), products, "hwk", start, finish)
        _redo_directly(target, source, weights.plain, start, flags, finish)
        if staged:
            copy(y[tile], target.crop(y[tile].shape))
        problem.epilogue.follow(tile)


def _transform_weights(problem: Problem, w: View, shared: bool = False) -> Weights:
    plain = pack(w, shared)
    for axis, tap_axis in ("hi", "wj"):
        taps = problem.sweeps[axis].phases[0].taps
        plain = plain.part(tap_axis, taps.start, 3, taps.step)
    points = allocate_panels(w, {**POINTS, "c": w.shape["c"]}, shared)
    gains = recorder().allocate(w.dtype, {axis: plain.shape[axis] for axis in "gpc"}, shared)
    if shared:
        recorder().barrier()
    for panel in tiles({axis: runs(plain.shape[axis], 1) for axis in "gp"}, parallel=shared):
        find_gains(gains[panel], plain[panel])
        transforms.transform(transforms.taps, points[panel], plain[panel], "pck")
    return Weights(plain, points, gains)


def _multiply(points: View, weights: View, tile: Tile) -> View:
    """At each of the 36 points, sum over the input channels."""
    k = round_up(tile["k"].size, full_width(points))
    products = recorder().allocate(points.dtype, {"g": 1, **POINTS, **patch_shape(tile), "k": k})
    Product(*map(by_point, (products, points, weights)), chain=CHAIN).record("k")
    return products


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
    if count_patches(extent) <= extent["k"] // 2 and extent["k"] >= panel * recorder().workers:
        return {**extent, "g": 1, "k": panel}
    tile = pixel_tile(problem, extent, balanced=True)
    return shrink(tile, [Shrink("k", multiple=panel)], lambda tile: is_balanced(extent, tile))
