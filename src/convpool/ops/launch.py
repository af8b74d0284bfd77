"""Running a pass on memory: the checks, the allocation and the native call."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from convpool import cpu
from convpool.internals import empty_strided_cpu
from convpool.ops.on_gpu import TRITON
from convpool.ops.passes import Pass, Tensors

HALF_DTYPES = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)

# A large model has a few hundred distinct passes, and a plan takes a few kilobytes.
CACHE_SIZE = 1024
_HUGE_PAGE = 2 << 20

# The shape, strides and dtype of each tensor of a call, or None for an absent one.
Layouts = tuple[tuple[torch.Size, tuple[int, ...], torch.dtype] | None, ...]
Launcher = Callable[[Tensors], Tensors]


def layouts_of(tensors: Tensors, cuda: bool = False) -> Layouts | None:
    """All that a plan depends on, or None unless every tensor is just numbers in CPU memory.

    With `cuda`, they must all be in a GPU's instead.
    """
    layouts: Any = ()
    try:
        for tensor in tensors:
            kind = type(tensor)
            if tensor is None:
                layouts += (None,)
            elif (
                (kind is Tensor or kind is Parameter)
                and (tensor.is_cuda if cuda else tensor.is_cpu)
                and tensor.data_ptr()
                and not tensor.is_neg()
            ):
                layouts += ((tensor.shape, tensor.stride(), tensor.dtype),)
            else:
                return None
    except RuntimeError:  # sparse and nested tensors, and vmap's wrappers, lack one of these
        return None
    return layouts


def describe(tensors: Tensors) -> Layouts:
    """The layouts of tensors of any kind."""
    return tuple(None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors)


def examples(layouts: Layouts) -> Tensors:
    """Meta tensors with these layouts."""
    return [
        layout and torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")
        for layout in layouts
    ]


def launch(step: Pass, tensors: Tensors) -> Tensors:
    """Run a pass, unseen by autograd, on tensors whose numbers lie in memory."""
    if step.algorithm != TRITON and not all(t is None or t.is_cpu for t in tensors):
        raise RuntimeError(f"convpool::{step.name} takes CUDA tensors only with algorithm='triton'")
    return launcher(step, describe(tensors), torch.get_num_threads())(tensors)


@lru_cache(CACHE_SIZE)
def launcher(step: Pass, layouts: Layouts, threads: int) -> Launcher:
    """Plan a pass for these layouts. The planners read the thread count, so it is in the key."""
    inputs = examples(layouts)
    outputs = step.empty_outputs(inputs[0])
    if inputs[0].numel() == 0 or outputs[0].numel() == 0:
        return partial(_zeros, step)
    if inputs[0].dtype in HALF_DTYPES:
        return partial(_in_float32, step)
    if step.algorithm == TRITON:
        run, _, outputs = step.kernel(inputs, outputs)
        return bind_tensors(run, inputs, outputs)
    _allocator(outputs[0])()  # an output too large for memory fails here, before a long planning
    run, _, outputs = step.kernel(inputs, outputs)
    return bind(run, inputs, outputs)


def bind(run: Callable[..., None], inputs: Tensors, outputs: Tensors) -> Launcher:
    """A function that allocates outputs like these examples, and calls `run` with all addresses."""
    needs = [(i, t.element_size(), _extent(t)) for i, t in enumerate(inputs) if t is not None]
    allocators = [(i, _allocator(t)) for i, t in enumerate(outputs) if t is not None]
    first_output, output_count = len(inputs), len(outputs)

    def launch_kernel(tensors: Tensors) -> Tensors:
        addresses = [0] * (first_output + output_count)
        for i, item_size, extent in needs:
            tensor = tensors[i]
            if tensor.untyped_storage().nbytes() < item_size * (tensor.storage_offset() + extent):
                raise _shrunk(tensor)
            addresses[i] = tensor.data_ptr()
        results: list[Any] = [None] * output_count
        for i, allocate in allocators:
            results[i] = result = allocate()
            addresses[first_output + i] = result.data_ptr()
        run(*addresses)
        return tuple(results)

    return launch_kernel


def bind_tensors(run: Callable[..., None], inputs: Tensors, outputs: Tensors) -> Launcher:
    """Like `bind`, for a Triton kernel. Outputs are allocated on the inputs' device."""
    needs = [(i, t.element_size(), _extent(t)) for i, t in enumerate(inputs) if t is not None]
    layouts = describe(outputs)

    def launch_kernel(tensors: Tensors) -> Tensors:
        for i, item_size, extent in needs:
            tensor = tensors[i]
            if tensor.untyped_storage().nbytes() < item_size * (tensor.storage_offset() + extent):
                raise _shrunk(tensor)
        allocate = tensors[0].new_empty_strided
        results = tuple(each and allocate(*each[:2], dtype=each[2]) for each in layouts)
        run(*tensors, *results)
        return results

    return launch_kernel


def _shrunk(tensor: Tensor) -> RuntimeError:
    """A storage can shrink under its tensor: sharded training frees weights that way."""
    return RuntimeError(
        f"a tensor of shape {tuple(tensor.shape)} does not fit in its storage, "
        f"which has been resized to {tensor.untyped_storage().nbytes()} bytes"
    )


def _extent(tensor: Tensor) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _allocator(example: Tensor) -> Callable[[], Tensor]:
    shape, strides = tuple(example.shape), example.stride()
    if example.nbytes >= _HUGE_PAGE:
        return partial(
            cpu.allocate, torch.empty(0, dtype=example.dtype, device="cpu"), shape, strides
        )
    return partial(empty_strided_cpu, shape, strides, example.dtype)


def _zeros(step: Pass, tensors: Tensors) -> Tensors:
    """With nothing to read, every sum is empty."""
    return tuple(None if t is None else t.zero_() for t in step.empty_outputs(tensors[0]))


def _in_float32(step: Pass, tensors: Tensors) -> Tensors:
    """Compute in float32 and round once."""
    dtype = tensors[0].dtype
    return recast(launch(step, recast(tensors, dtype, torch.float32)), torch.float32, dtype)


def recast(tensors: Tensors, old: torch.dtype, new: torch.dtype) -> Tensors:
    return tuple(t.to(new) if t is not None and t.dtype == old else t for t in tensors)
