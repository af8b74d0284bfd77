"""Runs a plan on tensors, so that autograd sees it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from convpool.internals import is_watched, unwatched_apply
from convpool.network.graph import Node
from convpool.network.plan import Network, NetworkPlan
from convpool.network.reference import interpret
from convpool.ops.autograd import Remembered, differentiate
from convpool.ops.launch import Launcher, Layouts, bind, describe, examples, layouts_of
from convpool.ops.passes import Tensors
from convpool.simd import CACHE_LINE


class Memos:
    """Fresh memory costs a page fault every 4 KiB, so memos that are let go are used again."""

    def __init__(self) -> None:
        self._spare: list[np.ndarray] = []
        self._lock = threading.RLock()  # the collector may hand one back at any moment

    def take(self, size: int) -> Tensor:
        with self._lock:
            fitting = [m for m in self._spare if size <= len(m) - CACHE_LINE <= 4 * size]
            memory = min(fitting, key=len) if fitting else np.empty(size + CACHE_LINE, np.uint8)
            # If none fits, the work has changed.
            self._spare = [other for other in self._spare if other is not memory] if fitting else []
        part = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        weakref.finalize(part, _give_back, weakref.ref(self), memory)
        return torch.from_numpy(part)


def _give_back(owner: weakref.ref[Memos], memory: np.ndarray) -> None:
    if memos := owner():
        with memos._lock:
            memos._spare.append(memory)


class Runnable:
    """Call it with tensors that are laid out as the network's inputs, to get its outputs."""

    def __init__(
        self,
        network: Network,
        learning: Collection[Node],
        prepared: dict[Hashable, Any],
        memos: Memos,
    ) -> None:
        plan = NetworkPlan(network, learning, prepared)
        self.description, self.nbytes = plan.forward.description, plan.forward.nbytes
        self.learns = any(plan.learns)
        if self.learns:  # otherwise the graph can go
            self.plan, self.network = plan, network
        self._memos, self._memo_bytes = memos, plan.memo_bytes
        self._inputs = [_example(node) for node in network.inputs]
        self._memo = (
            torch.empty(plan.memo_bytes, dtype=torch.uint8, device="meta")
            if plan.memo_bytes
            else None
        )
        self._saved_layouts = describe([self._memo, *(self._inputs[i] for i in plan.saved_inputs)])
        self._backwards: dict[Layouts, Any] = {}

        program, updated = plan.forward, [1 + network.inputs.index(x) for x in network.updates]

        def run(*addresses: int) -> None:
            program(*addresses, *[addresses[index] for index in updated])

        self._forward = bind(
            run if updated else program, [self._memo, *self._inputs], network.layouts
        )

    def __call__(self, tensors: Tensors) -> Tensors:
        return _record(self, *tensors) if self.learns else self._forward([None, *tensors])

    def forward(self, tensors: Tensors) -> tuple[Tensor | None, Tensors]:
        """What the backward pass will need, and the outputs."""
        memo = self._memos.take(self._memo_bytes) if self._memo_bytes else None
        return memo, self._forward([memo, *tensors])

    def backward(self, saved: Tensors, gradients: Tensors) -> Tensors | None:
        """Each input's gradient, if a program can find them. `saved` starts with the memo."""
        layouts = None if torch.is_grad_enabled() or is_watched() else layouts_of(gradients)
        # Hooks on saved tensors may hand back other memory, in any layout.
        if layouts is None or layouts_of(saved) != self._saved_layouts:
            return None
        if layouts not in self._backwards:
            self._backwards[layouts] = self._plan_backward(examples(layouts))
        if self._backwards[layouts] is None:
            return None
        launch, positions = self._backwards[layouts]
        inputs = self.spread(saved[1:], [None] * len(self._inputs))
        results: list[Any] = [None] * len(inputs)
        found = launch([saved[0], *inputs, *gradients])
        for position, result in zip(positions, found, strict=True):
            results[position] = result
        return results

    def spread(self, saved: Tensors, inputs: list[Any]) -> list[Any]:
        """Put the saved inputs in their places among all the inputs."""
        for position, tensor in zip(self.plan.saved_inputs, saved, strict=True):
            inputs[position] = tensor
        return inputs

    def _plan_backward(self, gradients: Tensors) -> tuple[Launcher, list[int]] | None:
        """What was saved suits the gradients of all outputs. It might not suit those of some."""
        program, results, reads = self.plan.backward(gradients)
        if not set(reads) <= set(self.plan.saved_inputs):
            return None
        inputs = [x if i in self.plan.saved_inputs else None for i, x in enumerate(self._inputs)]
        launch = bind(program, [self._memo, *inputs, *gradients], list(results.values()))
        return launch, list(results)

    def by_reference(self, *tensors: Tensor) -> Tensors:
        return interpret(self.network.outputs, dict(zip(self.network.inputs, tensors, strict=True)))


def _example(node: Any) -> Tensor:
    return torch.empty_strided(node.shape, node.kind.strides, dtype=torch.float32, device="meta")


class FusedNetwork(Function):
    @staticmethod
    def forward(ctx: Any, runnable: Runnable, *tensors: Tensor) -> Tensors:
        memo, outputs = runnable.forward(tensors)
        plan, ctx.runnable = runnable.plan, runnable
        ctx.save_for_backward(memo, *[tensors[position] for position in plan.saved_inputs])
        # The others serve second derivatives only, and until then changing them is no error.
        ctx.others = Remembered(runnable.spread([None] * len(plan.saved_inputs), list(tensors)))
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, plan.learns, strict=True)
        ctx.mark_non_differentiable(*[y for y, learns in pairs if not learns])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensors:
        runnable, saved = ctx.runnable, ctx.saved_tensors
        results = runnable.backward(saved, gradients)
        if results is None:
            tensors = runnable.spread(saved[1:], list(ctx.others.unchanged()))
            results = differentiate(runnable.by_reference, tensors, gradients)
        return None, *results


_record = unwatched_apply(FusedNetwork)
