"""Capturing a snapshot's private copy of a model, whose weights never change."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from convpool.capture.captures import (
    Arguments,
    Capture,
    CaptureError,
    Capturer,
    Keywords,
    dynamo,
)
from convpool.capture.lowering import Lowered


class FrozenCapturer(Capturer):
    """The root's forward is sealed: all that it reaches, but for its arguments, is constant.

    If the root stays in Python, it may tell its submodules something new at each call. So these
    keep their guards, and only the copy's own parameters and buffers are constant.
    """

    packs_weights = True

    def __init__(self, model: Module) -> None:
        super().__init__()
        named = [*model.named_parameters(), *model.named_buffers()]
        self.own = {id(tensor): (name, tensor) for name, tensor in named}
        self.storages = {address(tensor) for _, tensor in named}  # which no result may share
        self._copies = WeakTensorKeyDictionary()

    def traces_hooks(self, is_root: bool) -> bool:
        return True

    def capture(
        self, module: Module, args: Arguments, kwargs: Keywords, seen: Any, is_root: bool
    ) -> Capture:
        lower = partial(self._lower, is_root)
        return dynamo().capture_with_constants(module, args, kwargs, seen, lower, sealed=is_root)

    def _lower(self, sealed: bool, graph: fx.GraphModule, held: Any) -> Lowered:
        replaced = set(map(id, held.replaced))
        for node, tensor in held.tensors.items():
            is_changed = node in held.overwritten or id(tensor) in replaced
            if is_changed and (sealed or id(tensor) in self.own) and _reaches_result(node):
                name, _ = self.own.get(id(tensor), ("a tensor that the model reaches", None))
                raise changing(name)
        if sealed:
            for node in held.overwritten:
                _work_on_copy(node)
        constants = {
            _as_attribute(graph, node, kept := self._keep(tensor)): kept
            for node, tensor in held.tensors.items()
            if sealed or (id(tensor) in self.own and node not in held.overwritten)
        }
        return Lowered(graph, self.store, constants)

    def _keep(self, tensor: Tensor) -> Tensor:
        """A tensor that the model reaches through a closure or a global was not copied with it."""
        if id(tensor) in self.own:
            return tensor
        if tensor not in self._copies:
            self._copies[tensor] = tensor.detach().clone()
            self.storages.add(address(self._copies[tensor]))
        return self._copies[tensor]


def changing(name: str) -> CaptureError:
    return CaptureError(f"each call changes {name}, and a snapshot keeps no state")


def address(tensor: Tensor) -> int:
    """What a tensor has in common with its views."""
    return tensor.untyped_storage()._cdata if not tensor.is_sparse else id(tensor)


def _reaches_result(source: fx.Node) -> bool:
    """Whether values may flow to the graph's output, by operands or by writes in place."""
    reached = _storages([source])
    tainted = {source}
    for node in source.graph.nodes:
        operands = node.all_input_nodes
        if tainted.intersection(operands) or reached & _storages(operands):
            if node.op == "output":
                return True
            tainted.add(node)
            writes = node.target is operator.setitem
            reached |= _storages(operands[:1] if writes else [node])
    return False


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    examples = (node.meta.get("example_value") for node in nodes)
    return {address(example) for example in examples if isinstance(example, Tensor)}


def _work_on_copy(placeholder: fx.Node) -> None:
    graph = placeholder.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        copy = graph.call_method("clone", (placeholder,))
    copy.meta["example_value"] = placeholder.meta["example_value"]
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)


def _as_attribute(graph: fx.GraphModule, placeholder: fx.Node, value: Tensor) -> fx.Node:
    """A constant is not an argument, so that a call need not fetch it."""
    graph.register_buffer(name := f"constant_{placeholder.name}", value)
    last = graph.graph.find_nodes(op="placeholder", sort=False)[-1]
    with graph.graph.inserting_after(last):
        node = graph.graph.get_attr(name)
    node.meta["example_value"] = placeholder.meta["example_value"]
    placeholder.replace_all_uses_with(node)
    graph.graph.erase_node(placeholder)
    return node
