"""Which rows and columns of the image each unit of a feature map depends on."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module

from convpool.teach.summarizing.replica import plain
from convpool.teach.summarizing.tracing import trace

# For "rows" and for "columns": each unit's first pixel, and the one past its last.
Field = dict[str, list[tuple[int, int]]]


def receptive_fields(model: Module, batch: Tensor) -> dict[str, list[Field | None]]:
    """By layer name, the field of each of its calls, as `summary` follows them."""
    found = trace(plain(model), [batch], "meta")
    if found.error:  # the model may need real numbers
        found = trace(plain(model), [batch], "cpu")
    fields = defaultdict(list)
    for name, shape, marks in found.results:
        fields[name].append(_field(shape, marks))
    return fields


def _field(shape: Sequence[int], marks: list[Tensor]) -> Field | None:
    if len(shape) != 4 or len(marks) != 8:
        return None
    field = {}
    for name, axis, across in ("rows", 2, 3), ("columns", 3, 2):
        ends = marks[2 * axis : 2 * axis + 2]
        if any(mark.shape[across] > 1 or mark.isnan().any() for mark in ends):
            return None  # the map has been turned, or has passed an operator that has no rule
        last, minus_first = (m.amax((0, 1, across)).expand(shape[axis]).tolist() for m in ends)
        pairs = zip(minus_first, last, strict=True)
        field[name] = [(int(-a), int(b) + 1) if b >= 0 else (0, 0) for a, b in pairs]
    return field
