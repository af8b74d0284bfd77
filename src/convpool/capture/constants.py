"""Capturing a snapshot's private copy of a model, whose weights never change."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, fx, strided
from torch.nn import Module

from convpool.capture.captures import (
    Arguments,
    Capture,
    CaptureError,
    Capturer,
    Forward,
    Keywords,
    dynamo,
)
from convpool.internals import tree_map_only


class FrozenCapturer(Capturer):
    """The root's forward is sealed: all that it reaches, but for its arguments, is constant.

    If the root stays in Python, it may tell its submodules something new at each call. So these
    keep their guards, and only the copy's own parameters and buffers are constant.
    """

    freezes = True

    def __init__(self, model: Module) -> None:
        super().__init__()
        named = [*model.named_parameters(), *model.named_buffers()]
        self.own = {id(tensor): (name, tensor) for name, tensor in named}
        self.storages = {address(tensor) for _, tensor in named}  # which no result may share
        self.stale: dict[int, str] = {}  # the storages, of those, whose updates are dropped
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # each after its original

    def capture(
        self, module: Module, args: Arguments, kwargs: Keywords, seen: Any, is_root: bool
    ) -> Capture:
        written: list[fx.Node] = []  # the arguments that the forward overwrites

        def take_constants(graph: fx.GraphModule, held: Any) -> dict[fx.Node, Tensor]:
            written.extend(held.overwritten - held.tensors.keys())
            return self._take_constants(graph, held, is_root)

        found = dynamo().capture(module, args, kwargs, seen, self.lower, take_constants, is_root)
        return found._replace(run=partial(on_copies, found.run)) if is_root and written else found

    def _take_constants(
        self, graph: fx.GraphModule, held: Any, sealed: bool
    ) -> dict[fx.Node, Tensor]:
        tensors = {node: x for node, x in held.tensors.items() if sealed or id(x) in self.own}
        replaced = set(map(id, held.replaced))
        for node, tensor in tensors.items():
            if node in held.overwritten or id(tensor) in replaced:
                name, _ = self.own.get(id(tensor), ("a tensor that the model reaches", None))
                if _reaches_result(node):
                    raise changing(name)
                self.stale[address(tensor)] = name
                _work_on_copy(node)
        kept = {node: self._keep(tensor) for node, tensor in tensors.items()}
        constants = {_as_attribute(graph, node, tensor): tensor for node, tensor in kept.items()}
        graph.recompile()
        return constants

    def _keep(self, tensor: Tensor) -> Tensor:
        """A tensor that the model reaches through a closure or a global was not copied with it."""
        if id(tensor) in self.own:
            return tensor
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, (copy := tensor.detach().clone())
            self.storages.add(address(copy))
        return self._copies[id(tensor)][1]


def on_copies(run: Forward, module: Module, args: Arguments, kwargs: Keywords) -> Any:
    return run(module, *tree_map_only(Tensor, Tensor.clone, (args, kwargs)))


def changing(name: str) -> CaptureError:
    return CaptureError(f"each call changes {name}, and a snapshot keeps no state")


def address(tensor: Tensor) -> int:
    """What a tensor has in common with its views."""
    return id(tensor.untyped_storage() if tensor.layout is strided else tensor)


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
