"""Choosing where to train."""

import torch


def choose_device(name: str | None = None) -> torch.device:
    """Return the device called `name`; without a name, a GPU if there is one."""
    names = ["cpu"]
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is not None:
        names += [gpu.type, *(f"{gpu.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name is None:
        return gpu or torch.device("cpu")
    if name.lower() not in names:
        raise ValueError(f"there is no device {name!r} here; choose from: {', '.join(names)}")
    return torch.device(name.lower())
