"""All that a captured graph may depend on in a call: everything but its tensors' values."""

from collections.abc import Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Dimension = tuple[int, int]  # which of a call's tensors, and which of its dimensions

_PLAIN = (type(None), Number, str, Enum, torch.dtype, torch.device)
_ONE_ARGUMENT = pytree.tree_structure(((0,), {}))


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Option(NamedTuple):
    """An argument that is not a tensor. Its type is kept because 1, 1.0 and True are equal."""

    value: Any
    kind: type


class Signature(NamedTuple):
    nesting: Any  # None for the usual call, of one tensor
    leaves: tuple[Any, ...]  # a Layout or an Option each

    @property
    def layouts(self) -> list[Layout]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Layout)]

    @property
    def sizes(self) -> dict[Dimension, int]:
        shapes = enumerate(layout.shape for layout in self.layouts)
        return {(i, j): size for i, shape in shapes for j, size in enumerate(shape)}

    def outline(self) -> "Signature":
        """What calls have in common when they differ only in their sizes and strides."""
        leaves = (
            (len(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, Layout) else leaf
            for leaf in self.leaves
        )
        return Signature(self.nesting, tuple(leaves))

    def blanks(self) -> tuple[Tensor, ...]:
        """Tensors of zeros that such a call could have been given."""
        blanks = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self.layouts
        ]
        for blank in blanks:  # through the storage, since an expanded tensor cannot be written
            blank.as_strided([blank.untyped_storage().nbytes() // blank.itemsize], [1]).zero_()
        return tuple(blanks)

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of such a call on these tensors."""
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, Layout) else leaf.value for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.nesting or _ONE_ARGUMENT)


def read_call(
    arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Signature, Sequence[Tensor]]:
    if len(arguments) == 1 and not keywords and isinstance(arguments[0], Tensor):
        return Signature(None, (_describe(arguments[0]),)), arguments
    leaves, nesting = pytree.tree_flatten((arguments, keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return Signature(nesting, tuple(map(_describe, leaves))), tensors


def _describe(leaf: Any) -> Layout | Option:
    if isinstance(leaf, Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested:
            raise TypeError("a frozen model takes dense tensors, not sparse or nested ones")
        return Layout(leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
    if not isinstance(leaf, _PLAIN):
        raise TypeError(
            "a frozen model takes tensors, numbers, strings and None, alone or in tuples, lists "
            f"and dicts, but got {type(leaf).__name__}"
        )
    return Option(leaf, type(leaf))
