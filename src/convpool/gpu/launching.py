"""Choosing a kernel's tiles, and starting it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convpool.gpu.families import can_run_on
from convpool.gpu.tiles import Images, Tiling

THREADS = 128  # four warps, which is Triton's default
ENOUGH_PROGRAMS = 512  # to give each of an H100's 132 multiprocessors a few
# Offsets up to here fit int32, with room for the lanes of a tile that hang over an edge.
LONGEST_NARROW = 2**31 - 2**24


@dataclass(frozen=True)
class TritonProgram:
    """Like `cpu.Program`, but it is called with the tensors and not with their addresses."""

    run: Callable[..., None]
    description: str
    kept_bytes: int = 0

    def __call__(self, *tensors: Tensor | None) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        device = present[0].device
        if any(tensor.device != device for tensor in present):
            devices = ", ".join(str(tensor.device) for tensor in present)
            raise RuntimeError(f"expected all tensors to be on the same device, not on {devices}")
        if not can_run_on(device):
            raise ValueError(f"algorithm='triton' needs CUDA tensors, and these are on {device}")
        with torch.cuda.device_of(present[0]):  # Triton takes that device's current stream
            self.run(*tensors)


def start(kernel: Any, programs: int, *arguments: Any) -> None:
    kernel[(programs,)](*arguments, enable_fp_fusion=True)  # a × b + c in one instruction


def images(tensor: Tensor | None) -> Images | None:
    return None if tensor is None else Images(tensor, *tensor.stride())


def tile(
    shape: Sequence[int], read: Tensor, others: Iterable[Tensor | None], shared: bool = False
) -> Tiling:
    """Tiles over images of this `shape`, for a kernel that mostly loads from `read`.

    `shared` says that all channels of a tile use the same loads.
    """
    channels, pixels = shape[1], math.prod(shape) // shape[1]
    interleaved = read.stride(1) == 1 and not shared
    deep = min(triton.next_power_of_2(channels), 32 if interleaved else 16 if shared else 4)
    # A thread that holds several pixels loads each weight once for all of them.
    fewest = max(THREADS // deep, 1) if interleaved else THREADS
    long = max((32 if shared else 8) * THREADS // deep, fewest)
    while (
        long > fewest and triton.cdiv(pixels, long) * triton.cdiv(channels, deep) < ENOUGH_PROGRAMS
    ):
        long //= 2
    return tiling(channels, pixels, deep, min(long, 8 * THREADS), [read, *others])


def tiling(
    channels: int, pixels: int, deep: int, long: int, tensors: Sequence[Tensor | None]
) -> Tiling:
    present = [tensor for tensor in tensors if tensor is not None]
    index = tl.int32 if max(map(_reach, present)) <= LONGEST_NARROW else tl.int64
    total = tl.float64 if present[0].dtype == torch.float64 else tl.float32
    return Tiling(channels, pixels, *map(tl.constexpr, (deep, long, index, total)))


def programs(tiles: Tiling) -> int:
    across = triton.cdiv(tiles.channels, tiles.CHANNELS.value)
    return int(across * triton.cdiv(tiles.pixels, tiles.PIXELS.value))


def describe(what: str, tiles: Tiling) -> str:
    shape = f"{tiles.CHANNELS.value} channels × {tiles.PIXELS.value} pixels"
    return f"Triton {what}, in tiles of {shape}, with {tiles.INDEX.value} offsets"


def _reach(tensor: Tensor) -> int:
    """An expanded tensor has more elements than memory, and a sliced one fewer."""
    memory = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return max(memory, tensor.numel())
