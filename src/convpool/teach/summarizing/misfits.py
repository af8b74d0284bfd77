"""Saying why a layer cannot take its input, and what would fit."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convpool.teach.summarizing.flow import tensors_in

_WINDOWED = re.compile(r"(conv|conv_transpose|max_pool|avg_pool)([123])d")
_PARAMETERS = {
    "linear": ("input", "weight"),
    "conv": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "conv_transpose": ("input", "weight", "bias", "stride", "padding", "output_padding", "groups"),
    "max_pool": ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool": ("input", "kernel_size", "stride", "padding", "ceil_mode"),
    "batch_norm": ("input", "running_mean", "running_var", "weight"),
    "group_norm": ("input", "num_groups", "weight"),
    "layer_norm": ("input", "normalized_shape"),
}


class Misfit(Exception):
    """The message lacks its subject. `excess` is 1 if the image is too large, -1 if too small."""

    def __init__(self, message: str, excess: int = 0) -> None:
        super().__init__(message)
        self.excess = excess


def times(sizes: Sequence[Any]) -> str:
    return "×".join(map(str, sizes))


def window_rank(name: str) -> int:
    """How many axes the function of this name slides along, if any."""
    match = re.search(r"(?:conv|pool).*([123])d", name)
    return int(match[1]) if match else 0


def check_call(name: str, args: Any, kwargs: dict[str, Any], unflattened: Sequence[int]) -> None:
    """Raise for the usual mistakes, some of which tensors without data would let through."""
    match = _WINDOWED.fullmatch(name)
    kind = match[1] if match else name
    given = dict(zip(_PARAMETERS.get(kind, ()), args, strict=False)) | kwargs
    x = given.get("input")
    if kind not in _PARAMETERS or not isinstance(x, Tensor) or not x.dim():
        return
    if match:
        _check_window(kind, int(match[2]), x, given)
    elif kind == "linear":
        _check_linear(x, given["weight"], unflattened)
    elif kind == "layer_norm":
        wanted = tuple(given["normalized_shape"])
        if x.shape[-len(wanted) :] != wanted:
            raise Misfit(f"expects a shape that ends in {times(wanted)} and gets {times(x.shape)}.")
    elif x.dim() > 1:
        for vector in tensors_in([given.get("running_mean"), given.get("weight")]):
            _check_channels(
                len(vector), x.shape[1], "num_features" if "batch" in kind else "num_channels"
            )


def explain_failure(name: str, args: Any, kwargs: dict[str, Any]) -> Misfit | None:
    """The reason why PyTorch refused a call, if it lies in the shapes."""
    shapes = [tensor.shape for tensor in tensors_in((args, kwargs))]
    listed = " and ".join(map(times, shapes))
    if name in ("view", "reshape") and len(args) > 1:
        sizes = args[1] if isinstance(args[1], Sequence) else args[1:]
        if all(isinstance(size, int) and size for size in sizes):
            return _explain_reshape(shapes[0], sizes)
    if name in ("cat", "concat", "stack") and len(set(shapes)) > 1:
        apart = "" if name == "stack" else ", but for the axis that is joined,"
        return Misfit(f"expects equal shapes{apart} and gets {listed}.")
    if name.strip("_").lstrip("ir") in ("add", "sub", "mul", "div") and len(shapes) == 2:
        pairs = zip(*map(reversed, shapes), strict=False)
        if clashes := [f"{a} is not {b}" for a, b in pairs if a != b and 1 not in (a, b)]:
            return Misfit(f"expects equal shapes and gets {listed}: {clashes[-1]}.")
    return None


def warn_of_mixing(name: str, x: Any, y: Any) -> str | None:
    """`x.view(-1, 256)` with the wrong number succeeds for some batches, and cuts examples up."""
    if name not in ("view", "reshape") or x.dim() != 4 or y.dim() != 2:
        return None
    if y.shape[1] in (x.shape[start:].numel() for start in range(5)):
        return None
    return (
        f"{name} turns a batch of {len(x)} into {len(y)} rows of {y.shape[1]}, "
        f"but one example has {times(x.shape[1:])} = {x.shape[1:].numel()} values."
    )


def _explain_reshape(shape: Any, sizes: Sequence[int]) -> Misfit | None:
    known, each = abs(math.prod(sizes)), shape[1:].numel()
    if shape.numel() == known or (-1 in sizes and shape.numel() % known == 0):
        return None
    if len(sizes) != 2 or sizes[1] == -1 or len(shape) < 3:
        return Misfit(f"cannot arrange {times(shape)} = {shape.numel()} values as {tuple(sizes)}.")
    return Misfit(
        f"expects {sizes[1]} features and gets {times(shape[1:])} = {each}. "
        f"Use {each} here, and in the layer that follows.",
        1 if each > sizes[1] else -1,
    )


def _check_linear(x: Tensor, weight: Tensor, unflattened: Sequence[int]) -> None:
    wanted, found = weight.shape[-1], x.shape[-1]
    if wanted == found:
        return
    start = f"expects {wanted} features and gets"
    if unflattened:
        message = f"{start} {times(unflattened)} = {found}. Use in_features={found}."
        raise Misfit(message, 1 if found > wanted else -1)
    if x.dim() > 3 or (x.dim() == 3 and x.shape[1:].numel() == wanted):
        raise Misfit(
            f"{start} {found}, the last axis of {times(x.shape)}. "
            f"Flatten first, for {times(x.shape[1:])} = {x.shape[1:].numel()} features."
        )
    raise Misfit(f"{start} {found}. Use in_features={found}.")


def _check_channels(wanted: int, found: int, argument: str, hint: str = "") -> None:
    if wanted != found:
        noun = "channel" if wanted == 1 else "channels"
        raise Misfit(f"expects {wanted} {noun} and gets {found}. Use {argument}={found}{hint}.")


def _check_window(kind: str, rank: int, x: Tensor, given: dict[str, Any]) -> None:
    if x.dim() not in (rank + 1, rank + 2):
        axes = ("length", "height×width", "depth×height×width")[rank - 1]
        raise Misfit(f"expects batch×channels×{axes} and gets {times(x.shape)}.")
    kernel = given.get("kernel_size")
    if kind.startswith("conv"):
        shape = given["weight"].shape
        wanted = shape[1] * given.get("groups", 1) if kind == "conv" else shape[0]
        found = x.shape[-rank - 1]
        hint = ", or put the channels before the sizes" if wanted == x.shape[-1] else ""
        _check_channels(wanted, found, "in_channels", hint)
        kernel = shape[2:]
    options = [
        _each(value, rank) for value in (kernel, given.get("dilation", 1), given.get("padding", 0))
    ]
    is_plain = all(isinstance(n, int) for option in options for n in option)
    if kind == "conv_transpose" or not is_plain or given.get("ceil_mode"):
        return
    least = [max(1, (k - 1) * d + 1 - 2 * p) for k, d, p in zip(*options, strict=False)]
    if any(size < n for size, n in zip(x.shape[-rank:], least, strict=False)):
        raise Misfit(
            f"expects planes of at least {times(least)} and gets {times(x.shape[-rank:])}. "
            "Use a smaller kernel, more padding, or less stride before it.",
            -1,
        )


def _each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [0 if value == "valid" else value]
    return values * rank if len(values) == 1 else values
