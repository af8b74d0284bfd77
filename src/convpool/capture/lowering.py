"""A graph made ready to run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, fx


class Store:
    """What the graphs of one model share."""


class Part(NamedTuple):
    how: str
    nodes: list[fx.Node]
    reason: str
    kernels: str


class Lowered:
    def __init__(
        self,
        graph: fx.GraphModule,
        store: Store,
        constants: Mapping[fx.Node, Tensor] = {},
        algorithm: str | None = None,
    ) -> None:
        self.graph, self.store = graph, store
        self.constants, self.algorithm = dict(constants), algorithm

    def __call__(self, *inputs: Any) -> Any:
        interpreter = fx.Interpreter(self.graph)
        interpreter.extra_traceback = False
        given = dict(zip(self.graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        return interpreter.run(initial_env=given | self.constants)

    def parts(self) -> list[Part]:
        nodes = [
            node
            for node in self.graph.graph.nodes
            if node.op.startswith("call")
            and isinstance(node.meta.get("example_value"), Tensor)
            and node.users
        ]
        return [Part("fused", nodes, "", "")]
