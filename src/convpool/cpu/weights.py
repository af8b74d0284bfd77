"""Weights in the order that the kernels read them. They are packed anew in every call."""

from convpool.cpu.axes import ceil_div, full_width
from convpool.cpu.copying import copy
from convpool.cpu.elementwise import fill
from convpool.cpu.product import panel_width
from convpool.cpu.staging import is_fit, scratch_like
from convpool.simd import Tile, View, recorder, runs, tiles


def prepare(w: View, lanes: str) -> View:
    """Lay out all of the weights for these lanes, in a stage of their own, for all workers."""
    if lanes == "k":
        prepared = pack(w, shared=True)
    elif is_fit(w, lanes):
        return w
    else:
        prepared = scratch_like(w, lanes, shared=True)
        for tile in tiles({"g": runs(w.shape["g"], 1024)}, parallel=True):
            copy(prepared[tile], w[tile])
    recorder().barrier()
    return prepared


def pack(w: View, shared: bool = False) -> View:
    """Cut the output channels into panels (p), each of which a kernel reads straight through."""
    width = panel_width(w.shape["k"], full_width(w))
    taps = {axis: w.shape[axis] for axis in w.order if axis not in "gk"}
    shape = {"g": w.shape["g"], "p": ceil_div(w.shape["k"], width), **taps, "k": width}
    packed = recorder().allocate(w.dtype, shape, shared)
    for tile in tiles({"g": runs(w.shape["g"], 1), "k": runs(w.shape["k"], width)}, shared):
        panel = panels_of(packed, tile).at(p=0)
        if tile["k"].size % full_width(w):
            fill(panel)  # the spare lanes must not hold subnormal numbers, which are slow
        copy(panel.crop(w[tile].shape), w[tile])
    return packed


def panels_of(packed: View, tile: Tile) -> View:
    """The panels that hold a tile's output channels."""
    width, (first, size) = packed.shape["k"], tile["k"]
    return packed[{"g": tile["g"]}].part("p", first // width, ceil_div(size, width))
