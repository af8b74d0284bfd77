"""Weights in the order that the kernels read them. Unless frozen, each call packs them anew."""

from convpool.cpu.tiles.axes import ceil_div, full_width
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.product import panel_width
from convpool.cpu.tiles.staging import is_fit, scratch_like
from convpool.cpu.tiles.tiling import Sizes
from convpool.simd import Span, Tile, View, recorder, runs, tiles


def is_used_once(w: View, y: View, tile: Sizes) -> bool:
    """If one tile holds all the pixels, weights are best packed on the spot, while in cache."""
    used_again = w.buffer.is_table or recorder().track.alone
    return not used_again and all(tile[axis] == y.shape[axis] for axis in "nhw")


def prepare(w: View, lanes: str, phased: bool) -> View:
    """Lay out all of the weights for these lanes, beforehand, for all workers."""

    def lay_out() -> View:
        if lanes == "k":
            return pack(w, shared=True, phased=phased)
        prepared = scratch_like(w, lanes, shared=True)
        for tile in tiles({"g": runs(w.shape["g"], 1024)}, parallel=True):
            copy(prepared[tile], w[tile])
        return prepared

    return w if lanes != "k" and is_fit(w, lanes) else recorder().prepare(w, lanes, lay_out)


def allocate_panels(like: View, inner: Sizes, shared: bool = False) -> View:
    """Room for the output channels in panels (p), each of which a kernel reads straight through."""
    width = panel_width(like.shape["k"], full_width(like))
    shape = {"g": like.shape["g"], "p": ceil_div(like.shape["k"], width), **inner, "k": width}
    return recorder().allocate(like.dtype, shape, shared)


def pack(w: View, shared: bool = False, phased: bool = False) -> View:
    """A copy of `w` in panels. If `phased`, each use takes some taps, so taps are kept whole."""
    order = "ijc" if phased else [axis for axis in w.order if axis not in "gk"]
    packed = allocate_panels(w, {axis: w.shape[axis] for axis in order}, shared)
    width = packed.shape["k"]
    for tile in tiles({"g": runs(w.shape["g"], 1), "k": runs(w.shape["k"], width)}, shared):
        panel = panels_of(packed, tile).at(p=0)
        if tile["k"].size < width:
            fill(panel)  # the spare lanes must not hold subnormal numbers, which are slow
        copy(panel.crop(w[tile].shape), w[tile])
    return packed


def panel_span(packed: View, tile: Tile) -> Tile:
    """Which panels hold a tile's output channels."""
    width, (first, size) = packed.shape["k"], tile["k"]
    return {"g": tile["g"], "p": Span(first // width, ceil_div(size, width))}


def spans_of(weights: View, tile: Tile) -> Tile:
    """Where a tile's weights lie, whether or not they are packed."""
    return panel_span(weights, tile) if "p" in weights.shape else {a: tile[a] for a in "gk"}


def panels_of(packed: View, tile: Tile) -> View:
    return packed[panel_span(packed, tile)]
