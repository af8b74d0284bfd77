"""The backward pass as more nodes of the same graph, and what the forward pass keeps for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from convpool.cpu.tiles.sharing import MOST_FOR_ONE
from convpool.network.expressions import Map
from convpool.network.graph import Node, in_order, readers_of
from convpool.network.kinds.joining import merged
from convpool.network.kinds.leaves import Input
from convpool.network.kinds.views import Expand, base
from convpool.network.layer import Byproduct


def _sources(node: Node) -> Sequence[Node]:
    return node.kind.sources(node)


def learners(outputs: Sequence[Node], inputs: Collection[Node]) -> set[Node]:
    """The nodes through which a gradient can reach one of these inputs."""
    found = set(inputs)
    for node in in_order(outputs, needs=_sources):
        if not found.isdisjoint(_sources(node)):
            found.add(node)
    return found


def differentiate(
    upstream: Sequence[tuple[Node, Node]], learning: Collection[Node]
) -> dict[Node, Node]:
    """From some outputs and their gradients to the inputs' gradients, in the order found."""
    gradients: dict[Node, Node] = {}

    def add(node: Node, term: Node) -> None:
        so_far = gradients.pop(node, None)
        gradients[node] = term if so_far is None else merged(so_far, term) or so_far + term

    for output, gradient in upstream:
        add(output, gradient)
    for node in reversed(in_order(list(gradients), needs=_sources)):
        if node in learning and node.operands:
            dy = gradients.pop(node)
            for index, source in enumerate(_sources(node)):
                if source in learning:
                    add(source, node.kind.gradient(node, dy, index))
    return gradients


def origins(nodes: Sequence[Node], given: Collection[Node] = ()) -> dict[Node, Node]:
    """For each node, the earliest one from which elementwise work alone leads to it."""
    found: dict[Node, Node] = {}
    for node in nodes:
        is_map = isinstance(node.kind, Map) and node not in given
        large = {found[x] for x in node.operands if x.size == node.size > 1} if is_map else set()
        found[node] = large.pop() if len(large) == 1 else node
    return found


def to_save(outputs: Sequence[Node], gradients: Mapping[Node, Node]) -> list[Node]:
    """The forward pass's nodes that the backward pass reads.

    Memory is dearer than arithmetic. So where several of them follow from one origin, as a norm's
    and an activation's results do from a convolution's, only that is kept.
    """
    forward = in_order(outputs)
    readers, origin = readers_of(forward), origins(forward)
    byproducts = [n for n in in_order(gradients.values(), readers) if isinstance(n.kind, Byproduct)]
    ready = {*forward, *byproducts}
    mentioned = [node for node in in_order(gradients.values(), ready) if node in ready]
    uses = Counter(origin.get(node, node) for node in mentioned)

    def is_worth_keeping(first: Node) -> bool:
        # An input is the caller's: to depend on it without need would forbid changing it.
        is_stored_anyway = len(readers[first]) > 1 and not isinstance(base(first).kind, Input)
        return uses[first] > 1 or is_stored_anyway

    def needs(node: Node) -> Sequence[Node]:
        first = origin.get(node, node)
        is_redone = first is not node and node.size > MOST_FOR_ONE and is_worth_keeping(first)
        return node.operands if is_redone or isinstance(node.kind, Expand) else ()

    return [node for node in in_order(mentioned, needs=needs) if not needs(node)]
