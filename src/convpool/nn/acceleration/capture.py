"""From a module and the arguments of a call to a function that does the same, fused."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Conv2d, Module

from convpool.geometry.network import AdaptivePool, Add, BatchNorm, Conv, Linear, Network, Pool
from convpool.gpu.families import is_default
from convpool.nn.acceleration import idioms
from convpool.nn.acceleration.layers import read_layer
from convpool.nn.acceleration.sandbox import Sandbox, is_constant
from convpool.nn.acceleration.shapes import are_alike, like, shape
from convpool.nn.acceleration.tracer import Probe, Refusal, Tracer, Value, refuse
from convpool.nn.segments import Match, find_segments, replace
from convpool.ops.dispatch import OPERATORS
from convpool.ops.fused import Fused
from convpool.ops.fused.interpreter import interpret
from convpool.ops.on_gpu import TRITON


class Step(NamedTuple):
    """One thing that a captured forward does, as the report shows it."""

    calls: list[tuple[Module, str]]  # each operator, after the module whose forward calls it
    kind: str  # "fused", or whose operator runs by itself: "convpool" or "PyTorch"
    reason: str = ""  # why a module is called as it is


class Capture(NamedTuple):
    probes: Sequence[Probe]
    expected: Sequence[Any]
    run: Callable[..., Any] | None = None  # takes the tensor arguments; None leaves it to Python
    steps: Sequence[Step] = ()
    reason: str = ""

    def holds(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.call, self.probes), self.expected))
        except Exception:  # what was read is no longer there
            return False


def capture(
    module: Module, args: Sequence[Any], kwargs: dict[str, Any], twin: Callable[[Module], Module]
) -> Capture:
    """Record `module.forward`. A submodule that cannot be recorded is called through `twin`."""
    recording = _Recording(module, twin)
    tracer, sandbox = recording.tracer, recording.sandbox
    try:
        triton = recording.asks_for_triton(module)
        on_cuda = any(getattr(value, "is_cuda", False) for value in (*args, *kwargs.values()))
        if on_cuda and not (triton or is_default("block")):
            refuse("on CUDA, fusing needs algorithm='triton'")
        given = [recording.argument(value) for value in args]
        named = {name: recording.argument(value) for name, value in kwargs.items()}
        # The class's forward: one that is set on the object may be what is calling us.
        result = recording.inline(module, type(module), [sandbox.disguise(module), *given], named)
        tracer.graph.output(tracer.create_arg(result))
        found: dict[str, Any] = _compile(tracer.graph, triton)
    except Exception as error:  # a mistake of the user's is raised again by the real forward
        found = {"reason": _reason(error)}
    guards = tracer.guards.values()
    return Capture([probe for probe, _ in guards], [value for _, value in guards], **found)


class _Recording:
    def __init__(self, module: Module, twin: Callable[[Module], Module]) -> None:
        self.tracer, self.twin = Tracer(module), twin
        self.sandbox = Sandbox(self.tracer, self.call)
        self.unseen = 0  # how many calls so far run Python that we know nothing of

    def asks_for_triton(self, module: Module) -> bool:
        """If one convolution does, every layer that is captured with it follows."""
        layers = [vars(layer) for layer in module.modules() if isinstance(layer, Conv2d)]
        for state in layers:
            self.tracer.guard(("algorithm", id(state)), partial(state.get, "algorithm"))
        return any(state.get("algorithm") == TRITON for state in layers)

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = self.tracer.graph.placeholder("tensor")
        node.target, node.meta["example"] = node.name, like(value)
        return self.tracer.proxy(node)

    def inline(self, module: Module, home: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record `home.forward` as the work of `module`."""
        tracer, sandbox = self.tracer, self.sandbox
        outer, unseen = (tracer.owner, sandbox.is_sensitive), self.unseen
        tracer.owner, sandbox.is_sensitive = module, False
        try:
            result = sandbox.read(home, "forward")(*args, **kwargs)
            if self.unseen > unseen:
                self._check_insensitive()
            return result
        finally:
            tracer.owner, sandbox.is_sensitive = outer

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record what a module does or, failing that, that it is called."""
        if not isinstance(callee, Module):
            return self._call_unseen(callee, args, kwargs)
        graph, guards = self.tracer.graph, self.tracer.guards
        self.tracer.guard(("called", id(callee)), partial(_reason_to_call, callee))
        reason = _reason_to_call(callee)
        if not reason and self.unseen and not _is_layer(callee):
            reason = "it comes after Python that may change it"
        if not reason:
            before = len(graph.nodes), len(guards)
            try:
                return self.inline(callee, callee, args, kwargs)
            except Exception as error:
                reason = _reason(error)
            while len(graph.nodes) > before[0]:
                graph.erase_node(next(iter(reversed(graph.nodes))))
            while len(guards) > before[1]:
                guards.popitem()
        self.sandbox.tensors.clear()
        result = self._call_unseen(self.twin(callee), args, kwargs)
        result.node.meta.update(owner=callee, reason=reason)
        return result

    def _call_unseen(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        self._check_insensitive()
        if not all(map(_is_immutable, (*args, *kwargs.values()))):
            refuse("it hands an object to Python that may change it")
        self.unseen += 1
        self.sandbox.tensors.clear()
        result = self.tracer.run(callee, *args, **kwargs)
        result.node.meta["name"] = getattr(callee, "__name__", "")
        return result

    def _check_insensitive(self) -> None:
        if self.sandbox.is_sensitive:
            refuse("it depends on state that a hook or an uncaptured call may change")


def _reason_to_call(module: Module) -> str:
    """Why calling this module is more than running its forward."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has a hook"
    if module._backward_hooks or module._backward_pre_hooks:
        return "it has a backward hook"
    if module._compiled_call_impl or type(module).__call__ is not Module.__call__:
        return "it has its own way of being called"
    return ""


def _is_layer(module: Module) -> bool:
    home = getattr(module.forward, "__module__", None) or ""
    return home.startswith(("torch.nn.modules.", "convpool.nn."))


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) is Value or is_constant(value)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    return f"recording it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _compile(graph: Graph, triton: bool) -> dict[str, Any]:
    idioms.rewrite(graph)
    segments = find_segments(graph, _recognise, is_pure=_is_state, single_output=True)
    for segment in segments:
        kind = "fused" if _gains(segment.network) else _kind(segment.nodes[0])
        calls = list(map(_label, segment.nodes))
        network = _on_triton(segment.network) if triton else segment.network
        replace(segment, _runner(network)).meta["step"] = Step(calls, kind)
    steps = [step for node in graph.nodes if (step := _step(node))]
    for node in graph.nodes:  # a tensor that was fetched only to look at its shape
        if _is_state(node) and not node.users and node.meta["example"] is not None:
            graph.erase_node(node)
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return {"run": partial(code.globals["forward"], None), "steps": steps}


def _on_triton(network: Network) -> Network:
    nodes = tuple(
        node._replace(layer=dataclasses.replace(node.layer, algorithm=TRITON))
        if isinstance(node.layer, Conv)
        else node
        for node in network.nodes
    )
    return dataclasses.replace(network, nodes=nodes)


def _recognise(node: Node) -> Match | None:
    """The node's layer, unless its shapes would make a whole segment fall back."""
    match = read_layer(node)
    if match is None or isinstance(match.layer, Add):
        return match if match and are_alike(*match.operands) else None
    ranks = {Linear: (2,), BatchNorm: (2, 4), Conv: (4,), Pool: (4,), AdaptivePool: (4,)}
    if type(match.layer) in ranks and (size := shape(match.operands[0])) is not None:
        return match if len(size) in ranks[type(match.layer)] else None
    return match


def _is_state(node: Node) -> bool:
    return "is_state" in node.meta


def _gains(network: Network) -> bool:
    """Whether fusing repays the copies into and out of our layout."""
    heavy = Conv | Linear | Pool | AdaptivePool
    return len(network.nodes) > 1 and any(isinstance(node.layer, heavy) for node in network.nodes)


# Captures share the plans of equal networks, and the plans go with the last capture.
_fused: WeakValueDictionary[Network, Fused] = WeakValueDictionary()


def _runner(network: Network) -> Callable[..., Any]:
    if _gains(network):
        return _fused.setdefault(network, Fused(network))
    return lambda *tensors: interpret(network, tensors)


def _step(node: Node) -> Step | None:
    if "step" in node.meta:
        return node.meta["step"]
    is_result = any("step" in source.meta for source in node.all_input_nodes)
    if not node.op.startswith("call") or _is_state(node) or is_result or "checks_rank" in node.meta:
        return None
    return Step([_label(node)], _kind(node), node.meta.get("reason", ""))


def _kind(node: Node) -> str:
    return "convpool" if node.target in OPERATORS else "PyTorch"


def _label(node: Node) -> tuple[Module, str]:
    return node.meta["owner"], node.meta.get("name", getattr(node.target, "__name__", node.target))
