"""Running a planned network on memory."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convpool import cpu
from convpool.geometry import GeometryError
from convpool.geometry.network import Conv, Network
from convpool.geometry.network_shapes import Fitted, fit_network
from convpool.ops.launch import Layouts, bind, describe, examples, layouts_of
from convpool.ops.passes import Tensors, empty, is_channels_last

CACHE_LINE = 64
MOST_SPARE_MEMOS = 64


class Launcher:
    """A network, planned for inputs of some layouts."""

    def __init__(
        self, fitted: Fitted, inputs: Tensors, learning: Sequence[bool], *frozen: Any
    ) -> None:
        outputs = _example_outputs(fitted, [*inputs, *(frozen[0] if frozen else ())])
        self.network, self._inputs = fitted.network, inputs
        self.plan = cpu.NetworkPlan(fitted, inputs, outputs, learning, *frozen)
        self._forward = bind(self.plan.forward, [self._example_memo(), *inputs], outputs)
        self._saved_layouts = describe(
            [self._example_memo(), *(inputs[i] for i in self.plan.saved_inputs)]
        )
        self._backwards: dict[Layouts, Any] = {}
        self._planning = threading.Lock()
        weakref.finalize(self, _spare_memos.clear)

    def forward(self, tensors: Tensors) -> tuple[Tensor | None, Tensors]:
        """What the backward pass will need, and the outputs."""
        memo = _memo(self.plan.memo_bytes, self) if self.plan.memo_bytes else None
        return memo, self._forward([memo, *tensors])

    def backward(
        self, memo: Tensor | None, saved: Tensors, gradients: Tensors, layouts: Layouts
    ) -> Tensors:
        """The gradient of each input. Only those in `plan.saved_inputs` are read from `saved`."""
        if layouts not in self._backwards:
            with self._planning:
                self._backwards[layouts] = self._plan_backward(examples(layouts))
        launch, owners = self._backwards[layouts]
        results: list[Any] = [None] * len(saved)
        for value, result in zip(owners, launch([memo, *saved, *gradients]), strict=True):
            results[value] = result if results[value] is None else results[value] + result
        return results

    def matches(self, memo: Tensor | None, saved: Tensors) -> bool:
        """Hooks on saved tensors may hand back other memory, in any layout."""
        return layouts_of([memo, *saved]) == self._saved_layouts

    def _plan_backward(self, gradients: Tensors) -> Any:
        like_inputs = [empty(t, t.shape, is_channels_last(t)) for t in self._inputs]
        program, owners = self.plan.backward(gradients, like_inputs)
        saved = [t if i in self.plan.saved_inputs else None for i, t in enumerate(self._inputs)]
        inputs = [self._example_memo(), *saved, *gradients]
        return bind(program, inputs, [like_inputs[value] for value in owners]), owners

    def _example_memo(self) -> Tensor | None:
        size = self.plan.memo_bytes
        return torch.empty(size, dtype=torch.uint8, device="meta") if size else None


def plan(
    network: Network,
    layouts: Layouts,
    learning: Sequence[bool] = (),
    constants: Sequence[Tensor] = (),
    prepared: dict[Hashable, Any] | None = None,
) -> Launcher | None:
    """None if this is a call for the interpreter, which also raises the errors of a wrong one."""
    inputs = examples(layouts)
    tensors = [*inputs, *constants]
    if any(t is None or t.dtype != torch.float32 or t.dim() not in (1, 2, 4) for t in tensors):
        return None
    try:
        fitted = fit_network(network, [tensor.shape for tensor in tensors])
    except (GeometryError, ValueError, TypeError):
        return None
    if any(getattr(layer, "algorithm", "auto") not in cpu.ALGORITHMS for layer, _ in network.nodes):
        return None
    # A value too large for memory fails here, before a long planning.
    torch.empty(max(map(math.prod, fitted.shapes)), dtype=torch.float32, device="cpu")
    return Launcher(fitted, inputs, learning, constants, prepared)


def _example_outputs(fitted: Fitted, inputs: Tensors) -> Tensors:
    """In the memory format that PyTorch would give them."""
    channels_last = [is_channels_last(tensor) for tensor in inputs]
    for layer, operands in fitted.network.nodes:
        deciding = operands[: 2 if isinstance(layer, Conv) else 1]
        channels_last.append(any(channels_last[value] for value in deciding if value is not None))
    like = torch.empty(0, dtype=torch.float32, device="meta")
    shapes = fitted.shapes
    return [
        empty(like, shapes[v], channels_last[v] and len(shapes[v]) == 4)
        for v in fitted.network.outputs
    ]


# Fresh memory costs a page fault every 4 KiB, so the last few memos to be let go are used again.
_spare_memos: deque[np.ndarray] = deque(maxlen=MOST_SPARE_MEMOS)


def _memo(size: int, owner: Launcher) -> Tensor:
    memory = _take_spare(size)
    part = memory[-memory.ctypes.data % CACHE_LINE :][:size]
    weakref.finalize(part, _keep_spare, memory, weakref.ref(owner))
    return torch.from_numpy(part)


def _keep_spare(memory: np.ndarray, owner: "weakref.ref[Launcher]") -> None:
    if owner():
        _spare_memos.append(memory)


def _take_spare(size: int) -> np.ndarray:
    for _ in range(len(_spare_memos)):
        try:
            memory = _spare_memos.pop()
        except IndexError:  # another thread was quicker
            break
        if size + CACHE_LINE <= len(memory) <= 4 * size + CACHE_LINE:
            return memory
        _spare_memos.appendleft(memory)
    _spare_memos.clear()  # none fits, so the work has changed
    return np.empty(size + CACHE_LINE, np.uint8)
