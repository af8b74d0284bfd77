"""A cheap way to a model's fused programs: Dynamo would take most of a test's time."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from convpool.capture.lowering import Lowered, Store
from convpool.capture.strides import tensors_in


class Tracer(TorchFunctionMode):
    """Writes down the calls of one run, as Dynamo would. Each unknown tensor is an input."""

    def __init__(self):
        super().__init__()
        self.graph, self.nodes, self.inputs = fx.Graph(), {}, {}

    def node_of(self, value):
        if not isinstance(value, Tensor):
            return tuple(value) if isinstance(value, torch.Size) else value
        if id(value) not in self.nodes:
            self.inputs[self.note(self.graph.placeholder(f"x{len(self.inputs)}"), value)] = value
        return self.nodes[id(value)]

    def note(self, node, value):
        node.meta["example_value"] = value
        self.nodes[id(value)] = node
        for index, part in enumerate(value if isinstance(value, tuple | list) else ()):
            self.note(self.graph.call_function(operator.getitem, (node, index)), part)
        return node

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if name == "__get__":  # a property, such as `mT`
            function, args = getattr, (*args, function.__self__.__name__)
        if tensors_in(result) or name == "__setitem__":
            given = map_aggregate((args, kwargs or {}), self.node_of)
            is_method = getattr(Tensor, name, None) is function
            kind, target = ("call_method", name) if is_method else ("call_function", function)
            self.note(self.graph.create_node(kind, target, *given, name="call"), result)
        return result


def traced(model, *arguments, frozen=False, store=None):
    """The model as a function that runs our programs. It has the `parts` of its `Lowered`."""
    tracer = Tracer()
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    before = [buffer.clone() for buffer in buffers]
    for argument in arguments:
        tracer.node_of(argument)
    with torch.random.fork_rng(), torch.set_grad_enabled(not frozen), tracer:
        results = model(*arguments)
    for buffer, old in zip(buffers, before, strict=True):
        buffer.copy_(old)
    tracer.graph.output(map_aggregate(results, tracer.node_of))
    held = dict(list(tracer.inputs.items())[len(arguments) :])
    constants = {node: tensor.detach() for node, tensor in held.items()} if frozen else {}
    lowered = Lowered(fx.GraphModule(nn.Module(), tracer.graph), store or Store(), constants)

    def run(*given):
        return lowered(*given, *held.values())

    run.parts = lowered.parts
    return run


def left_out(run):
    """Why each call that the latest run did not fuse was left."""
    return [part.reason for part in run.parts() if part.how != "fused"]


def kernels(run):
    return "\n".join(part.kernels for part in run.parts())


def fused(model, *arguments, **options):
    """Like `traced`, and each call checks that programs of ours did the work."""
    run = traced(model, *arguments, **options)

    def checked(*given):
        results = run(*given)
        assert any(part.how == "fused" for part in run.parts()), left_out(run)
        # Elementwise work on a result that has been handed out is rightly left to PyTorch.
        assert all("no layer next to it" in reason for reason in left_out(run)), left_out(run)
        return results

    checked.parts = run.parts
    return checked
