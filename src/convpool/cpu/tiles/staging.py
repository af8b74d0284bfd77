"""Brings tiles into the shape that kernels want: padded, and contiguous along the lanes.

Kernels have no edge cases because of this. A tile that is fit already is used where it lies.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from convpool.cpu.tiles.axes import full_width
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.padding import is_inside, segments
from convpool.cpu.tiles.sweeps import Sweep
from convpool.simd import Tile, View, recorder, round_up


def is_fit(view: View, lanes: str, whole: bool = False) -> bool:
    """Whether kernels can use this view as it is. `whole` asks for whole vectors too."""
    if lanes not in view.shape:
        return True
    return view.contiguous_along(lanes) and not (whole and view.shape[lanes] % full_width(view))


def scratch_like(view: View, lanes: str, whole: bool = False, shared: bool = False) -> View:
    """Scratch with the lanes innermost. The other axes keep their order, for cheap copies."""
    shape = {axis: view.shape[axis] for axis in view.order if axis != lanes}
    if lanes in view.shape:
        shape[lanes] = round_up(view.shape[lanes], full_width(view) if whole else 1)
    return recorder().allocate(view.dtype, shape, shared)


def clear_once(tile: View) -> None:
    """Zero the padding or the spare lanes, which no turn of the enclosing loop overwrites."""
    with recorder().once():
        fill(tile)


def staged_input(view: View, lanes: str, whole: bool = False) -> View:
    return view if is_fit(view, lanes, whole) else staged_copy(view, lanes, whole)


def staged_copy(view: View, lanes: str, whole: bool = False) -> View:
    tile = scratch_like(view, lanes, whole)
    if tile.size > view.size:
        clear_once(tile)
    copy(tile.crop(view.shape), view)
    return tile


@contextmanager
def staged_output(view: View, lanes: str, whole: bool = False) -> Iterator[View]:
    """Where to write the results that belong in `view`."""
    tile = view if is_fit(view, lanes, whole) else scratch_like(view, lanes, whole)
    yield tile
    if tile is not view:
        copy(view, tile.crop(view.shape))


def staged_window(
    x: View,
    tile: Tile,
    sweeps: Mapping[str, Sweep],
    lanes: str,
    whole: bool = False,
    in_place: bool = True,
) -> View:
    """The part of `x` that a tile of outputs reads, with its padding."""
    spans = {axis: sweep.source(tile[axis]) for axis, sweep in sweeps.items()}
    image = x[{axis: span for axis, span in tile.items() if axis not in spans}]
    if all(is_inside(span, x.shape[axis]) for axis, span in spans.items()):
        return (staged_input if in_place else staged_copy)(image[spans], lanes, whole)

    window = image[spans]  # reaches past the image: good for its shape only
    padded = scratch_like(window, lanes, whole)
    if padded.size > window.size or sweeps["h"].padding_mode == "zeros":
        clear_once(padded)
    copy_padded(padded.crop(window.shape), image, spans, sweeps["h"].padding_mode)
    return padded


def copy_padded(target: View, image: View, spans: Tile, padding_mode: str) -> None:
    """Copy these spans of h and w, which may reach past the image. Zeros are left to the caller."""
    rows, columns = (segments(spans[axis], image.shape[axis], padding_mode) for axis in "hw")
    for row, column in itertools.product(rows, columns):
        part, source = target, image
        for axis, (offset, size, start, step) in zip("hw", (row, column), strict=True):
            part, source = part.part(axis, offset, size), source.part(axis, start, size, step)
        copy(part, source)
