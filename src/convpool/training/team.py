"""The processes that train one model together under `torchrun`. Most teams have one member."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, distributed


class TeammateFailed(Exception):
    """Another process has met a problem, and reports it."""


@dataclass(frozen=True)
class Team:
    """Every member must call the same methods in the same order. Tensors are on the CPU."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints, and reads and writes the run's folder."""
        return self.rank == 0

    def share_of(self, indices: Tensor) -> Tensor:
        return indices if self.size == 1 else indices[self.rank :: self.size]

    def total(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over all members."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def leaders(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with the leader's."""
        if self.size > 1:
            distributed.broadcast(tensor, src=0)
        return tensor

    def leaders_bytes(self, content: bytes) -> bytes:
        length = int(self.leaders(torch.tensor(len(content))))
        buffer = bytearray(content if self.leads else length)
        if length:
            self.leaders(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If bad input stops any member in this block, stop them all, with a single message."""
        failed, problem = torch.zeros(self.size), None
        try:
            yield
        except (ValueError, OSError) as error:
            failed[self.rank], problem = 1, error
        if self.total(failed).any():
            raise problem if problem and not failed[: self.rank].any() else TeammateFailed


ALONE = Team()


@contextmanager
def assemble(device: torch.device) -> Iterator[Team]:
    """Meet the other processes that `torchrun` started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    # DDP imports this, and its functions keep the group of that moment as a default argument. The
    # group's threads would then outlive it, and now and then abort a process as it exits.
    import_module("torch.distributed.nn")
    with_nccl = device.type == "cuda" and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
