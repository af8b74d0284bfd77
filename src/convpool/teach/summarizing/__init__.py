"""A table of any model's layers.

A `replica` of the model runs on tensors that hold no data while `tracing` watches. `reach` follows
what each value can see of the input, `misfits` words the shapes that do not fit, and `table` shows.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from convpool.geometry.arguments import integer
from convpool.printing import printable
from convpool.teach.summarizing.misfits import Misfit, times
from convpool.teach.summarizing.replica import plain
from convpool.teach.summarizing.table import LayerRow, Summary
from convpool.teach.summarizing.tracing import Trace, trace

__all__ = ["LayerRow", "Summary", "summary"]

MOST_REAL_VALUES = 2**24  # in the inputs of a model that cannot run without data


def summary(model: nn.Module, input_shape: Any, *, dtype: torch.dtype | None = None) -> Summary:
    """Each layer's output shape, parameters, multiply-adds and receptive field.

    `input_shape` includes the batch, as in (1, 3, 224, 224); a batch of 1 is added where one is
    plainly missing. It may also be an example tensor, or a list with one of either for each
    argument. The model is left as it is. Shapes that do not fit are reported, not raised.

    >>> layers = summary(nn.Sequential(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2)), (1, 1, 28, 28)).layers
    >>> layers[0].multiply_adds, layers[1].output_shape, layers[1].receptive_field
    (86400, (1, 6, 12, 12), (6, 6))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"summary takes a torch.nn.Module, not {type(model).__name__}")
    model = plain(model)
    is_several = isinstance(input_shape, list | tuple) and any(map(_is_input, input_shape))
    given = [
        _example(model, each, dtype) for each in (input_shape if is_several else [input_shape])
    ]
    found = _best_trace(model, given, "meta")
    notes = []
    if found.error and not isinstance(found.error, Misfit):  # the model may need real numbers
        if sum(x.numel() for x in given) <= MOST_REAL_VALUES:
            found = _best_trace(model, given, "cpu")
        else:
            notes.append(f"Inputs of over {MOST_REAL_VALUES:,} values are not tried with data.")
    if found.inputs[0].shape != given[0].shape:
        read, shape = tuple(found.inputs[0].shape), tuple(given[0].shape)
        notes.append(f"input_shape includes the batch, so {shape} was read as {read}.")
    result = found.summary(tuple(notes))
    if size := _size_that_fits(model, found):
        result = replace(result, error=f"{result.error} An input of {times(size)} would also fit.")
    return replace(result, error=result.error and printable(result.error))


def _is_input(value: Any) -> bool:
    return isinstance(value, list | tuple | Tensor)


def _example(model: nn.Module, shape: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(shape, Tensor):
        return shape.detach().to(dtype or shape.dtype)
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if sizes and sizes[0] in (None, -1):
        sizes[0] = 1
    sizes = [integer("input_shape", size) for size in sizes]
    if not sizes or min(sizes) < 1:
        raise ValueError(f"input_shape takes positive sizes, such as (1, 3, 32, 32), not {shape}")
    return torch.empty(sizes, dtype=dtype or _usual_dtype(model, len(sizes)), device="meta")


def _usual_dtype(model: nn.Module, rank: int) -> torch.dtype:
    """Token numbers for a model that starts with an embedding, or else the weights' dtype."""
    owners = (module for module in model.modules() if list(module.parameters(recurse=False)))
    if rank <= 2 and isinstance(next(owners, None), nn.Embedding | nn.EmbeddingBag):
        return torch.int64
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(dtypes, torch.get_default_dtype())


def _best_trace(model: nn.Module, inputs: list[Tensor], device: str) -> Trace:
    """Put axes of size 1 in front of the input if that takes the model further."""
    best = trace(model, inputs, device)
    for _ in range(2):  # a batch, and then a channel
        if not (best.lacks_batch or (best.error and inputs[0].dim() < 4)):
            break
        inputs = [x[None] for x in inputs]
        longer = trace(model, inputs, device)
        # Without a batch, a flatten takes the channels for one, and may fit by luck.
        is_next = inputs[0].dim() == best.inputs[0].dim() + 1
        was_luck = is_next and best.lacks_batch and isinstance(longer.error, Misfit)
        best = longer if was_luck or longer.progress > best.progress else best
    return best


def _size_that_fits(model: nn.Module, failed: Trace) -> tuple[int, ...] | None:
    """The size of a square image that the model takes, if the failure depends on size."""
    error, (x, *others) = failed.error, failed.inputs
    if not (isinstance(error, Misfit) and error.excess) or others or x.dim() != 4:
        return None

    def attempt(side: int) -> Exception | None:
        return trace(model, [x.new_empty(*x.shape[:2], side, side, device="meta")], "meta").error

    def has_crossed(side: int) -> bool:
        found = attempt(side)
        return found is None or getattr(found, "excess", 0) * error.excess < 0

    start = max(x.shape[2:])
    sides = range(start, 0, -1) if error.excess > 0 else range(min(x.shape[2:]), 16 * start + 256)
    place = bisect_left(sides, True, key=has_crossed)
    # A range of sizes fits, and its roundest member is likely the one that the model was made for.
    fitting = sides[place : place + 32]
    for step in (32, 4, 1):
        side = next((side for side in fitting if side % step == 0), None)
        if side and attempt(side) is None:
            return side, side
    return None
