"""What every pass provides: its outputs, its kernel and its derivatives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

# A pass's inputs, outputs or gradients, in order, with None for one that is absent.
Tensors = Sequence[Any]


class Compiled(NamedTuple):
    """Compiled code, to be called with the addresses of a pass's inputs and then its outputs.

    A Triton kernel takes the tensors themselves.
    """

    run: Callable[..., None]
    description: str
    outputs: Tensors  # meta tensors that give the outputs' shapes, strides and dtypes


class Pass(ABC):
    """One sweep over tensors, such as a convolution or its weight gradient, as a hashable value.

    A pass's derivatives are made of other passes, so it can be differentiated any number of times.
    """

    name: ClassVar[str]  # of its registered operator, torch.ops.convpool.<name>
    inputs: ClassVar[str]  # that operator's tensors, as in a schema
    settings: ClassVar[str]  # and the rest of its arguments, which `flatten` gives
    output_count: ClassVar[int] = 1
    algorithm: str

    @abstractmethod
    def flatten(self) -> tuple[Any, ...]:
        """This pass as the numbers and strings that a registered operator can take."""

    @classmethod
    @abstractmethod
    def unflatten(cls, *settings: Any) -> Self:
        """The inverse of `flatten`."""

    @abstractmethod
    def empty_outputs(self, like: Tensor) -> Tensors:
        """Uninitialised outputs on the device of `like`."""

    @abstractmethod
    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        """The compiled code for tensors laid out like these meta tensors."""

    @abstractmethod
    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """What `backward` and `jvp` will need."""

    @abstractmethod
    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        """The gradients of the inputs, given those of the outputs."""

    @abstractmethod
    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        """The tangents of the outputs, given those of the inputs."""

    @abstractmethod
    def vmap(self, count: int, inputs: Tensors, dims: Sequence[int | None]) -> Tensors:
        """`count` calls as one. Inputs are stacked along `dims`, and outputs along the first."""

    @property
    def returns_indices(self) -> bool:
        """Whether the caller gets the second output as well as the first."""
        return False

    def recording(self, compact: bool) -> Self:
        """This pass, changed to keep what its derivatives need.

        A `compact` record may be in a form that suits only an eager backward pass.
        """
        return self

    def gradient_passes(self, inputs: Tensors) -> dict[str, tuple["Pass", Tensors]]:
        """The passes that `backward` will run, by name, each with examples of its inputs."""
        return {}


def empty(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=memory_format
    )


def is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's guess at a tensor's memory format, which also holds for slices of one."""
    if tensor.dim() != 4 or tensor.stride(1) == 0:
        return False
    covered = 0
    for dim in (1, 3, 2, 0):
        if tensor.shape[dim] == 0 or tensor.stride(dim) < covered:
            return False
        if dim == 0 and covered == tensor.stride(1):  # N×1×1×1 fits both formats
            return False
        covered = tensor.stride(dim) * tensor.shape[dim]
    return True


def fold(tensor: Tensor | None, dim: int | None, count: int, into: int) -> Tensor | None:
    """Merge the dimension that vmap added, or `count` copies if it added none, with another."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(dim, into).flatten(into, into + 1)


def unfold(tensor: Tensor | None, count: int, out_of: int) -> Tensor | None:
    """Undo `fold`, leaving vmap's dimension first."""
    if tensor is None:
        return None
    return tensor.unflatten(out_of, (count, -1)).movedim(out_of, 0)
