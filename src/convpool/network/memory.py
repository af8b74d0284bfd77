"""The buffers that a program's nodes lie in."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from convpool.network.graph import FLOAT, Node
from convpool.network.kinds.leaves import Constant, Number
from convpool.network.layer import AXES
from convpool.network.placement import Place
from convpool.simd import Buffer, Tile, View, recorder


def _view(buffer: Buffer, place: Place) -> View:
    layout = place.layout
    shape, strides = (
        dict(zip(AXES, each, strict=False)) for each in (layout.shape, layout.stride())
    )
    return View(buffer, int(layout.storage_offset()), shape, strides)


class Memory:
    """An owner that has not been given a buffer gets scratch, which is reused once it is dead."""

    def __init__(self, places: Mapping[Node, Place]) -> None:
        self.places = places
        self.buffers: dict[Node, Buffer] = {}

    def view(self, node: Node) -> View:
        owner = self.places[node].owner
        if owner not in self.buffers:
            self.buffers[owner] = self._allocate(owner)
        return _view(self.buffers[owner], self.places[node])

    def _allocate(self, owner: Node) -> Buffer:
        if isinstance(owner.kind, Constant):
            array = owner.kind.tensor.detach().numpy()
            return recorder().table(AXES[: max(array.ndim, 1)], np.atleast_1d(array)).buffer
        if isinstance(owner.kind, Number):
            return recorder().table("i", np.array([owner.kind.value], owner.dtype)).buffer
        return recorder().allocate(owner.dtype, {"i": owner.size}, shared=True).buffer

    def take_arguments(self, nodes: Sequence[Node | None]) -> int:
        """The caller passes the addresses of a memo and of each node. Gives the memo's region."""
        program = recorder()
        memo = program.argument(FLOAT, {}, []).buffer.region
        for node in nodes:
            if node and node in self.places:
                layout = self.places[node].layout
                shape = dict(zip(AXES, layout.shape, strict=False))
                self.buffers[node] = program.argument(node.dtype, shape, layout.stride()).buffer
            else:
                program.argument(FLOAT, {}, [])
        return memo

    def lay_out_memo(self, saved: Iterable[Node], region: int) -> int:
        """Put these nodes where they outlast the program, and say how many bytes that takes."""
        size = 0
        for owner in dict.fromkeys(self.places[node].owner for node in saved):
            if owner.operands:
                self.buffers[owner] = Buffer(region, size, owner.size, owner.dtype)
                size += self.buffers[owner].room
        return size

    def only(self, nodes: Sequence[Node]) -> Memory:
        """The part that holds these nodes."""
        owners = [self.places[node].owner for node in nodes]
        part = Memory({node: self.places[node] for node in (*nodes, *owners)})
        part.buffers = {owner: self.buffers[owner] for owner in owners if owner.operands}
        return part

    def unmerged(self, node: Node, tile: View) -> View:
        """A tile of a reshape's result, with the axes of its operand."""
        layout = self.places[node].layout.view(node.operands[0].shape)
        split = _view(tile.buffer, Place(node, layout))
        split.offset = tile.offset
        return split.crop({a: n for a, n in tile.shape.items() if n < node.shape[int(a)]})


class TileMemory:
    """One worker's buffers for a tile of each `private` node. The last let go is used first."""

    def __init__(self, whole: Memory, private: Container[Node], tile: Mapping[int, int]) -> None:
        self.whole, self.private, self.tile = whole, private, tile
        self.buffers: dict[Node, Buffer] = {}
        self.free: list[Buffer] = []

    def view(self, node: Node, cut: Tile) -> View:
        place = self.whole.places[node]
        if place.owner not in self.private:
            return self.whole.view(node)[cut]
        if place.owner not in self.buffers:
            self.buffers[place.owner] = self._allocate(place.owner)
        return _view(self.buffers[place.owner], place).crop({a: cut[a].size for a in cut})

    def _allocate(self, owner: Node) -> Buffer:
        strides = self.whole.places[owner].layout.stride()
        sizes = (self.tile.get(axis, size) for axis, size in enumerate(owner.shape))
        length = 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        for buffer in reversed(self.free):
            if buffer.dtype == owner.dtype and buffer.length >= length:
                self.free = [other for other in self.free if other is not buffer]
                return buffer
        return recorder().allocate(owner.dtype, {"i": length}).buffer

    def release(self, owners: Iterable[Node]) -> None:
        self.free += [self.buffers.pop(owner) for owner in owners if owner in self.buffers]
