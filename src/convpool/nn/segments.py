"""Finding the parts of a torch.fx graph that can each run as one `Network`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from convpool.geometry import network
from convpool.geometry.network import BatchNorm, Flatten, Layer, Network


class Match(NamedTuple):
    """What a node computes. `in_place` says that it overwrites its first operand."""

    layer: Layer
    operands: Sequence[Node | None]
    in_place: bool = False


class Segment(NamedTuple):
    network: Network
    nodes: list[Node]  # one for each of the network's
    inputs: list[Node]
    outputs: list[Node]


Matches = dict[Node, Match]


def is_attribute(node: Node) -> bool:
    return node.op == "get_attr"


def find_segments(
    graph: Graph,
    recognise: Callable[[Node], Match | None],
    *,
    is_pure: Callable[[Node], bool] = is_attribute,
    is_constant: Callable[[Node], bool] = is_attribute,
    single_output: bool = False,
) -> list[Segment]:
    """Gather the recognised nodes into segments that are as large as is safe.

    A segment runs where its last node stood, so it reaches across another node only if that
    `is_pure`: it changes no tensor. The inputs for which `is_constant` holds come last.

    With `single_output`, a value that is needed outside a segment ends it. Autograd then sees all
    that depends on that value, and no weight gets a gradient from an output that the loss ignores.
    """
    matches = _match(graph, recognise)
    groups = list(_runs(graph, matches, is_pure))
    if single_output:
        groups = [group for run in groups for group in _split_by_output(run)]
    return [_describe(group, matches, is_constant) for group in groups]


def replace(
    segment: Segment, run: Callable[..., Any], inputs: Sequence[Node] | None = None
) -> Node:
    """Put `run(*inputs)`, which returns a tuple of the outputs, in the segment's place.

    `inputs` are by default all of the segment's. Segments may be replaced in any order. They
    may also be left, unless `single_output` has reordered their in-place nodes.
    """

    def fused(*tensors: Any) -> Any:  # torch.fx writes calls of functions only
        return run(*tensors)

    graph = segment.nodes[0].graph
    arguments = [
        n.meta.get("replacement", n) for n in (segment.inputs if inputs is None else inputs)
    ]
    with graph.inserting_before(segment.nodes[-1]):
        call = graph.call_function(fused, tuple(arguments))
        for index, output in enumerate(segment.outputs):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta.update(output.meta)
            output.meta["replacement"] = result
            output.replace_all_uses_with(result)
    for node in reversed(segment.nodes):
        graph.erase_node(node)
    return call


def _match(graph: Graph, recognise: Callable[[Node], Match | None]) -> Matches:
    """The recognised nodes, less those whose sharing of memory could be noticed."""
    matches: Matches = {}
    for node in graph.nodes:
        match = recognise(node)
        if match is None:
            continue
        is_view = isinstance(match.layer, Flatten)
        if is_view or match.in_place:
            source = match.operands[0]
            if source is None or source not in matches:
                continue  # not our memory: others may hold it
            others = [user for user in source.users if user is not node]
            if (is_view and others) or any(user < node and user not in matches for user in others):
                continue
            for user in others:
                if user > node:  # it reads what this node wrote
                    user.replace_input_with(source, node)
        matches[node] = match
    return matches


def _runs(graph: Graph, matches: Matches, is_pure: Callable[[Node], bool]) -> Iterator[list[Node]]:
    run: dict[Node, None] = {}
    updated: set[Node] = set()  # the running statistics that this run changes
    for node in graph.nodes:
        reads = set(node.all_input_nodes)
        if node in matches:
            ends = not updated.isdisjoint(reads)
        else:
            # Any tensor might be a view of the statistics.
            ends = not is_pure(node) or any(updated or read in run for read in reads)
        if ends and run:
            yield list(run)
            run, updated = {}, set()
        if node in matches:
            run[node] = None
            layer, operands, _ = matches[node]
            if isinstance(layer, BatchNorm) and layer.training:
                updated.update(operand for operand in operands[3:] if operand is not None)
    if run:
        yield list(run)


def _split_by_output(run: list[Node]) -> list[list[Node]]:
    """Put each node with its users if they are all together, and otherwise let it end a group."""
    ends: dict[Node, Node] = {}
    for node in reversed(run):
        found = {ends.get(user) for user in node.users}
        ends[node] = (found.pop() if len(found) == 1 else None) or node
    return [[node for node in run if ends[node] is end] for end in run if ends[end] is end]


def _describe(nodes: list[Node], matches: Matches, is_constant: Callable[[Node], bool]) -> Segment:
    inside = set(nodes)
    operands = dict.fromkeys(operand for node in nodes for operand in matches[node].operands)
    inputs = sorted((n for n in operands if n is not None and n not in inside), key=is_constant)
    outputs = [node for node in nodes if not node.users or not inside.issuperset(node.users)]
    numbers: dict[Node | None, int] = {node: i for i, node in enumerate(inputs + nodes)}
    layers = tuple(
        network.Node(matches[node].layer, tuple(map(numbers.get, matches[node].operands)))
        for node in nodes
    )
    results = tuple(numbers[node] for node in outputs)
    return Segment(Network(len(inputs), layers, results), nodes, inputs, outputs)
