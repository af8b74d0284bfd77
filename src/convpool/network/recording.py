"""Records a graph's steps as one program: each by itself, in a region's tiles, or in bands."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.sharing import MOST_FOR_ONE, everywhere
from convpool.cpu.tiles.sums import total
from convpool.network.bands import Chain, find_chains
from convpool.network.graph import Node
from convpool.network.kinds.joining import Join
from convpool.network.layer import AXES, BATCH, ROWS, Layer
from convpool.network.memory import Memory, TileMemory
from convpool.network.placement import is_joined_in_place
from convpool.network.regions import Region, Sizes, cut_nodes, find_regions
from convpool.network.steps import Step, Views
from convpool.simd import Span, Tile, each_alone, extremes, recorder, repeat, runs


def record(steps: Sequence[Step], memory: Memory, wanted: Collection[Node]) -> list[str]:
    """Returns a line about each step that is worth one."""
    steps = [step for step in steps if _has_work(step, memory)]
    recording = _Recording(steps, memory, wanted)
    for piece in find_regions(find_chains(steps, recording.uses), memory.places):
        if isinstance(piece, Chain):
            recording.in_bands(piece)
        elif tile := piece.tile():
            recording.in_tiles(piece, tile)
        else:
            for step in piece.steps:
                recording.by_itself(step)
    return list(filter(None, recording.notes))


def _has_work(step: Step, memory: Memory) -> bool:
    """A view has none, and nor has a `cat` whose parts were all made in their places."""
    if step.head is None:
        return bool(step.results)
    if isinstance(step.layer, Join):
        return not is_joined_in_place(step.head, memory.places)
    return bool(step.layer) or memory.places[step.head].owner is step.head


class _Recording:
    def __init__(self, steps: Sequence[Step], memory: Memory, wanted: Collection[Node]) -> None:
        self.memory, self.notes = memory, list[str]()
        # For each owner of memory: how many steps touch it, and whether it outlasts them.
        self.uses = Counter(owner for step in steps for owner in self._owners(step))
        self.uses.update(memory.places[node].owner for node in wanted)

    def by_itself(self, step: Step) -> None:
        """Small steps follow each other on one thread. A large one is shared by all."""
        is_shared = step.head is not None or math.prod(step.shape) > MOST_FOR_ONE
        views = {node: self.memory.view(node) for node in (*step.reads, *step.writes)}
        with self._sums_by_worker(step.sums if is_shared else []) as sums:
            has_stage = step.layer and not isinstance(step.layer, Join)  # copies see to their own
            if has_stage:
                recorder().barrier()
            self.notes.append(self._step(step, views, sums))
            if has_stage:
                recorder().barrier()

    def in_tiles(self, region: Region, size: Sizes) -> None:
        inside = Counter(owner for step in region.steps for owner in self._owners(step))
        private = {x for x in inside if region.written.get(x) and inside[x] == self.uses[x]}
        self._allocate(region.steps, private)
        across = [node for step in region.steps for node in step.sums if not region.written[node]]
        with self._sums_by_worker(across) as sums:
            for tile in each_alone({AXES[a]: runs(region.extent[a], size[a]) for a in size}):
                own, left, notes = TileMemory(self.memory, private, size), inside.copy(), []
                for step in region.steps:
                    cuts = {node: _cut(node, step, tile) for node in (*step.reads, *step.writes)}
                    notes.append(self._on_tile(step, own, cuts, sums))
                    left.subtract(self._owners(step))
                    own.release(owner for owner in self._owners(step) if not left[owner])
        self._note(notes, size)

    def in_bands(self, chain: Chain) -> None:
        *makers, last = chain.steps
        private = {step.writes[0] for step in makers}
        self._allocate(chain.steps, private)
        n, h = AXES[BATCH], AXES[ROWS]
        with self._sums_by_worker(last.sums) as sums:
            for tile in each_alone({n: runs(last.shape[BATCH], 1), h: chain.runs()}):
                first, count = extremes(tile[h].start)[0], tile[h].size
                bands = chain.bands(range(first, first + count))
                # Each step's rows move with the loop as the last one's do, but at their own pace.
                spans, moved = [tile[h]], tile[h].start + -first
                for band in reversed(bands):
                    moved *= band.stride
                    spans.insert(0, Span(moved + band.reads.start, len(band.reads)))
                tallest = max(span.size for span in spans[1:])
                own, notes = TileMemory(self.memory, private, {BATCH: 1, ROWS: tallest}), []
                for step, band, (reads, makes) in zip(
                    chain.steps, bands, itertools.pairwise(spans), strict=True
                ):
                    cuts = _bands_of(step, {n: tile[n], h: reads}, {n: tile[n], h: makes})
                    notes.append(self._on_tile(step, own, cuts, sums, band.layer))
        self._note(notes, {BATCH: 1, ROWS: chain.height})

    def _on_tile(
        self,
        step: Step,
        own: TileMemory,
        cuts: dict[Node, Tile],
        sums: Views,
        layer: Layer | None = None,
    ) -> str:
        views = {node: own.view(node, cut) for node, cut in cuts.items()}
        parts = {node: sums[node][cuts[node]] for node in step.sums if node in sums}
        with repeat([1]):  # the step's scratch is free again afterwards
            return self._step(step, views, parts, layer)

    def _step(self, step: Step, views: Views, sums: Views, layer: Layer | None = None) -> str:
        if step.head is None or step.layer:
            return step.record(views, sums, layer)
        target = self.memory.unmerged(step.head, views[step.head])
        everywhere(copy, target, views[step.head.operands[0]])
        return "copy, to merge axes"

    @contextmanager
    def _sums_by_worker(self, nodes: Sequence[Node]) -> Iterator[Views]:
        """Each worker has its own part of these sums. The parts are added in a fixed order."""
        program, parts = recorder(), {}
        for node in nodes:
            result = self.memory.view(node)
            shape = {"q": program.threads, **{axis: result.shape[axis] for axis in result.order}}
            parts[node] = program.allocate(node.dtype, shape, shared=True)
            fill(parts[node])
        yield {node: view.at(q=program.worker) for node, view in parts.items()}
        for node, view in parts.items():
            total(self.memory.view(node), view)

    def _owners(self, step: Step) -> list[Node]:
        nodes = *step.reads, *step.writes
        return list(dict.fromkeys(self.memory.places[node].owner for node in nodes))

    def _allocate(self, steps: Sequence[Step], private: Collection[Node]) -> None:
        """What is shared comes first, since whatever is allocated inside a tile is one worker's."""
        for owner in (owner for step in steps for owner in self._owners(step)):
            if owner not in private:
                self.memory.view(owner)

    def _note(self, notes: list[str], tile: Sizes) -> None:
        parts = [
            f"{tile[a]} {name}" for a, name in ((ROWS, "rows"), (BATCH, "images")) if a in tile
        ]
        self.notes += [note and f"{note}; {' of '.join(parts)} at a time" for note in notes]


def _cut(node: Node, step: Step, tile: Tile) -> Tile:
    return {a: span for a, span in tile.items() if node in (cut_nodes(step, int(a)) or ())}


def _bands_of(step: Step, reads: Tile, makes: Tile) -> dict[Node, Tile]:
    """The image is cut as it is read, the weights not at all, and the rest as the result is."""
    assert step.head
    image, *weights = step.head.operands
    cuts: dict[Node, Tile] = {image: reads, **{node: {} for node in weights}}
    for node in (*step.reads[1 + len(weights) :], *step.writes):
        cuts[node] = {axis: span for axis, span in makes.items() if node.shape[int(axis)] > 1}
    return cuts
