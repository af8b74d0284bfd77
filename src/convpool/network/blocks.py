"""Puts the batch in the lanes for chains of thin layers, such as LeNet's.

A layer with few channels cannot fill a vector with them, but it can with one pixel of many images.
If a block of images stays in that layout from layer to layer, nothing is transposed in between.
Such a node has five axes: blocks, images, channels, height and width.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from convpool.cpu.tiles.axes import ceil_div
from convpool.network.expressions import Map
from convpool.network.graph import FLOAT, Dims, Node, in_order, rewrite
from convpool.network.kinds.convolution import Convolve
from convpool.network.kinds.joining import Join, pad
from convpool.network.kinds.pooling import PoolWindows
from convpool.network.kinds.views import everything, reshape, slice_along
from convpool.network.layer import BATCH, channels_last
from convpool.simd import recorder

IN_LANES, APART = channels_last(5), (0, 1, 3, 4, 2)


@dataclass(frozen=True)
class Regroup(Join):
    """A copy into blocks, or out of them."""

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return _regrouped(dy, APART if self.layout == IN_LANES else IN_LANES)


def _regrouped(x: Node, order: Dims) -> Node:
    return Regroup(x.shape, (everything(x.shape),), layout=order)(x)


def in_blocks(outputs: Sequence[Node]) -> list[Node]:
    size = recorder().machine.lanes(FLOAT)
    chosen = {node for chain in _chains(outputs) if _gains(chain, size) for node in chain}
    blocked: dict[Node, Node] = {}

    def rule(old: Node, new: Node) -> Node:
        if old not in chosen:
            return new
        operands = [
            (blocked.get(was) or _into_blocks(x, size)) if _is_images(was, old) else x
            for was, x in zip(old.operands, new.operands, strict=True)
        ]
        blocked[old] = new.kind(*operands)
        return _out_of_blocks(blocked[old], old.shape[BATCH])

    return rewrite(outputs, rule) if chosen else list(outputs)


def _into_blocks(x: Node, size: int) -> Node:
    """Images of zeros fill up the last block. They get no gradient, and so add to none."""
    x = pad(x, [0] * 7 + [-x.shape[BATCH] % size])
    return _regrouped(reshape(x, (x.shape[BATCH] // size, size, *x.shape[1:])), IN_LANES)


def _out_of_blocks(x: Node, count: int) -> Node:
    images = reshape(_regrouped(x, APART), (x.shape[0] * x.shape[1], *x.shape[2:]))
    return slice_along(images, BATCH, 0, count)


def _is_images(operand: Node, node: Node) -> bool:
    return operand.shape[BATCH] > 1 if isinstance(node.kind, Map) else operand is node.operands[0]


def _chains(outputs: Sequence[Node]) -> list[list[Node]]:
    """Thin layers that read each other, with the activations that follow them."""
    chains: dict[Node, list[Node]] = {}
    for node in in_order(outputs):
        if not _is_thin(node):
            continue
        images = [x for x in node.operands if _is_images(x, node)]
        before = chains.get(images[0]) if images else None
        if isinstance(node.kind, Map) and not (
            before and all(chains.get(x) is before for x in images)
        ):
            continue
        chains[node] = before or []
        chains[node].append(node)
    return list({id(chain): chain for chain in chains.values()}.values())


def _is_thin(node: Node) -> bool:
    if (
        node.rank != 4
        or node.dtype != FLOAT
        or not isinstance(node.kind, Convolve | PoolWindows | Map)
    ):
        return False
    machine = recorder().machine
    cells = max(x.size // x.shape[BATCH] for x in (node, node.operands[0]))
    if cells * machine.vector_bytes > 2 * machine.l2_bytes:
        return False
    if isinstance(node.kind, Convolve):  # each weight must be used often within a block
        conv = node.kind.conv
        is_plain = conv.padding_mode == "zeros" and node.kind.algorithm != "winograd"
        return is_plain and node.shape[2] * node.shape[3] >= 16 and min(conv.weight_shape[:2]) <= 24
    return True


def _gains(chain: list[Node], size: int) -> bool:
    convs = [node.kind.conv for node in chain if isinstance(node.kind, Convolve)]
    layers = sum(not isinstance(node.kind, Map) for node in chain)
    if layers < 2 or not any(c.out_channels % size or c.out_channels <= 16 for c in convs):
        return False
    workers = recorder().workers
    rounds = ceil_div(ceil_div(convs[0].batch, size), workers)
    return convs[0].batch >= 0.8 * rounds * workers * size
