"""A network as something to call: on its program where that applies, else on the interpreter."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from convpool.geometry.network import BatchNorm, Network, Node
from convpool.internals import is_watched, unwatched_apply
from convpool.ops.autograd import Remembered, differentiate
from convpool.ops.fused.interpreter import interpret
from convpool.ops.fused.launch import Launcher, plan
from convpool.ops.launch import Layouts, layouts_of
from convpool.ops.passes import Tensors

PLANS_PER_NETWORK = 32
INTERPRETED = "layer by layer: programs take float32 batches in CPU memory"


def _plain_layouts(tensors: Tensors) -> Layouts | None:
    """The layouts, unless something wants to see, or change, each operator."""
    return None if is_watched() or torch.is_autocast_enabled("cpu") else layouts_of(tensors)


class Fused:
    """A network, differentiable. It takes its inputs, parameters among them, and gives a tuple."""

    def __init__(self, network: Network) -> None:
        self.network = network
        # The planners read the thread count, so it is in the key.
        self._plan = lru_cache(PLANS_PER_NETWORK)(
            lambda layouts, learning, threads: plan(network, layouts, learning)
        )

    def __reduce__(self) -> Any:
        return Fused, (self.network,)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        launcher = self._launcher(tensors)
        if launcher is None:
            return interpret(self.network, tensors)
        if launcher.plan.learning:
            return _record(launcher, *tensors)  # type: ignore[no-any-return]
        return tuple(launcher.forward(tensors)[1])

    def describe(self, *tensors: Tensor) -> str:
        """The kernel that each step runs for such inputs."""
        launcher = self._launcher(tensors)
        return launcher.plan.forward.description if launcher else INTERPRETED

    def _launcher(self, tensors: Tensors) -> Launcher | None:
        layouts = _plain_layouts(tensors)
        if layouts is None:
            return None
        learning = tuple([t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
        return self._plan(layouts, learning, torch.get_num_threads())


class FusedNetwork(Function):
    @staticmethod
    def forward(ctx: Any, launcher: Launcher, *tensors: Tensor) -> Tensors:
        memo, outputs = launcher.forward(tensors)
        ctx.launcher, read = launcher, launcher.plan.saved_inputs
        ctx.save_for_backward(memo, *[tensors[value] for value in read])
        others: list[Any] = list(tensors)
        for value in read:
            others[value] = None
        ctx.others = Remembered(others)
        ctx.set_materialize_grads(False)
        learning, values = launcher.plan.learning, launcher.network.outputs
        ctx.mark_non_differentiable(
            *[y for y, v in zip(outputs, values, strict=True) if v not in learning]
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensors:
        launcher, (memo, *saved) = ctx.launcher, ctx.saved_tensors
        layouts = None if torch.is_grad_enabled() or is_watched() else layouts_of(gradients)
        again = layouts is None or not launcher.matches(memo, saved)
        tensors = list(ctx.others.unchanged()) if again else [None] * launcher.network.inputs
        for value, tensor in zip(launcher.plan.saved_inputs, saved, strict=True):
            tensors[value] = tensor
        if again:
            return None, *_differentiate(launcher.network, tensors, gradients)
        return None, *launcher.backward(memo, tensors, gradients, layouts)


_record = unwatched_apply(FusedNetwork)


def _differentiate(network: Network, tensors: Tensors, gradients: Tensors) -> Tensors:
    """The layers run once more, but must not update their running statistics again."""
    again = tuple(
        Node(
            layer,
            (*operands[:3], None, None)
            if isinstance(layer, BatchNorm) and layer.training
            else operands,
        )
        for layer, operands in network.nodes
    )
    layers = replace(network, nodes=again)
    return differentiate(lambda *inputs: interpret(layers, inputs), tensors, gradients)


class Frozen:
    """A network for inference. Its last inputs are `constants`, which are packed only once."""

    def __init__(self, network: Network, constants: Sequence[Tensor]) -> None:
        self.network = network
        self.constants = constants = [tensor.detach() for tensor in constants]
        prepared: dict[Hashable, Any] = {}
        usable = all(tensor.is_cpu and tensor.numel() for tensor in constants)
        self._plan = lru_cache(PLANS_PER_NETWORK)(
            lambda layouts, threads: (
                plan(network, layouts, (), constants, prepared) if usable else None
            )
        )

    def __reduce__(self) -> Any:
        return Frozen, (self.network, self.constants)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        launcher = self._launcher(tensors)
        if launcher is None:
            with torch.no_grad():
                return interpret(self.network, [*tensors, *self.constants])
        return tuple(launcher.forward(tensors)[1])

    def describe(self, *tensors: Tensor) -> str:
        """The kernel that each step runs for such inputs."""
        launcher = self._launcher(tensors)
        return launcher.plan.forward.description if launcher else INTERPRETED

    def _launcher(self, tensors: Tensors) -> Launcher | None:
        layouts = _plain_layouts(tensors)
        return None if layouts is None else self._plan(layouts, torch.get_num_threads())
