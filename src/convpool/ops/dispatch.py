"""The way from a public function to our kernels, or to PyTorch's.

An ordinary call finds everything that it needs in one cache. Any other takes the general route.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import handle_torch_function, has_torch_function

from convpool.geometry import GeometryError
from convpool.internals import (
    any_requires_grad,
    has_function_mode,
    is_transforming,
    is_watched,
    wants_standard_operators,
)
from convpool.ops import on_gpu
from convpool.ops.autograd import apply, record
from convpool.ops.launch import (
    CACHE_SIZE,
    DTYPES,
    HALF_DTYPES,
    Layouts,
    examples,
    launcher,
    layouts_of,
)
from convpool.ops.passes import Pass, Tensors

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Operator(NamedTuple):
    """The two ways to compute a public function. Both take its parameters, `algorithm` last."""

    choose: Callable[..., Pass | str]
    stock: Function
    parameters: tuple[str, ...]


OPERATORS: dict[Function, Operator] = {}


def operator(choose: Function, stock: Function) -> Callable[[F], F]:
    """Declare a public function, whose body hands its parameters to `call`."""

    def declare(function: F) -> F:
        OPERATORS[function] = Operator(choose, stock, tuple(inspect.signature(function).parameters))
        return function

    return declare


def call(function: Function, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
    """Compute a public function."""
    if not is_watched() and (
        layouts := layouts_of(tensors, cuda := getattr(tensors[0], "is_cuda", False))
    ):
        if cuda and torch.is_autocast_enabled("cuda"):
            return _call_in_general(function, tensors, arguments)
        recording = is_grad_enabled() and any_requires_grad(*tensors)
        try:
            shortcut = _shortcut(function, layouts, cuda, recording, get_num_threads(), *arguments)
        except TypeError:  # a list cannot be a key; any other mistake is met again below
            shortcut = None
            if list in map(type, arguments):
                frozen = tuple(tuple(a) if type(a) is list else a for a in arguments)
                return call(function, tensors, frozen)
        if shortcut:
            return shortcut(tensors)
    return _call_in_general(function, tensors, arguments)


@lru_cache(CACHE_SIZE, typed=True)
def _shortcut(
    function: Function, layouts: Layouts, cuda: bool, recording: bool, threads: int, *arguments: Any
) -> Callable[[Tensors], Any] | None:
    """All the work of an ordinary call that can be done once, or None if it is not ordinary."""
    inputs = examples(layouts)
    if _holds_tensor(arguments) or any(t is not None and t.dtype not in DTYPES for t in inputs):
        return None
    _check_types(function, inputs)
    chosen = _choose(function, inputs, arguments, cuda)
    if isinstance(chosen, str):
        return lambda tensors: OPERATORS[function].stock(*tensors, *arguments)
    if inputs[0].dim() == 3:
        return lambda tensors: _unbatched(function, tensors, arguments)
    step = chosen.recording(compact=True) if recording else chosen
    launch = launcher(step, layouts, threads)
    wanted: Any = slice(None) if chosen.returns_indices else 0
    if recording:
        return lambda tensors: record(step, launch, *tensors)[wanted]
    return lambda tensors: launch(tensors)[wanted]


def _call_in_general(function: Function, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
    if _is_overridden(tensors):
        names = OPERATORS[function].parameters[len(tensors) :]
        options = dict(zip(names, arguments, strict=True))
        return handle_torch_function(function, tensors, *tensors, **options)
    chosen = route(function, tensors, arguments)
    if isinstance(chosen, str):
        return OPERATORS[function].stock(*tensors, *arguments)
    if tensors[0].dim() == 3:
        return _unbatched(function, tensors, arguments)
    outputs = apply(chosen, *tensors)
    return tuple(outputs) if chosen.returns_indices else outputs[0]


def _is_overridden(tensors: Tensors) -> bool:
    """Whether a mode, torch.fx or a plain subclass is to be shown the public function first."""
    if is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    return has_function_mode() or (has_torch_function(tensors) and not _is_foreign(tensors))


def route(function: Function, tensors: Tensors, arguments: tuple[Any, ...]) -> Pass | str:
    """A call's first pass, or the reason to leave it to PyTorch."""
    _check_types(function, tensors)
    return _reason_for_pytorch(tensors) or _choose(function, tensors, arguments, tensors[0].is_cuda)


def autocast(*tensors: Any) -> Tensors:
    """The tensors in the dtype that CPU autocast, if it is on, gives a convolution's."""
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    eligible = (torch.float32, *HALF_DTYPES)
    return tuple(
        t.to(dtype) if isinstance(t, Tensor) and t.is_cpu and t.dtype in eligible else t
        for t in tensors
    )


def _reason_for_pytorch(tensors: Tensors) -> str | None:
    if _is_foreign(tensors):
        return "an exporter, a tracer or a tensor subclass expects PyTorch's standard operators"
    if is_dynamo_compiling() and is_transforming():
        return "torch.compile is tracing a torch.func transform"
    for tensor in tensors:
        if tensor is None:
            continue
        if not (tensor.is_cpu or tensor.is_cuda):
            return f"convpool has no kernels for the {tensor.device.type} device"
        if tensor.is_cuda != tensors[0].is_cuda:
            return "the tensors are on different devices"
        if tensor.is_cuda and torch.is_autocast_enabled("cuda"):
            return "CUDA autocast is on"
        if tensor.dtype not in DTYPES:
            return f"convpool has no kernels for {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "convpool has no kernels for sparse, nested or MKL-DNN tensors"
    return None


def _is_foreign(tensors: Tensors) -> bool:
    """Whether something is watching that knows PyTorch's operators and not ours."""
    if wants_standard_operators():
        return True
    kinds = [type(t) for t in tensors if isinstance(t, Tensor)]
    subclasses = [kind for kind in kinds if kind is not Tensor and kind is not Parameter]
    if is_dynamo_compiling():
        return len(subclasses) > 0
    return any(map(_redefines_operators, subclasses))


def _redefines_operators(subclass: type) -> bool:
    return any(
        "__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base)
        for base in subclass.__mro__
        if base not in Parameter.__mro__
    )


def _choose(
    function: Function, tensors: Tensors, arguments: tuple[Any, ...], cuda: bool
) -> Pass | str:
    algorithm = arguments[-1]
    if cuda and not on_gpu.may_take(algorithm):
        return on_gpu.UNPROVEN
    try:
        step = OPERATORS[function].choose(*tensors, *arguments)
    except GeometryError as error:
        raise error.during(show_call(function, tensors)) from None
    if isinstance(step, str) or not (cuda or algorithm == on_gpu.TRITON):
        return step
    return on_gpu.for_triton(step)


def show_call(function: Function, tensors: Tensors) -> str:
    """For example "conv2d of input (1, 3, 8, 8), weight (4, 3, 3, 3)"."""
    named = zip(("input", "weight", "bias"), tensors, strict=False)
    shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in named if t is not None)
    return f"{function.__name__} of {shapes}"


def _check_types(function: Function, tensors: Tensors) -> None:
    for name, tensor in zip(("input", "weight", "bias"), tensors, strict=False):
        if not isinstance(tensor, Tensor) and not (name == "bias" and tensor is None):
            raise TypeError(
                f"{function.__name__}: {name} must be a Tensor, not {type(tensor).__name__}; "
                "corr2d and pool2d take lists and arrays"
            )


def _unbatched(function: Function, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
    result = call(function, (tensors[0].unsqueeze(0), *tensors[1:]), arguments)
    if isinstance(result, tuple):
        return result[0].squeeze(0), result[1].squeeze(0)
    return result.squeeze(0)


def _holds_tensor(value: Any) -> bool:
    """A tensor used as a size hashes by identity, and could change while it is a key."""
    return isinstance(value, Tensor) or (
        isinstance(value, tuple) and any(map(_holds_tensor, value))
    )
