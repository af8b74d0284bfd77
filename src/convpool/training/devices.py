"""Choosing where to train."""

import os

import torch


def choose_device(name: str | None = None) -> torch.device:
    """Return the device called `name`; without a name, a GPU if there is one.

    Under `torchrun`, each process on a machine takes the GPU of its own number. Several
    processes cannot exchange gradients on any GPU but CUDA's, so on a Mac they take the CPU.
    """
    names = ["cpu"]
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu and gpu.type != "cuda" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if name and name.lower().startswith(gpu.type):
            raise ValueError(f"several processes cannot train on {name}: use --device cpu")
        gpu = None
    if gpu is not None:
        names += [gpu.type, *(f"{gpu.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name is None:
        name = gpu.type if gpu else "cpu"
    if gpu and name.lower() == gpu.type and "LOCAL_RANK" in os.environ:
        name = f"{gpu.type}:{os.environ['LOCAL_RANK']}"
    if name.lower() not in names:
        raise ValueError(f"there is no device {name!r} here; choose from: {', '.join(names)}")
    return torch.device(name.lower())
