"""The private names of PyTorch that convpool uses, and what stands in when one is missing.

A stand-in is slower than the real thing, and never wrong: a question that PyTorch will not answer
gets the answer that leads to the most general route.
"""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.optim.adamw import adamw

FOUND: dict[str, bool] = {}  # every name that was looked for


def _find(path: str, otherwise: Any = None) -> Any:
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        FOUND[path] = False
        return otherwise
    FOUND[path] = True
    return found


def _perhaps() -> bool:
    return True


# Who is watching.

_PLAIN_TENSORS = (torch.empty(0, device="cpu"),)
has_function_mode: Callable[[], bool] = _find(
    "torch._C._is_torch_function_mode_enabled",
    lambda: torch.overrides.has_torch_function(_PLAIN_TENSORS),
)
has_dispatch_mode: Callable[[], bool] = _find("torch._C._len_torch_dispatch_stack", _perhaps)
_is_tracing = _find("torch._C._is_tracing", torch.jit.is_tracing)
_has_transform = _find("torch._C._are_functorch_transforms_active", _perhaps)
_dispatch_modes = _find("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
_transforms = _find("torch._C._functorch.get_interpreter_stack")
_set_forward_mode = _find("torch.autograd.forward_ad._set_fwd_grad_enabled")
# These two are variables, so they are read where they lie.
_LEVEL_IS_HIDDEN = _find("torch.autograd.forward_ad._current_level") is None
_FLAG_IS_HIDDEN = _find("torch.compiler._is_exporting_flag") is None


def is_watched() -> bool:
    """Whether a compiler, a tracer, a mode or a transform expects to see each operator."""
    return bool(
        is_dynamo_compiling()
        or has_function_mode()
        or has_dispatch_mode()
        or _is_tracing()
        # `is_transforming`, spelled out: a call would add to every tiny operator's time.
        or _has_transform()
        or _LEVEL_IS_HIDDEN
        or forward_ad._current_level >= 0
    )


def is_transforming() -> bool:
    """Whether a torch.func transform or forward-mode AD is under way."""
    return _has_transform() or _LEVEL_IS_HIDDEN or forward_ad._current_level >= 0


def wants_standard_operators() -> bool:
    """Whether something is watching that knows PyTorch's operators and not ours."""
    # In PyTorch 2.10, is_exporting() is also true under torch.compile. Its flag is not.
    exporting = (
        torch.compiler.is_exporting() if _FLAG_IS_HIDDEN else torch.compiler._is_exporting_flag
    )
    if exporting or torch.jit.is_tracing():
        return True
    return not is_dynamo_compiling() and (_counts_flops() or _transform_is_beyond_us())


def _counts_flops() -> bool:
    if _dispatch_modes is None:
        return bool(has_dispatch_mode())
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _dispatch_modes())


def _transform_is_beyond_us() -> bool:
    if _transforms is None or _set_forward_mode is None:
        return is_transforming()
    return any(transform.key().name == "Functionalize" for transform in _transforms() or ())


def forward_mode_enabled() -> Any:
    """A context. Where PyTorch has none, `wants_standard_operators` keeps transforms from us."""
    return _set_forward_mode(True) if _set_forward_mode else nullcontext()


has_global_hook: Callable[[], bool] = _find(
    "torch.nn.modules.module._has_any_global_hook", _perhaps
)
function_modes: Callable[[], list[Any]] = _find(
    "torch.overrides._get_current_function_mode_stack", list
)
# Only a mode that `function_modes` has shown is ever set aside.
without_innermost_mode = _find("torch.overrides._pop_mode_temporarily", nullcontext)
# Without these two, torch.compile and checkpoints are served like any other caller.
frame_compiler: Callable[[], Any] = _find(
    "torch._C._dynamo.eval_frame.get_eval_frame_callback", lambda: None
)
saved_tensor_hooks: Callable[[bool], Any] = _find(
    "torch._C._autograd._top_saved_tensors_default_hooks", lambda _: None
)


# Quicker ways to do what public functions do.

any_requires_grad: Callable[..., bool] = _find(
    "torch._C._any_requires_grad",
    lambda *tensors: any(tensor is not None and tensor.requires_grad for tensor in tensors),
)
# What torch.compile's own code allocates with: half the cost of torch.empty.
empty_strided_cpu: Callable[..., Tensor] = _find(
    "torch._C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


def _scale_in_turn(tensors: list[Tensor], factor: float) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


def _add_in_turn(tensors: list[Tensor], others: list[Tensor], alpha: float) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other, alpha=alpha)


def _adamw_in_turn(*lists: list[Tensor], **settings: Any) -> None:
    parameters, gradients, means, squares, largest, counts = lists
    before = [count - 1 for count in counts]  # this one counts the step itself
    adamw(parameters, gradients, means, squares, largest, before, **settings)


scale_all: Callable[..., None] = _find("torch._foreach_mul_", _scale_in_turn)
add_all: Callable[..., None] = _find("torch._foreach_add_", _add_in_turn)
adamw_all: Callable[..., None] = _find("torch._fused_adamw_", _adamw_in_turn)


def unwatched_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, less the microseconds that it spends looking for transforms."""
    return getattr(super(Function, function), "apply", function.apply)


def version(tensor: Tensor) -> int:
    """How often it has been changed in place, as far as PyTorch counts."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


# What `summary` and `freeze` open nested values with, and `summary` follows a model with. Nothing
# can stand in for these, but only those two fail without.


def _needed(path: str) -> Any:
    class Missing:
        def __init__(self, *_: Any, **__: Any) -> None:
            raise RuntimeError(f"this needs {path}, which PyTorch {torch.__version__} lacks")

    return _find(path, Missing)


DispatchMode = _needed("torch.utils._python_dispatch.TorchDispatchMode")
function_modes_off = _needed("torch._C.DisableTorchFunction")
tree_leaves = _needed("torch.utils._pytree.tree_leaves")
tree_map_only = _needed("torch.utils._pytree.tree_map_only")


# What the importer of networks looks into operators with. Without these, nothing is fused.

HigherOrderOperator = _needed("torch._ops.HigherOrderOperator")


class Interception(DispatchMode):  # type: ignore[misc, valid-type]
    """Within it, `handle(operator, arguments, keywords)` stands in for each ATen operator."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import Dynamo just to keep it out of here

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """What runs an operator as others, if anything does. `decompose` prefers rewrites in Python."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return partial(operator._op_dk, key) if operator.has_kernel_for_dispatch_key(key) else None


def overwrites(operator: Any) -> bool:
    """Whether an ATen operator declares that it writes to an operand."""
    return operator._schema.is_mutable


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def captured_value(number: Any) -> Any:
    """What a symbolic number was in the call that was captured, or None if data decides."""
    return None if number.node.hint is None else number.node.pytype(number.node.hint)
