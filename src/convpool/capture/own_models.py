"""Accelerating the trainer's own models without Dynamo, which would delay its start by seconds.

They are Sequentials of stock layers that nobody else holds. So all that can change between calls
is a layer's mode or a batch norm's momentum, and each layer's forward can be run on proxies.
"""

import copy
from typing import Any

from torch import Tensor, fx, is_grad_enabled, nn

from convpool.capture.captures import Arguments, Capture, Capturer, Keywords, Refusal
from convpool.capture.runner import Runner
from convpool.capture.twins import twin

Place = tuple[dict[str, Any], str]  # where a layer keeps a tensor, and under which name


def accelerate_own(model: nn.Module, algorithm: str | None = None) -> nn.Module:
    """Like `accelerate`, for a model of `convpool.models` that will not be hooked or edited."""
    return twin(model, Runner(_LayerCapturer(algorithm), is_root=True))


class _LayerCapturer(Capturer):
    def capture(
        self, module: nn.Module, args: Arguments, kwargs: Keywords, seen: Any, is_root: bool
    ) -> Capture:
        states = [vars(layer) for layer in module.children()]

        def circumstances(x: Tensor) -> list[Any]:
            modes = [(state["training"], state.get("momentum")) for state in states]
            return [x.shape[1:], x.dtype, x.device, is_grad_enabled(), *modes]

        graph, places = _record(module, args[0])
        lowered, known = self.lower(graph, {}), circumstances(args[0])
        return Capture(
            lambda _, args, __: circumstances(args[0]) == known,
            lambda _, args, __: lowered(args[0], *[home[name] for home, name in places])[0],
            lowered,
        )


class _Value(fx.Proxy):
    def dim(self) -> int:
        """Batch norm checks its input's rank."""
        return self.node.meta["example_value"].dim()


class _Recorder(fx.proxy.GraphAppendingTracer):
    """Builds a graph as Dynamo would, with an example of each value, on copies of the tensors."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.interpreter = fx.Interpreter(nn.Module(), False, self.graph)
        self.owner = ""

    def argument(self, tensor: Tensor) -> _Value:
        node = self.graph.placeholder(f"tensor_{len(self.graph.nodes)}")
        example = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        node.meta["example_value"] = self.interpreter.env[node] = example
        return _Value(node, self)

    def proxy(self, node: fx.Node) -> _Value:
        node.meta["example_value"] = self.interpreter.env[node] = self.interpreter.run_node(node)
        node.meta["nn_module_stack"] = {self.owner: (f"L['module'].{self.owner}", nn.Module)}
        return _Value(node, self)


def _record(model: nn.Module, example: Tensor) -> tuple[fx.GraphModule, list[Place]]:
    recorder, places, stand_ins = _Recorder(), [], {}
    value = recorder.argument(example[:2])  # the lowered graph serves any batch
    for name, layer in model.named_children():
        if getattr(layer, "momentum", 0) is None:
            raise Refusal("a batch norm's momentum depends on the values in a tensor")
        stand_ins[name] = stand_in = copy.copy(layer)
        for home in (layer._parameters, layer._buffers):
            held = {key: tensor for key, tensor in home.items() if tensor is not None}
            places += [(home, key) for key in held]
            vars(stand_in).update({key: recorder.argument(tensor) for key, tensor in held.items()})
    for name, stand_in in stand_ins.items():
        recorder.owner = name
        value = stand_in.forward(value)
    recorder.graph.output((value.node,))
    return fx.GraphModule(nn.Module(), recorder.graph), places
