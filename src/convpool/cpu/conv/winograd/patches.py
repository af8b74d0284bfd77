"""What Winograd's passes share: when it pays, and how an image becomes transformed patches."""

import math

from convpool.cpu.conv.problem import Problem
from convpool.cpu.conv.winograd import transforms
from convpool.cpu.tiles.axes import ceil_div, full_width
from convpool.cpu.tiles.multiplying import Product
from convpool.cpu.tiles.staging import staged_window
from convpool.cpu.tiles.tiling import Shrink, Sizes, is_balanced, shrink
from convpool.simd import Span, Tile, View, recorder, round_up

POINTS = {"i": 6, "j": 6}
# The transformed values are several times their sum, so running sums are kept short.
CHAIN = 64
# Fewer patches in a tile would not repay fetching the weights, which are four times their size.
MOST_PATCHES = 64


def applies(problem: Problem) -> bool:
    plain = all(s.stride == s.dilation == s.period == 1 for s in problem.sweeps.values())
    return plain and problem.w.shape["i"] == problem.w.shape["j"] == 3


def count_patches(tile: Sizes) -> int:
    return tile["n"] * ceil_div(tile["h"], 4) * ceil_div(tile["w"], 4)


def transforms_on_the_spot(problem: Problem) -> bool:
    """Whether each tile transforms its own weights.

    That fetches a quarter of the bytes, and pays unless the weights are few or the patches many.
    """
    extent, program = problem.extent, recorder()
    is_heavy = extent["g"] == 1 and _weight_bytes(problem) > program.machine.l2_bytes
    few_patches = count_patches(extent) <= min(MOST_PATCHES, extent["k"] // 2)
    return is_heavy and few_patches and not program.track.alone


def _weight_bytes(problem: Problem) -> int:
    """Of one group, once they are transformed."""
    return 36 * problem.extent["c"] * problem.extent["k"] * problem.w.dtype.itemsize


def cycles(problem: Problem, weight_grad: bool) -> float:
    """An estimate to set beside the direct kernels'."""
    extent, width = problem.extent, full_width(problem.w)
    c, k = extent["c"], extent["k"]
    if min(c, k) < 16:
        return math.inf
    c_vectors, k_vectors = ceil_div(c, width), ceil_div(k, width)
    per_patch = 36 * (c + 8) * k_vectors * 0.55 + 200 * (c_vectors + k_vectors)
    per_weight = 400 if weight_grad else 150
    return extent["g"] * (count_patches(extent) * per_patch + c * k_vectors * per_weight)


def pixel_tile(problem: Problem, block: Sizes, balanced: bool) -> Sizes:
    most, cache = MOST_PATCHES, recorder().machine.l2_bytes
    if _weight_bytes(problem) < 0.6 * cache:  # then they can stay in it, beside a smaller tile
        patch_bytes = 36 * (block["c"] + block["k"]) * problem.w.dtype.itemsize
        most = min(max(cache // 4 // patch_bytes, 16), most)

    def is_good(tile: Sizes) -> bool:
        fits = count_patches(tile) <= most
        return fits and (not balanced or is_balanced(problem.extent, tile))

    steps = [Shrink("n"), Shrink("h", 4, 4), Shrink("w", 24, 4)]
    return shrink({**block, "g": 1}, steps, is_good)


def whole_patches(tile: Tile) -> Tile:
    return {**tile, **{a: Span(tile[a].start, round_up(tile[a].size, 4)) for a in "hw"}}


def patch_shape(tile: Tile) -> Sizes:
    """With these, the axes h and w count patches."""
    return {"n": tile["n"].size, **{axis: ceil_div(tile[axis].size, 4) for axis in "hw"}}


def multiply_by_point(out: View, a: View, b: View, add: bool = False) -> None:
    """Each of the 36 points has a product of its own, as each group of a convolution has."""
    out, a, b = (view.rename("gj", "Gg") for view in (out, a, b))
    Product(out, a, b, add=add, chain=CHAIN).record("k")


def patches_of(outputs: View) -> View:
    return outputs.split("h", "i", 4).split("w", "j", 4)


def transformed_input(problem: Problem, tile: Tile) -> tuple[View, View]:
    """The padded input of a tile, and its 6×6 patches, which overlap by 2, transformed."""
    source = staged_window(problem.x, whole_patches(tile), problem.sweeps, "c")
    shape = {"g": 1, **POINTS, **patch_shape(tile), "c": source.shape["c"]}
    points = recorder().allocate(source.dtype, shape)
    patches = source.windows("h", "i", 6, 4).windows("w", "j", 6, 4)
    transforms.transform(transforms.inputs, points, patches, "hwc")
    return source, points
