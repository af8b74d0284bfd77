"""Cache first: one worker takes a few images, or a few rows, through several steps at a time.

What passes between those steps then stays in that worker's cache, and needs no barrier.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from convpool.cpu.tiles.axes import ceil_div
from convpool.cpu.tiles.sharing import MOST_FOR_ONE
from convpool.cpu.tiles.tiling import is_balanced
from convpool.network.bands import Chain
from convpool.network.graph import Node
from convpool.network.layer import AXES, BATCH, ROWS, Layer
from convpool.network.placement import Place
from convpool.network.steps import Step
from convpool.simd import recorder

Sizes = dict[int, int]  # along some axes
SMALL_WEIGHTS = 48 << 10  # bytes that cost little to read again for every tile


def cut_nodes(step: Step, axis: int) -> list[Node] | None:
    """The nodes of which a slice of the step touches just a slice, or None if it has no slices."""
    found = [n for n in (*step.inputs, *step.results) if n.rank > axis and n.shape[axis] > 1]
    head = step.head
    if head is None:
        return found or None
    if not isinstance(head.kind, Layer):  # a reshape that has to copy
        keeps = head.shape[: axis + 1] == head.operands[0].shape[: axis + 1]
        return [head, *head.operands] if keeps and head.rank > axis else None
    which = head.kind.cut_with(head, axis) if head.operands[0].rank > axis else None
    if which is None:
        return None
    found += [x for x, is_cut in zip(head.operands, which, strict=True) if is_cut]
    if any(x in found for x, is_cut in zip(head.operands, which, strict=True) if not is_cut):
        return None
    return found if head.kind.accumulates else [*found, head, *step.byproducts]


@dataclass
class Region:
    """Steps that run tile by tile. Without an `extent`, it is one step that shares itself out."""

    places: Mapping[Node, Place]
    extent: Sizes = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    written: dict[Node, bool] = field(default_factory=dict)  # each owner: is it whole in each tile?
    heaviest: int = 1  # the most bytes that one step touches, over all the tiles

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.heaviest = max(self.heaviest, self._traffic(step))
        for node in step.writes:
            owner = self.places[node].owner
            self.written[owner] = self.written.get(owner, True) and self._lines_up(step, node)

    def feeds(self, step: Step) -> bool:
        return any(self.places[node].owner in self.written for node in step.reads)

    def can_take(self, step: Step) -> bool:
        if not self.extent or not all(_has_extent(step, *item) for item in self.extent.items()):
            return False
        for node in step.reads:
            owner = self.places[node].owner
            if owner in self.written and not (self.written[owner] and self._lines_up(step, node)):
                return False
        return _is_in_blocks(step) or self._repays_its_weights(step)

    def _lines_up(self, step: Step, node: Node) -> bool:
        """Whether the step's tile of the node lies within the same tile of the node's owner."""
        owner, layout = self.places[node]
        whole = self.places[owner].layout
        return all(
            node in (cut_nodes(step, axis) or ())
            and owner.shape[axis : axis + 1] == (size,)
            and (size == 1 or layout.stride(axis) == whole.stride(axis))
            for axis, size in self.extent.items()
        )

    def _traffic(self, step: Step) -> int:
        nodes = set().union(*(cut_nodes(step, axis) or () for axis in self.extent))
        return sum(node.nbytes for node in nodes - {step.head if step.stored else None})

    def _repays_its_weights(self, step: Step) -> bool:
        """Each tile reads all of a layer's weights, where a step by itself can share them out."""
        head = step.head
        if head is None or not isinstance(head.kind, Layer):
            return True
        images = (head.operands[0], head.operands[-1] if head.kind.accumulates else head)
        tiles = self._tiles_for(max(self.heaviest, self._traffic(step)))
        return head.kind.weight_bytes <= max(sum(x.nbytes for x in images) // tiles, SMALL_WEIGHTS)

    def _tiles_for(self, traffic: int) -> int:
        most = self.extent.get(BATCH, 1) * self.extent.get(ROWS, 1)
        return min(max(ceil_div(traffic, _budget()), recorder().workers), most)

    @property
    def is_in_blocks(self) -> bool:
        return any(map(_is_in_blocks, self.steps))

    def tile(self) -> Sizes | None:
        """The largest tile that stays in cache and keeps all workers busy, if tiles pay at all."""
        if self.is_in_blocks:
            return {BATCH: 1}
        if not self.extent or len(self.steps) == 1:
            return None
        self._add_rows_if_needed()
        # A layer that adds up its tiles is recorded once, so they must all be alike.
        evenly = any(step.layer and step.layer.accumulates for step in self.steps)
        tile = dict(self.extent)
        for axis, size in self.extent.items():
            for pieces in (n for n in range(1, size + 1) if size % n == 0 or not evenly):
                tile[axis] = ceil_div(size, pieces)
                share = self.heaviest * math.prod(tile.values()) // math.prod(self.extent.values())
                if share <= _budget() and self._is_balanced(tile):
                    is_crumbs = evenly and pieces > 4 * self._tiles_for(self.heaviest)
                    return None if is_crumbs else tile
        return tile if self._is_balanced(tile) else None

    def _is_balanced(self, tile: Sizes) -> bool:
        return is_balanced(*({AXES[a]: n for a, n in each.items()} for each in (self.extent, tile)))

    def _add_rows_if_needed(self) -> None:
        """Images that are too large for the cache go band by band, if all the steps allow."""
        rows = _extent(self.steps[0], ROWS)
        if ROWS not in self.extent and rows and self.heaviest > _budget() * self.extent[BATCH]:
            trial = Region(self.places, {**self.extent, ROWS: rows})
            for step in self.steps:
                if not trial.can_take(step):
                    return
                trial.add(step)
            self.extent, self.written = trial.extent, trial.written


def _budget() -> int:
    return recorder().machine.l2_bytes // 2


def _extent(step: Step, axis: int) -> int | None:
    nodes = cut_nodes(step, axis)
    return nodes[0].shape[axis] if nodes else None


def _has_extent(step: Step, axis: int, size: int) -> bool:
    return _extent(step, axis) == size


def _is_in_blocks(step: Step) -> bool:
    """A layer on blocks of images has no other way to run."""
    return bool(step.head and step.layer and step.layer.runs_in_blocks(step.head))


def _is_small(step: Step) -> bool:
    nodes = *step.reads, *step.writes
    return not _is_in_blocks(step) and all(node.size <= MOST_FOR_ONE for node in nodes)


def _starting_with(step: Step, places: Mapping[Node, Place]) -> Region:
    images, rows = _extent(step, BATCH) or 1, _extent(step, ROWS)
    if _is_in_blocks(step) or (is_balanced({"n": images}, {"n": 1}) and images > 1):
        extent = {BATCH: images}
    else:
        extent = {**({BATCH: images} if images > 1 else {}), ROWS: rows} if rows else {}
    region = Region(places, extent)
    if _is_small(step) or not region.can_take(step):
        region.extent = {}
    region.add(step)
    return region


def find_regions(
    pieces: Iterable[Step | Chain], places: Mapping[Node, Place]
) -> list[Region | Chain]:
    """Small steps, on a norm's statistics for one, move before or after a region to let it grow."""
    done: list[Region | Chain] = []
    current, after = Region(places), Region(places)

    def close() -> None:
        done.extend([current, *(Region(places, steps=[step]) for step in after.steps)])

    for piece in pieces:
        if isinstance(piece, Chain):
            close()
            done.append(piece)
            current, after = Region(places), Region(places)
        elif not after.feeds(piece) and current.can_take(piece):
            current.add(piece)
        elif not (current.extent and _is_small(piece)):
            close()
            current, after = _starting_with(piece, places), Region(places)
        elif current.feeds(piece) or after.feeds(piece):
            after.add(piece)
        else:
            done.append(Region(places, steps=[piece]))
    close()
    return done
