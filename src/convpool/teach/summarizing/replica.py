"""A copy of a model that may be run, hooked and changed without touching the original."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from convpool.capture import Snapshot
from convpool.capture.twins import original
from convpool.internals import tree_leaves


def plain(module: nn.Module) -> nn.Module:
    """The layers behind what `accelerate`, `freeze` or `torch.compile` returned."""
    if isinstance(module, Snapshot):
        return plain(module._copy.model)
    module = original(module)
    return plain(module._orig_mod) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def replicate(model: nn.Module, device: str) -> tuple[nn.Module, dict[int, Any]]:
    """A copy in eval mode on `device`, and each of its parts by the id of the original."""
    copies: dict[int, Any] = {}
    _prepare(model, device, copies)
    replica = deepcopy(model, copies)
    replica.eval()
    return replica, copies


def _prepare(module: nn.Module, device: str, copies: dict[int, Any]) -> None:
    """Settle what `deepcopy` would copy at great cost, or not at all."""
    for value in tree_leaves(vars(module)):
        if id(value) in copies:
            continue
        if isinstance(value, Tensor):
            copies[id(value)] = _copy_tensor(value, device)
        elif not isinstance(value, nn.Module) and not _can_be_copied(value):
            copies[id(value)] = value
    for child in module.children():
        _prepare(plain(child), device, copies)
        if plain(child) is not child:
            copies[id(child)] = deepcopy(plain(child), copies)


def _copy_tensor(tensor: Any, device: str) -> Tensor:
    if is_lazy(tensor):
        kind: Any = type(tensor)
        return kind(tensor.requires_grad, device, tensor.dtype)
    is_weight = isinstance(tensor, nn.Parameter)
    # Counters and flags keep their values, since a forward often tests them.
    keeps_values = tensor.numel() == 1 and not is_weight
    place = "meta" if tensor.is_meta else "cpu" if keeps_values else device
    copy = tensor.detach().to(place, copy=True)
    return nn.Parameter(copy, tensor.requires_grad) if is_weight else copy


def _can_be_copied(value: Any) -> bool:
    """Locks, open files and Python's modules cannot."""
    if callable(value) or isinstance(value, torch.ScriptObject):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return False
    return True
