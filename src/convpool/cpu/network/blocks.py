"""Takes a block of images through several layers at once.

Thin layers do best with the batch in the lanes. If a block stays in that layout, and with one
worker, from layer to layer, then nothing is transposed in between and all of it stays in cache.

A wider convolution that is pooled at once gains from that too. Its blocks stay channels-last.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from convpool.cpu.network.frame import FLOAT, Frame, Shape, temporary
from convpool.cpu.network.steps import ConvStep, PoolStep, Step
from convpool.cpu.tiles.axes import ceil_div
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.simd import View, each_alone, recorder, runs, tiles


@dataclass(kw_only=True)
class BlockSteps(Step):
    steps: list[Step]  # a chain from x to y
    size: int  # images in a block
    order: str  # of a block's axes in memory
    inner: Frame = field(init=False)

    def __post_init__(self) -> None:
        self.steps = [self._for_one_block(step) for step in self.steps]

    def _for_one_block(self, step: Step) -> Step:
        if isinstance(step, ConvStep):
            return replace(step, conv=replace(step.conv, batch=self.size))
        if isinstance(step, PoolStep):
            return replace(step, pool=replace(step.pool, batch=self.size))
        return step

    def saves(self, learning: set[int]) -> set[int]:
        """Only parameters: the images are saved in blocks."""
        return self._saved_inside(learning) - {self.x, *(step.y for step in self.steps)}

    def _saved_inside(self, learning: set[int]) -> set[int]:
        return set().union(*(step.saves(learning) for step in self.steps if step.y in learning))

    def forward(self, frame: Frame) -> None:
        count = ceil_div(frame.shapes[self.x]["n"], self.size)
        values = [self.x, *(step.y for step in self.steps)]
        shapes = {
            v: {a: (frame.shapes[v] | {"n": self.size})[a] for a in self.order} for v in values
        }
        saved = self._saved_inside(frame.learning)

        def all_blocks(value: int) -> View:
            return (frame.keep if value in saved else temporary)({"b": count, **shapes[value]})

        x, y = all_blocks(self.x), all_blocks(self.y)
        self._each_block(x, frame.views[self.x], into_blocks=True)
        with each_alone(count) as block:

            def keep(shape: Shape, dtype: np.dtype = FLOAT) -> View:
                return frame.keep({"b": count, **shape}, dtype).at(b=block)

            self.inner = Frame(
                shapes, {**frame.views, self.x: x.at(b=block)}, frame.learning, saved, keep
            )
            self.inner.placed = {self.y: y.at(b=block)}
            for step in self.steps:
                step.forward(self.inner)
        self._each_block(y, frame.create(self.y), into_blocks=False)
        frame.notes += [f"{note}; in blocks of {self.size} images" for note in self.inner.notes]

    def backward(self, frame: Frame, exact: bool) -> None:
        """The saved views move with a loop's counter, and this loop has the same one."""
        inner, count = self.inner, ceil_div(frame.shapes[self.x]["n"], self.size)
        dx, dy = (temporary({"b": count, **inner.shapes[value]}) for value in (self.x, self.y))
        self._each_block(dy, frame.gradient(self.y), into_blocks=True)
        with each_alone(count) as block:
            inner.gradients, inner.shared_terms = {self.y: [dy.at(b=block)]}, set()
            inner.parameter_gradient = frame.parameter_gradient
            for step in reversed(self.steps):
                if step.y in frame.learning:
                    step.backward(inner, exact)
            if self.x in frame.learning:
                copy(dx.at(b=block), inner.gradient(self.x))
        if self.x in frame.learning:
            self._each_block(dx, frame.new_term(self.x), into_blocks=False)

    def _each_block(self, blocks: View, images: View, into_blocks: bool) -> None:
        """Copy to or from blocks. Images of zeros fill up the last, and add to no gradient."""
        for tile in tiles({"n": runs(images.shape["n"], self.size)}, parallel=True):
            first, count = tile["n"]
            block = blocks.at(b=first // self.size)
            if not into_blocks:
                copy(images[tile], block.part("n", 0, count))
                continue
            if count < self.size:
                fill(block)
            copy(block.part("n", 0, count), images[tile])
        recorder().barrier()
