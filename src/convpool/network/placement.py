"""Where each node lies: in memory of its own, or inside another's.

A view lies in its operand. The parts of a `cat` lie in their result, so that their makers write
them there. Only what fits neither way is copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convpool.network.expressions import is_expression
from convpool.network.graph import Dims, Node, in_order
from convpool.network.kinds.joining import Join
from convpool.network.kinds.leaves import Constant, Input
from convpool.network.kinds.views import Alias, as_slices, base
from convpool.network.layer import CHANNELS, Layer
from convpool.network.steps import Step


class Place(NamedTuple):
    owner: Node  # the node whose memory this is
    layout: Tensor  # a meta tensor, for its strides and its offset


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    """The axes from the outermost to the innermost. Those that do not move come first."""
    moves = [size > 1 and stride > 0 for size, stride in zip(shape, strides, strict=True)]
    return tuple(sorted(range(len(shape)), key=lambda a: -strides[a] if moves[a] else -(2**63)))


def dense_layout(shape: Dims, order: Dims) -> Tensor:
    return torch.empty_permuted(shape, order, device="meta")


def place_all(
    steps: Sequence[Step],
    outputs: Sequence[Node],
    saved: Sequence[Node],
    known: Mapping[Node, Place],
) -> dict[Node, Place]:
    """A place for all that the steps touch.

    The `outputs` are the caller's to change, so no `saved` node lies in one.
    """
    nodes, apart = in_order([*outputs, *saved], known), set(outputs)
    orders = _orders(nodes, known)
    made = {node for step in steps for node in step.writes if not isinstance(node.kind, Alias)}
    lasting = set(map(base, saved))
    places = dict(known)
    for node in reversed(nodes):
        if node in made and isinstance(node.kind, Join):
            whole = places.setdefault(node, Place(node, dense_layout(node.shape, orders[node])))
            is_apart = whole.owner in apart
            for part, window in zip(node.operands, node.kind.windows, strict=True):
                layout = whole.layout[as_slices(window)]
                is_free = part in made and part not in places and part not in apart
                fits = node.kind.is_covered and _innermost(layout) == _innermost(
                    dense_layout(part.shape, orders[part])
                )
                if is_free and fits and not (is_apart and part in lasting):
                    places[part] = Place(whole.owner, layout)
    for node in nodes:
        if node not in places and (node in made or not is_expression(node)):
            places[node] = _inherited(node, places) or Place(node, _own_layout(node, orders[node]))
    return places


def is_joined_in_place(join: Node, places: Mapping[Node, Place]) -> bool:
    """Whether all the parts of a `Join` already lie where it wants them."""
    assert isinstance(join.kind, Join)
    owner, whole = places[join]
    return join.kind.is_covered and all(
        places[part].owner is owner
        and _where(places[part].layout) == _where(whole[as_slices(window)])
        for part, window in zip(join.operands, join.kind.windows, strict=True)
    )


def _where(layout: Tensor) -> object:
    return layout.storage_offset(), layout.stride()


def _innermost(layout: Tensor) -> list[int]:
    return [a for a, size in enumerate(layout.shape) if size > 1 and layout.stride(a) == 1]


def _inherited(node: Node, places: Mapping[Node, Place]) -> Place | None:
    if not isinstance(node.kind, Alias):
        return None
    owner, layout = places[node.operands[0]]
    view = node.kind.reference(layout)
    return Place(owner, view) if view.untyped_storage() is layout.untyped_storage() else None


def _own_layout(node: Node, order: Dims) -> Tensor:
    strides = _given_strides(node)
    if strides is None:
        return dense_layout(node.shape, order)
    return torch.empty_strided(node.shape, strides, device="meta")


def _given_strides(node: Node) -> Dims | None:
    if isinstance(node.kind, Input):
        return node.kind.strides
    return node.kind.tensor.stride() if isinstance(node.kind, Constant) else None


def _orders(nodes: Sequence[Node], known: Mapping[Node, Place]) -> dict[Node, Dims]:
    """Layers choose their own layouts, and expressions follow their largest operand's."""
    orders: dict[Node, Dims] = {}
    for node in nodes:
        strides = known[node].layout.stride() if node in known else _given_strides(node)
        if strides is not None:
            orders[node] = order_of(node.shape, strides)
        elif isinstance(node.kind, Layer):
            orders[node] = node.kind.order(*(orders[x] for x in node.operands))
        elif isinstance(node.kind, Alias):
            orders[node] = node.kind.order(node.operands[0], orders[node.operands[0]])
        elif node.operands:
            lead = max(node.operands, key=lambda x: (x.size, orders[x][-1:] == (CHANNELS,)))
            orders[node] = orders[lead]
        else:
            orders[node] = tuple(range(node.rank))
    return orders
