"""Capturing one call of a forward with Dynamo, whole or not at all.

`torch.compile` hooks the interpreter, and keeps its code, guards and limits for the whole process.
We only ask Dynamo to translate one function, and keep the new bytecode and its guards ourselves.
So a capture goes when its model goes, and the user's own `torch.compile` never notices us.
"""

import builtins
import gc
import logging
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo import config, exc, pgo, trace_rules
from torch._dynamo.convert_frame import compile_frame, compile_lock, get_compile_id
from torch._dynamo.source import get_local_source_name
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import (
    CleanupManager,
    dynamo_timed,
    get_metrics_context,
    maybe_disable_inference_mode,
    maybe_disable_inference_mode_for_fake_prop,
)
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, GuardSource, compile_context
from torch._ops import HigherOrderOperator
from torch.nn import Module

from convpool.capture.captures import (
    BRANCHES,
    Arguments,
    Capture,
    CaptureError,
    Forward,
    Keywords,
    Refusal,
)
from convpool.capture.lowering import Lowered
from convpool.capture.symbols import Abbreviations
from convpool.ops.dispatch import OPERATORS

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is never called
    "specialize_float": True,  # or a float that has varied arrives as a tensor
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "allow_rnn": False,  # it is unrolled, so each length would need a capture
    "replay_side_effects": True,
}
_LOGGERS = "torch._dynamo", "torch._subclasses", "torch._guards", "torch.fx"
_ARGUMENTS = "args", "kwargs"
_METHODS = FunctionType, property, staticmethod, classmethod

Constants = dict[fx.Node, Tensor]


class Held(NamedTuple):
    """What a graph takes from anywhere but the call's arguments, and what its forward changes."""

    tensors: dict[fx.Node, Tensor]  # by placeholder
    overwritten: set[fx.Node]  # the placeholders, of arguments too, that are written in place
    replaced: list[Tensor]  # the tensors in whose place the forward stores something else


def _call(module: Module, args: Arguments, kwargs: Keywords) -> Any:
    """The function that Dynamo translates."""
    _begin()
    # The class's forward: one that is set on the object may be what is calling us.
    return type(module).forward(module, *args, **kwargs)


@torch.compiler.assume_constant_result
def _begin() -> None:
    """Dynamo runs this as it translates, and leaves it out of the translation."""
    output = InstructionTranslator.current_tx().output
    output.global_scope["abbreviations"] = Abbreviations(output.fake_mode)


def capture(
    module: Module,
    args: Arguments,
    kwargs: Keywords,
    seen: dict[str, Any],
    lower: Callable[[fx.GraphModule, Constants], Lowered],
    take_constants: Callable[[fx.GraphModule, Held], Constants] | None = None,
    sealed: bool = False,
) -> Capture:
    """A capture that holds until anything changes that the forward has read. Raises `Refusal`.

    `take_constants` may erase placeholders, whose tensors a call then does not fetch.
    Nothing else can reach a `sealed` module. So only the arguments are guarded, and whatever its
    forward does to Python's objects is not repeated.
    """
    backend = _Backend(take_constants)
    # Dynamo stores what the new bytecode needs among its globals, so each has its own.
    scope = {"__builtins__": vars(builtins), "__name__": __name__, "_begin": _begin}
    try:
        with compile_lock, _quietly(), _own_sizes(seen), _translating(sealed):
            code, holds = _translate(scope, (module, args, kwargs), backend, sealed)
    except Exception as error:
        raise backend.error or _refusal(error) from None
    if not backend.graph:
        return Capture(holds, FunctionType(code, scope), None)
    lowered = lower(backend.graph, backend.constants)
    # It takes the place of Dynamo's wrapper, in a copy: the guards hold these globals out of the
    # garbage collector's sight, so nothing in them may lead back to the guards.
    scope = scope | {backend.graph.meta["backend_id"]: lowered}
    return Capture(holds, FunctionType(code, scope), lowered)


class _Backend:
    """Receives the graph, while Dynamo can still tell where its inputs are from."""

    def __init__(self, take_constants: Callable[[fx.GraphModule, Held], Constants] | None) -> None:
        self.take_constants = take_constants
        self.graph: fx.GraphModule | None = None
        self.constants: Constants = {}
        self.error: Exception | None = None  # as it was, before Dynamo wrapped it

    def __call__(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        try:
            _check(graph)
            if self.take_constants:
                self.constants = self.take_constants(graph, _held(graph))
        except (Refusal, CaptureError) as error:
            self.error = error
            raise
        self.graph = graph
        return lambda *inputs: graph(*inputs)


def _translate(
    scope: dict[str, Any], call: tuple[Module, Arguments, Keywords], backend: Any, sealed: bool
) -> tuple[CodeType, Forward]:
    code = _call.__code__
    given: dict[str, Any] = dict(zip(code.co_varnames, call, strict=True))
    closure: Any = ()
    result = compile_frame(code, scope, given, vars(builtins), closure, backend, True, set())
    output: Any = result.tracer_output.output_graph
    CleanupManager.count -= len(output.cleanups)  # these globals go with the capture
    tests = [scope.pop("abbreviations").take_guard()]
    if sealed:
        for guard in [guard for guard in output.guards if not _is_about_the_call(guard)]:
            output.guards.inner.discard(guard)
    else:
        tests.append(_methods_guard(call[0], set(output.tracing_context.traced_code)))
    guards = result.build_guards(code)
    tests = [guards.guard_manager.root.check, *filter(None, tests)]
    return result.bytecode, _Guards(tests, [guards.guard_manager, *_adopt_watched_objects(guards)])


def _adopt_watched_objects(guards: Any) -> list[Any]:
    """The objects that are guarded by their ids, which we keep so that no other can take one.

    Dynamo waits for each to die, with a callback that would keep the whole capture until then.
    """
    waiting = list(weakref.finalize._registry.items())  # type: ignore[attr-defined]
    return [
        detached[0]
        for finalizer, entry in waiting
        if getattr(getattr(entry.func, "func", None), "__self__", None) is guards
        and (detached := finalizer.detach())
    ]


@dataclass
class _Guards:
    tests: list[Callable[[dict[str, Any]], bool]]
    kept: list[Any]  # what the tests need alive

    def __call__(self, module: Module, args: Arguments, kwargs: Keywords) -> bool:
        given = {"module": module, "args": args, "kwargs": kwargs}
        return all(test(given) for test in self.tests)


def _methods_guard(module: Module, traced: set[CodeType]) -> Callable[[Any], bool]:
    """Dynamo trusts a class to keep its methods, but `%autoreload` and patches replace them."""
    parts = list(module.modules())
    kinds = {type(each) for part in parts for each in (part, *vars(part).values())}
    methods = {
        (kind, name)
        for kind in kinds
        for base in kind.__mro__
        if base is not Module
        for name, member in vars(base).items()
        if isinstance(member, _METHODS) and _code(kind, name) in traced
    }
    known = list(starmap(_code, methods))
    return lambda _: list(starmap(_code, methods)) == known


def _code(kind: type, name: str) -> CodeType | None:
    method = getattr(kind, name, None)
    return getattr(method.fget if type(method) is property else method, "__code__", None)


def _is_about_the_call(guard: Any) -> bool:
    if guard.source is GuardSource.SHAPE_ENV or not guard.name:  # sizes, or PyTorch's own state
        return True
    return get_local_source_name(guard.originating_source) in _ARGUMENTS


def _check(graph: fx.GraphModule) -> None:
    if InstructionTranslator.current_tx().output.random_calls:  # each would become a float64 tensor
        raise Refusal("it draws numbers from Python's random")
    for node in graph.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):  # what it calls would not be fused
            raise Refusal(f"it hands a function to {node.target.name()}")
        if node.meta.get("unbacked_bindings"):
            raise Refusal("a size or a number in it depends on the values in a tensor")
        if node.op == "call_method" and _reshapes_in_place(str(node.target)):
            raise Refusal(f"after its {node.target}, Dynamo may go by the tensor's old shape")


def _reshapes_in_place(method: str) -> bool:
    if not method.endswith("_") or method.startswith("_") or method == "detach_":
        return False
    operator: Any = getattr(torch.ops.aten, method, None)
    overloads = [getattr(operator, name) for name in operator.overloads()] if operator else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _held(graph: fx.GraphModule) -> Held:
    tensors, overwritten = {}, set()
    for node in graph.graph.find_nodes(op="placeholder"):
        given = node.meta["grapharg"]
        if not isinstance(given.example, Tensor) or given.pass_arg_as_tensor:
            continue
        if get_local_source_name(given.source) not in _ARGUMENTS:
            tensors[node] = given.example
        if given.fake_tensor._version:
            overwritten.add(node)
    return Held(tensors, overwritten, list(_replaced_tensors()))


def _replaced_tensors() -> Iterator[Tensor]:
    effects: Any = InstructionTranslator.current_tx().output.side_effects
    objects = {id(each): each for each in effects.keepalive}
    for identity, variable in effects.id_to_variable.items():
        if type(before := objects.get(identity)) is dict and effects.is_modified(variable):
            after = {key.vt.as_python_constant(): new for key, new in variable.items.items()}
            for name, old in before.items():
                if isinstance(old, Tensor) and name in after and after[name].source is None:
                    yield old


@contextmanager
def _translating(sealed: bool) -> Iterator[None]:
    """What Dynamo expects around a translation, and the undoing of what one may leave behind."""
    with ExitStack() as stack:
        stack.enter_context(config.patch(_SETTINGS | {"replay_side_effects": not sealed}))
        stack.enter_context(maybe_disable_inference_mode())
        stack.enter_context(maybe_disable_inference_mode_for_fake_prop())
        stack.enter_context(get_metrics_context())
        stack.enter_context(dynamo_timed("convpool"))
        stack.enter_context(compile_context(CompileContext(get_compile_id({}))))
        stack.enter_context(torch_function_mode_stack_state_mgr)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(random.setstate, random.getstate())
        for function in OPERATORS:  # each is one node, and much quicker than tracing into it
            if id(function) not in trace_rules._allowed_callable_ids:
                trace_rules._allowed_callable_ids.add(id(function))
                stack.callback(trace_rules._allowed_callable_ids.remove, id(function))
        if gc.isenabled():  # collections that free nothing would take a third of the time
            gc.disable()
            stack.callback(gc.enable)
        yield


@contextmanager
def _own_sizes(seen: dict[str, Any]) -> Iterator[None]:
    """Dynamo makes a symbol of a size that has varied. It is to go by this module's calls alone."""
    states, key = pgo.get_code_state(), pgo.CodeId.make(_call.__code__)
    states[key].automatic_dynamic.update(seen)
    try:
        yield
    finally:
        sizes = states.pop(key).automatic_dynamic
        seen.update({name: size for name, size in sizes.items() if "L['module']" not in name})


@contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo logs and warns about what it cannot do, which here is no fault."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_LOGGERS)]
    loggers = [logger for logger in map(logging.getLogger, names) if not logger.disabled]
    for logger in loggers:
        logger.disabled = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger in loggers:
            logger.disabled = False


def _refusal(error: Exception) -> Refusal:
    summary = getattr(error, "gb_type", None) or str(error).strip().partition("\n")[0]
    fails = isinstance(error, exc.TorchRuntimeError) or "Observed exception" in summary
    if "data-dependent" in summary.lower():
        reason = BRANCHES
    elif fails:
        reason = "it raises an error on tensors that hold no values"
    else:
        reason = f"Dynamo stops at it: {summary.rstrip('.')}"
    return Refusal(reason, _place(error), fails=fails)


def _place(error: Exception) -> str:
    """The last line of the model's own code that Dynamo read."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    for frame in reversed(getattr(error, "real_stack", None) or ()):
        if not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f"{frame.filename}:{frame.lineno}: {frame.line}"
    return ""
