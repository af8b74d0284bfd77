"""Inference snapshots: a private copy of a model, captured with its weights as constants."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Number
from textwrap import indent
from typing import Any, Self

import torch
from torch import Tensor, nn

from convpool.capture import obstacles
from convpool.capture.captures import BRANCHES, Arguments, CaptureError, Keywords
from convpool.capture.constants import FrozenCapturer, address, changing, on_copies
from convpool.capture.lowering import Part
from convpool.capture.report import contents, operator_name, report
from convpool.capture.runner import Runner
from convpool.capture.twins import original
from convpool.internals import tree_leaves, tree_map_only, version
from convpool.printing import printable

_PLAIN = type(None), Number, str, Enum, torch.dtype, torch.device


def freeze(model: nn.Module, example: Any = (), **keywords: Any) -> "Snapshot":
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
    snapshot._copy.check_gain()
    return snapshot


def _takes_keywords(model: nn.Module, example: Mapping[str, Any]) -> bool:
    """If not, the mapping is itself the model's one argument."""
    try:
        inspect.signature(model.forward).bind_partial(**example)
    except TypeError:
        return False
    return True


class Snapshot(nn.Module):
    """A model for inference alone. It takes the model's arguments and returns its results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = False
        # In a helper, the copy is out of reach of `parameters`, `train` and `load_state_dict`.
        self._copy = _Copy(_private_copy(original(model)))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # While any thread exports, nn.Module.__call__ is the tracer's.
        return self._call_impl(*arguments, **keywords)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            if torch.compiler.is_dynamo_compiling():  # it wants the layers
                return self._copy.model(*arguments, **keywords)
            return self._copy.call(arguments, keywords)

    def describe(self, *arguments: Any, **keywords: Any) -> str:
        """What such a call runs: each network's kernels, and the operators left to PyTorch."""
        self.forward(*arguments, **keywords)
        copy = self._copy
        lines = contents if copy.is_whole() else report
        return printable("\n".join(lines(copy.root, copy.runner, "", _kernels)))

    def __getattr__(self, name: str) -> Any:
        """`config`, `device` and the like are the model's. Its layers and weights stay private."""
        if name.startswith("__") or "_copy" not in vars(self) or name in self._modules:
            return super().__getattr__(name)
        model = self._copy.model
        if name in model._modules or name in model._parameters or name in model._buffers:
            raise AttributeError(f"a snapshot keeps {name!r} to itself: ask the model for it")
        return getattr(model, name)

    def train(self, mode: bool = True) -> Self:
        return self  # a larger model that holds a snapshot can still be trained

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `double` and their kin convert the copy, and the next call captures it anew."""
        model = self._copy.model
        if any(fn(tensor) is not tensor for tensor in (*model.parameters(), *model.buffers())):
            self._copy = _Copy(model._apply(fn))
        return self

    def extra_repr(self) -> str:
        return type(self._copy.model).__name__


class _Copy:
    """Runs a snapshot's model so that the caller and the model share no tensor."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.capturer = model, FrozenCapturer(model)
        self.runner = Runner(self.capturer, is_root=True)
        is_plain = type(model).__call__ is nn.Module.__call__ and "forward" not in vars(model)
        self.root = model if is_plain and not obstacles.in_calling(model) else _Caller(model)
        self._buffers = [
            (f"{path}.{name}".lstrip("."), module._buffers, name, buffer, version(buffer))
            for path, module in model.named_modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, (self.model,)

    def call(self, args: Arguments, kwargs: Keywords) -> Any:
        given = _tensors(args, kwargs)
        way = self.runner.choose(self.root, args, kwargs)
        if way.capture:
            result = way.run(self.root, args, kwargs)
        else:
            result = on_copies(way.run, self.root, args, kwargs)
            self._check_buffers()
        if way.reason == obstacles.WATCHED:
            return result  # such tensors may have no storage to compare
        return self._unshared(result, given)

    def _unshared(self, result: Any, given: list[Tensor]) -> Any:
        inputs = list(map(address, given))

        def is_shared(value: Any) -> bool:
            if not isinstance(value, Tensor):
                return False
            if (place := address(value)) in self.capturer.stale:
                raise changing(self.capturer.stale[place])
            return place in inputs or place in self.capturer.storages

        if isinstance(result, Tensor):
            return result.clone() if is_shared(result) else result
        if not any(is_shared(leaf) or is_dataclass(leaf) for leaf in tree_leaves(result)):
            return result
        result = tree_map_only(is_shared, Tensor.clone, result)
        for record in filter(is_dataclass, tree_leaves(result)):  # pytrees do not open these
            for field in fields(record):
                value = self._unshared(getattr(record, field.name), given)
                object.__setattr__(record, field.name, value)  # even if it is frozen
        return result

    def _check_buffers(self) -> None:
        for path, buffers, name, buffer, first_version in self._buffers:
            if buffers.get(name) is not buffer or version(buffer) != first_version:
                raise changing(path)

    def is_whole(self) -> bool:
        return bool(self.runner.latest and self.runner.latest.capture)

    def check_gain(self) -> None:
        """A snapshot in which nothing can ever be captured would only seem to be one."""
        for refusal in self.runner.refusals.values():
            if str(refusal) == BRANCHES and not self.runner.has_captured():
                raise CaptureError(
                    f"cannot freeze {type(self.model).__name__}: what it does depends on the "
                    f"values in a tensor, at {refusal.place}\n"
                    "It has no layers to freeze one by one."
                )


def _tensors(args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The tensors of a call, once it is known to be one that a snapshot takes."""
    leaves = [*args, *kwargs.values()]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        leaves = tree_leaves(leaves)
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if leaf.layout is not torch.strided or leaf.is_nested:
                raise TypeError("a frozen model takes dense tensors, not sparse or nested ones")
        elif not isinstance(leaf, _PLAIN):
            raise TypeError(
                "a frozen model takes tensors, numbers, strings and None, alone or in tuples, "
                f"lists and dicts, but got {type(leaf).__name__}"
            )
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _kernels(part: Part, path: str) -> Iterator[str]:
    if part.how == "fused":
        yield f"fused: {len(part.nodes)} layers"
        yield from indent(part.kernels, "  ").splitlines()
    else:
        yield from (f"{part.how}: {operator_name(node)}" for node in part.nodes)
        yield from indent(part.reason, "  ").splitlines()


def _private_copy(model: nn.Module) -> nn.Module:
    for name, module in model.named_modules():
        where = name or type(model).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{where} is TorchScript: freeze the model that it was made from")
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise CaptureError(f"the lazy layer {where} has no weights yet: call the model first")
    # deepcopy refuses a tensor with a history, such as weight_norm leaves or a hook has saved.
    held = (attribute for module in model.modules() for attribute in vars(module).values())
    with torch.inference_mode(False):
        detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor)}
        try:
            copy = deepcopy(model, detached)
        except (TypeError, RuntimeError) as error:
            raise CaptureError(f"cannot copy {type(model).__name__}: {error}") from error
        for module in copy.modules():  # the accelerated parts are to be frozen like the rest
            module._modules.update({name: original(m) for name, m in module._modules.items()})
        copy.eval()
        copy.requires_grad_(False)
    return copy


class _Caller(nn.Module):
    """A runner calls its class's forward, so a model whose call does more is made a submodule."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.model(*arguments, **keywords)
