"""One convolution as the drivers see it, and the choices that all its passes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convpool.cpu.conv.cost import is_depthwise, real_share, unfolds_columns
from convpool.cpu.conv.weights import panel_span
from convpool.cpu.tiles.axes import follows, full_width
from convpool.cpu.tiles.epilogue import NO_EPILOGUE, Epilogue
from convpool.cpu.tiles.padding import is_inside
from convpool.cpu.tiles.prefetching import following
from convpool.cpu.tiles.product_tables import Real
from convpool.cpu.tiles.staging import is_fit, staged_copy, staged_window
from convpool.cpu.tiles.sweeps import Phase, Sweep
from convpool.cpu.tiles.tiling import Shrink, Sizes, cut, cut_around
from convpool.geometry import Convolution
from convpool.simd import Run, Tile, View, extremes, runs


def sweeps(conv: Convolution) -> dict[str, Sweep]:
    mode = conv.padding_mode
    return {"h": Sweep.forward(conv.height, mode), "w": Sweep.forward(conv.width, mode)}


@dataclass(frozen=True)
class Problem:
    """y[n,g,k,h,w] = Σ over c, i, j of  x[n,g,c, row(h,i), column(w,j)] × w[g,k,c,i,j]"""

    x: View
    w: View
    y: View
    sweeps: dict[str, Sweep]  # for h and for w
    epilogue: Epilogue = NO_EPILOGUE

    def simplified(self) -> Problem:
        """The same sums, seen in a way that makes for longer vectors and smaller copies."""
        x, w, sweeps = self.x, self.w, {}
        for (axis, whole), tap_axis in zip(self.sweeps.items(), "ij", strict=True):
            sweep, cells = whole.without_idle_taps().thinned()
            x = x.part(axis, cells.start, len(cells), cells.step)
            taps, first = sweep.phases[0]
            if sweep.period == 1 and taps != whole.phases[0].taps:
                w = w.part(tap_axis, taps.start, len(taps), taps.step)
                sweep = replace(sweep, phases=(Phase(range(len(taps)), first),))
            sweeps[axis] = sweep
        problem = replace(self, x=x, w=w, sweeps=sweeps)
        if all(sweep.is_pointwise for sweep in sweeps.values()):
            return problem._in_one_row("h")._in_one_row("n")
        return problem

    def _in_one_row(self, axis: str) -> Problem:
        """Windows of one pixel do not care where rows or images end."""
        if axis == "n" and self.y.shape["h"] > 1:
            return self
        epilogue = self.epilogue.viewed(lambda view: view.without_ones())
        others = epilogue.views if min(self.y.shape[axis], self.y.shape["w"]) > 1 else ()
        if not all(follows(view, axis, "w") for view in (self.x, self.y, *others)):
            return self
        x, y = (view.merge(axis, "w").with_axis(axis) for view in (self.x, self.y))
        sweeps = {
            a: replace(s, inputs=y.shape[a], outputs=y.shape[a]) for a, s in self.sweeps.items()
        }
        return Problem(x, self.w, y, sweeps, epilogue.viewed(lambda view: view.merge(axis, "w")))

    @property
    def extent(self) -> Sizes:
        return {**{axis: self.y.shape[axis] for axis in "nghwk"}, "c": self.x.shape["c"]}

    def input_bytes(self, tile: Sizes) -> int:
        cells = math.prod(sweep.cells_read(tile[axis]) for axis, sweep in self.sweeps.items())
        return tile["n"] * tile["g"] * tile["c"] * cells * self.x.dtype.itemsize

    def output_bytes(self, tile: Sizes) -> int:
        return math.prod(tile[axis] for axis in "ngkhw") * self.y.dtype.itemsize

    def pixel_shrinks(self, lanes: str) -> list[Shrink]:
        """The order in which tiles shrink. Long runs of memory are kept for as long as can be."""
        width = full_width(self.y)
        rows, columns = self.sweeps["h"], self.sweeps["w"]
        images = Shrink("n", multiple=width if lanes == "n" else 1)
        groups = Shrink("g", multiple=width if lanes == "g" else 1)
        # A band much thinner than the window would copy the same rows again and again.
        least_rows = max(4, len(rows.reach) // rows.stride) * rows.period
        bands = Shrink("h", least_rows, rows.period)
        vectors = (width if lanes == "w" else 1) * columns.period
        interleaved = self.x.shape["g"] > 1 and self.x.strides["g"] < self.x.strides["w"]
        if interleaved and not self.is_large_stencil(lanes):
            steps = [images, bands, groups._replace(least=32 // min(self.x.shape["c"], 32))]
        else:
            steps = [images, groups, bands]
        last_rows = [Shrink("h", 1, rows.period)] if rows.reach == range(1) else []
        # A tile also holds the gaps between windows, and those may be far larger than the image.
        far_apart = [Shrink(a) for a, s in self.sweeps.items() if s.stride > 16 * len(s.reach)]
        return [
            *steps,
            *last_rows,
            Shrink("w", max(24, len(columns.reach)) * columns.period, vectors),
            *far_apart,
        ]

    def cuts(self, tile: Sizes, lanes: str, axes: str) -> dict[str, list[Run]]:
        """The spans along each of `axes`."""
        found = {axis: runs(self.extent[axis], tile[axis]) for axis in axes}
        for axis, sweep in self.sweeps.items():
            if axis in axes and self.reads_in_place(lanes):
                rim = full_width(self.y) * sweep.period if axis == lanes else 1
                found[axis] = cut_around(
                    sweep.outputs, tile[axis], sweep.interior, rim, sweep.period
                )
            elif axis in axes:
                found[axis] = cut(sweep.outputs, tile[axis], sweep.interior, *sweep.blank)
        return found

    def upcoming(self, tile: Tile, size: Sizes, weights: View) -> list[View]:
        """What is wanted after a tile's arithmetic, and may be far from the cache."""
        wanted = [view[tile] for view in self.epilogue.far]
        if size["k"] < self.extent["k"]:
            is_packed = "p" in weights.shape
            spans = panel_span(weights, tile) if is_packed else {a: tile[a] for a in "gk"}
            wanted.append(following(weights, spans, "p" if is_packed else "k"))
        return wanted

    def input_tile(self, tile: Tile, lanes: str, whole: bool, summed: str) -> View:
        """The padded input that a tile of outputs reads."""
        if lanes != "k":
            # A window over many rows or planes is better off in scratch, where they lie close.
            compact = self.w.shape["c"] * self.w.shape["i"] <= 8 or self.is_large_stencil(lanes)
            return staged_window(self.x, tile, self.sweeps, lanes, whole, in_place=compact)
        # The kernel broadcasts these numbers one by one, so any layout would do. But it is kinder
        # to the cache if those that it sums in turn are neighbours.
        worth_moving = self.x.shape["c"] >= 16 and self.x.shape[summed] > 1
        return staged_window(self.x, tile, self.sweeps, summed if worth_moving else lanes)

    def windows(self, source: View, phases: Sequence[Phase], shape: Sizes, lanes: str) -> View:
        """The windows of one phase's outputs, which have this `shape`, in an `input_tile`."""
        rows, columns = self.sweeps["h"], self.sweeps["w"]
        windows = columns.windows(source, "w", "j", phases[1], shape["w"])
        if unfolds_columns(self.w, columns, lanes):
            windows = staged_copy(windows, "w")
        return rows.windows(windows, "h", "i", phases[0], shape["h"])

    def real_cells(self, tile: Tile, phases: Sequence[Phase], lanes: str) -> tuple[Real, ...]:
        """Where a tile's windows are not padding, if enough of them are to be worth skipping."""
        if lanes == "w" or real_share(self.sweeps) > 0.9:
            return ()
        found = []
        for (axis, sweep), tap_axis, phase in zip(self.sweeps.items(), "ij", phases, strict=True):
            if not is_inside(sweep.source(tile[axis]), sweep.inputs):
                first = extremes(tile[axis].start)[0] // sweep.period * sweep.stride + phase.first
                cells = range(-first, sweep.inputs - first)
                found.append(Real(axis, tap_axis, sweep.stride, sweep.dilation, cells))
        return tuple(found)

    def reads_in_place(self, lanes: str) -> bool:
        """Whether to pad only a thin rim. It pays where a copy costs as much as the arithmetic."""
        if not (is_depthwise(self.w) and is_fit(self.x, lanes)):
            return False
        inside = 1.0
        for axis, sweep in self.sweeps.items():
            rims = 4 * full_width(self.y) if axis == lanes else 0
            inside *= max(len(sweep.interior) - rims, 0) / sweep.outputs
        return inside >= 0.8 and self.w.shape["i"] <= 8 and not self.is_large_stencil(lanes)

    def is_large_stencil(self, lanes: str) -> bool:
        """Whether each input is read so often that a tile had better hold few channels."""
        return lanes == "g" and self.w.shape["i"] * self.w.shape["j"] >= 25
