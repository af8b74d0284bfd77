"""Groups a graph's nodes into steps, each of which is one pass over memory.

Most elementwise nodes are never stored: they are computed again wherever they are needed. Those
that are stored, and sums, join the step that makes their inputs if they can.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from convpool.network.expressions import Map, Summation, is_expression
from convpool.network.gradients import origins
from convpool.network.graph import Dims, Node, in_order, readers_of
from convpool.network.kinds.leaves import Number
from convpool.network.layer import Byproduct
from convpool.network.steps import Step

# Beyond these, a kernel runs out of registers for addresses, or takes long to compile.
MOST_INPUTS, MOST_RESULTS, MOST_LINES = 12, 6, 96
NEARBY = 4  # how many steps back to look for one that reads the same arrays


def fuse(wanted: Sequence[Node], given: Collection[Node]) -> list[Step]:
    """The steps that make the `wanted` nodes. The `given` ones are there already."""
    nodes = in_order(wanted, given, needs=_small_first)
    stored = _to_store(nodes, set(wanted), given)
    steps: list[Step] = []
    ready: dict[Node, int] = {}  # after which step each node can be read
    for node in nodes:
        if node in given or not node.operands:
            ready[node] = -1
        elif isinstance(node.kind, Byproduct):
            ready[node] = ready[node.operands[0]]
            steps[ready[node]].byproducts.append(node)
        elif not is_expression(node):
            ready[node] = len(steps)
            steps.append(Step(node, node.shape))
        elif node in stored:
            ready[node] = _place(node, _inputs(node, stored), steps, ready)
    _drop_unread(steps, set(wanted))
    return steps


def _small_first(node: Node) -> Sequence[Node]:
    """A layer's scales and shifts must be there before it, if it is to apply them."""
    return sorted(node.operands, key=lambda x: x.size) if is_expression(node) else node.operands


def _to_store(nodes: list[Node], wanted: set[Node], given: Collection[Node]) -> set[Node]:
    """The nodes that lie in memory."""
    readers, origin = readers_of(nodes, given), origins(nodes, given)
    lasting = wanted.union(given)
    stored = {node for node in nodes if node in lasting or not _is_map(node)}
    homes: dict[Node, set[Node]] = {}  # the stored nodes that each one is computed for
    for node in reversed(nodes):
        found = set().union(*(homes[reader] for reader in readers[node]))
        fits = all(is_expression(r) and _domain(r) == node.shape for r in readers[node])
        # Computing it twice beats storing it, if that reads one array that is there in any case.
        if not fits or (len(found) > 1 and origin[node] not in lasting):
            stored.add(node)
        homes[node] = {node} if node in stored else found
    _break_up_long_formulas([node for node in nodes if node not in given], stored)
    return stored


def _break_up_long_formulas(nodes: list[Node], stored: set[Node]) -> None:
    inlined: dict[Node, set[Node]] = {}  # all that each node would drag into a formula
    for node in filter(is_expression, nodes):
        inlined[node] = {node}.union(*({x} if x in stored else inlined[x] for x in node.operands))
        arrays = [x for x in inlined[node] if x in stored and not isinstance(x.kind, Number)]
        if len(arrays) > MOST_INPUTS or len(inlined[node]) > MOST_LINES:
            stored.update(node.operands)
            inlined[node] = {node, *node.operands}


def _is_map(node: Node) -> bool:
    return isinstance(node.kind, Map)


def _domain(node: Node) -> Dims:
    return node.operands[0].shape if isinstance(node.kind, Summation) else node.shape


def _inputs(node: Node, stored: set[Node]) -> list[Node]:
    found = in_order(node.operands, stored)
    return [x for x in found if x in stored and not isinstance(x.kind, Number)]


def _place(node: Node, inputs: list[Node], steps: list[Step], ready: dict[Node, int]) -> int:
    """Put an expression in the step that makes its last input, in a neighbour, or in a new one."""
    earliest = max((ready[x] for x in inputs), default=-1)
    nearby = range(max(earliest + 1, len(steps) - NEARBY, 0), len(steps))
    candidates = [earliest, *nearby] if earliest >= 0 else nearby
    index = next((i for i in candidates if _can_join(steps[i], node, inputs)), len(steps))
    if index == len(steps):
        steps.append(Step(None, _domain(node)))
    step = steps[index]
    step.inputs |= dict.fromkeys(x for x in inputs if x not in step.results)
    step.results.append(node)
    return index


def _can_join(step: Step, node: Node, inputs: list[Node]) -> bool:
    is_open = step.head is None or (step.layer and step.layer.takes_epilogue)
    if not is_open or step.shape != _domain(node):
        return False
    if isinstance(node.kind, Summation) and any(s.kind != node.kind for s in step.sums):
        return False
    shares = any(x.shape == step.shape and (x in step.inputs or x in step.writes) for x in inputs)
    has_room = len(step.results) < MOST_RESULTS and len({*step.inputs, *inputs}) <= MOST_INPUTS + 4
    return shares and has_room and not any(x in step.sums for x in inputs)


def _drop_unread(steps: list[Step], wanted: set[Node]) -> None:
    """A result whose readers have all joined its step can stay in registers after all."""
    needed = wanted.union(*(step.reads for step in steps))
    for step in steps:
        step.results = [node for node in step.results if node in needed]
        step.head_is_read = step.head in needed
