"""Reading and editing the nodes of an exported graph.

A constant, such as a weight, is a placeholder that holds its value. All come before the inputs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves


def calls(graph: Graph) -> Iterator[Node]:
    """The nodes that call one of PyTorch's operators. They may be erased along the way."""
    return (node for node in graph.nodes if isinstance(node.target, OpOverload))


def schema(node: Node) -> Any:
    assert isinstance(node.target, OpOverload)
    return node.target._schema


def arguments(node: Node) -> dict[str, Any]:
    """All of a call's arguments by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in schema(node).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def first(node: Node) -> Any:
    return node.args[0]


def example(node: Node) -> Any:
    """A stand-in for a node's result: it has a shape, a dtype and a storage, but no numbers."""
    return node.meta.get("val")


def storages(node: Node) -> set[StorageWeakRef]:
    """Two results share memory if they have one of these in common."""
    tensors = (leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def is_constant(argument: Any) -> bool:
    return isinstance(argument, Node) and "constant" in argument.meta


def value(argument: Any) -> Any:
    """A constant's tensor. Anything else, such as a number or None, is returned as it is."""
    return argument.meta["constant"] if is_constant(argument) else argument


def add_constant(graph: Graph, tensor: Tensor | Sequence[Tensor]) -> Node:
    with graph.inserting_before():
        node = graph.placeholder("constant")
    node.target = node.name  # which has been made unique
    node.meta["constant"] = tensor
    return node


def rewrite(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


def bypass(node: Node, substitute: Node) -> None:
    node.replace_all_uses_with(substitute)
    node.graph.erase_node(node)
