"""Choosing where to train."""

import os

import torch


def choose_device(name: str | None = None) -> torch.device:
    """Return the device called `name`; without a name, a GPU if there is one.

    Under `torchrun`, each process on a machine takes the GPU of its own number.
    """
    names = ["cpu"]
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is not None:
        names += [gpu.type, *(f"{gpu.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name is None:
        name = gpu.type if gpu else "cpu"
    if gpu and name.lower() == gpu.type and "LOCAL_RANK" in os.environ:
        name = f"{gpu.type}:{os.environ['LOCAL_RANK']}"
    if name.lower() not in names:
        raise ValueError(f"there is no device {name!r} here; choose from: {', '.join(names)}")
    return torch.device(name.lower())
