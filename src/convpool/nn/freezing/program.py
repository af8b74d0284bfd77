"""A captured graph made ready to run: networks of ours, and between them PyTorch's operators."""

from collections.abc import Iterable, Sequence
from functools import partial
from textwrap import indent
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_unflatten

from convpool.geometry.network import Activation, Add, BatchNorm, Flatten
from convpool.nn import segments
from convpool.nn.freezing.capture import Capture
from convpool.nn.freezing.folding import fold_into_weights
from convpool.nn.freezing.graphs import is_constant, value
from convpool.nn.freezing.inputs import Dimension, Signature
from convpool.nn.freezing.layers import recognise, use_our_functions
from convpool.nn.freezing.simplify import simplify
from convpool.ops.fused import Frozen

# By themselves these gain nothing from our layout, and would pay for the copies.
_LIGHT_LAYERS = Activation, Add, BatchNorm, Flatten


class Program:
    def __init__(self, signature: Signature, captured: Capture, known: Sequence[Frozen]) -> None:
        """`known` are the networks of programs for other shapes, whose packed weights may serve."""
        graph = captured.module.graph
        simplify(graph)
        fold_into_weights(graph)
        self.parts: dict[Any, Frozen] = {}  # by the function that the graph calls for each
        for segment in _worthwhile_segments(graph):
            self._fuse(segment, known)
        graph.eliminate_dead_code()
        use_our_functions(graph)
        self.constants = _take_constants(graph)
        self.module = fx.GraphModule(captured.module, graph)
        self.run = partial(self.module.forward, *self.constants)
        self.nesting = None if captured.result_nesting.is_leaf() else captured.result_nesting
        self.outline = signature.outline()
        self.condition, self.free = _condition(captured.inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        results = self.run(*tensors)
        return results[0] if self.nesting is None else tree_unflatten(results, self.nesting)

    def accepts(self, signature: Signature) -> bool:
        if signature.outline() != self.outline:
            return False
        return self.condition([n for each in signature.layouts for n in each.shape + each.strides])

    def describe(self, tensors: Sequence[Tensor]) -> str:
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        interpreter.run(*self.constants, *tensors)
        lines = []
        for node in self.module.graph.nodes:
            if part := self.parts.get(node.target):
                kernels = part.describe(*interpreter.fetch_args_kwargs_from_env(node)[0])
                lines += [f"fused: {len(part.network.nodes)} layers", indent(kernels, "  ")]
            elif isinstance(node.target, torch._ops.OperatorBase):
                lines.append(f"PyTorch: {node.target}")
            elif getattr(node.target, "__module__", "").startswith("convpool"):
                lines.append(f"convpool: {node.target.__name__}")
        return "\n".join(lines)

    def _fuse(self, segment: segments.Segment, known: Iterable[Frozen]) -> None:
        constants = [value(node) for node in segment.inputs if is_constant(node)]
        alike = (part for part in known if part.network == segment.network)
        part = next((part for part in alike if _are_equal(part.constants, constants)), None)
        part = part or Frozen(segment.network, constants)
        inputs = [node for node in segment.inputs if not is_constant(node)]
        self.parts[segments.replace(segment, part, inputs).target] = part


def _worthwhile_segments(graph: fx.Graph) -> list[segments.Segment]:
    matches = {node: recognise(node) for node in graph.nodes}
    for node, match in matches.items():
        if match and (source := match.operands[0]) is not node.args[0]:
            node.update_arg(0, source)  # the layer has taken over a padding call
    graph.eliminate_dead_code()
    found = segments.find_segments(
        graph, matches.get, is_pure=lambda node: node.op != "output", is_constant=is_constant
    )
    return [
        segment
        for segment in found
        if not all(isinstance(node.layer, _LIGHT_LAYERS) for node in segment.network.nodes)
    ]


def _are_equal(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) == len(those) and all(
        (a.dtype, a.stride()) == (b.dtype, b.stride()) and torch.equal(a, b)
        for a, b in zip(these, those, strict=True)
    )


def _take_constants(graph: fx.Graph) -> list[Tensor]:
    """The values of the constants that are still needed. The graph lets go of all of them."""
    constants = []
    for node in list(graph.nodes):
        if is_constant(node) and node.users:
            constants.append(value(node))
        elif is_constant(node):
            graph.erase_node(node)
        node.meta.clear()
    return constants


def _condition(inputs: list[Any]) -> tuple[Any, set[Dimension]]:
    """A test of the sizes and strides for which the graph is right, and the sizes it leaves free.

    While tracing, PyTorch notes every question that the model asks about a free size.
    """
    numbers = [number for x in inputs for number in (*x.shape, *x.stride())]
    free = {
        (i, j)
        for i, x in enumerate(inputs)
        for j, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }
    if not free:
        return [int(number) for number in numbers].__eq__, free
    notes = inputs[0].fake_mode.shape_env
    expression = notes.produce_guards_expression(numbers, ignore_static=False)
    return partial(notes.evaluate_guards_expression, expression), free
