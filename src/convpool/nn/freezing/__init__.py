"""Inference snapshots: capture a model, simplify its graph, and run it as few native programs."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from convpool.nn.freezing.capture import CaptureError
from convpool.nn.freezing.snapshot import Snapshot

__all__ = ["CaptureError", "Snapshot", "freeze"]


def freeze(model: nn.Module, example: Any = (), **keywords: Any) -> Snapshot:
    """A snapshot of `model` in eval mode, for fast inference. The model itself is left as it is.

    `example` is a typical input: a tensor, a tuple of arguments, or a dict of keyword arguments.
    Further `keywords` go to the model too. The snapshot is called as the model is, with any shapes.

    >>> import torch
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> frozen = freeze(model, torch.rand(1, 3, 32, 32))
    >>> frozen(torch.rand(1, 3, 32, 32)).shape
    torch.Size([1, 8, 30, 30])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(example, Mapping) and _takes_keywords(model, example):
        example, keywords = (), {**example, **keywords}
    arguments = example if isinstance(example, tuple) else (example,)
    if not arguments and not keywords:
        raise TypeError("freeze needs an example input, as in freeze(model, images)")
    snapshot = model if isinstance(model, Snapshot) else Snapshot(model)
    snapshot(*arguments, **keywords)  # so that errors and compiling come now, and not in service
    return snapshot


def _takes_keywords(model: nn.Module, example: Mapping[str, Any]) -> bool:
    """If not, the mapping is itself the model's one argument."""
    try:
        inspect.signature(model.forward).bind_partial(**example)
    except TypeError:
        return False
    return True
