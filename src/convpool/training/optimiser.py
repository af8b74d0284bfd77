"""Moving the weights: SGD or AdamW, at a constant rate or in one cycle.

These are PyTorch's own kernels, which update all parameters in one call. They are called directly
because `torch.optim` first imports PyTorch's compiler, which takes over a second.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from convpool import internals
from convpool.training.recipes import Recipe


def one_cycle(step: int, steps: int, peak: float) -> tuple[float, float]:
    """Return the learning rate and the momentum, as `torch.optim.lr_scheduler.OneCycleLR` would.

    The rate climbs for 30% of the steps and then falls to nearly zero; momentum does the opposite.
    """
    top = 0.3 * steps - 1
    if step < top:
        lowest, distance = peak / 25, (top - step) / top
    else:
        lowest, distance = peak / 250_000, (step - top) / (steps - 1 - top)
    height = (1 + math.cos(math.pi * distance)) / 2
    return lowest + height * (peak - lowest), 0.95 - 0.1 * height


def is_possible(state: Mapping[str, Tensor]) -> bool:
    """Whether AdamW could have reached `state`: each mean gradient must suit its mean square.

    With our rates of decay, the Cauchy–Schwarz inequality puts mean² / square below 240.
    """
    for name, mean in state.items():
        square = state.get(name.replace("exp_avg.", "exp_avg_sq.", 1))
        if name.startswith("exp_avg.") and square is not None and square.shape == mean.shape:
            bound = 1000 * square.double() + 1e-30  # squares of tiny gradients round to zero
            if (square < 0).any() or (mean.double() ** 2 > bound).any():
                return False
    return True


class Optimiser:
    """Takes `steps` steps in all. To continue from step `taken`, restore that and `state`."""

    def __init__(
        self, parameters: Iterable[tuple[str, Tensor]], recipe: Recipe, steps: int
    ) -> None:
        trained = {name: tensor for name, tensor in parameters if tensor.requires_grad}
        self.parameters = list(trained.values())
        self.recipe, self.steps, self.taken = recipe, steps, 0
        # AdamW's running means of each gradient and of its square.
        self._means, self._squares = (
            [torch.zeros_like(tensor) for tensor in self.parameters if recipe.optimiser == "adamw"]
            for _ in range(2)
        )
        self._count = torch.zeros((), device=self.parameters[0].device)
        self.state = {
            f"{kind}.{name}": tensor
            for kind, tensors in (("exp_avg", self._means), ("exp_avg_sq", self._squares))
            for name, tensor in zip(trained, tensors, strict=False)
        }

    def step(self, gradients: list[Tensor] | None = None) -> None:
        """Follow these gradients or else the parameters' own, and clear those."""
        rate, momentum = self.recipe.lr, 0.9
        if self.recipe.schedule == "one-cycle":
            rate, momentum = one_cycle(self.taken, self.steps, self.recipe.lr)
        self.taken += 1
        gradients = gradients or [
            gradient for p in self.parameters if (gradient := p.grad) is not None
        ]
        with torch.no_grad():
            if self.recipe.optimiser == "adamw":
                self._adamw(gradients, rate, momentum)
            else:
                self._sgd(gradients, rate)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _sgd(self, gradients: list[Tensor], rate: float) -> None:
        if self.recipe.weight_decay:
            internals.scale_all(self.parameters, 1 - rate * self.recipe.weight_decay)
        internals.add_all(self.parameters, gradients, alpha=-rate)

    def _adamw(self, gradients: list[Tensor], rate: float, momentum: float) -> None:
        internals.adamw_all(
            self.parameters,
            gradients,
            self._means,
            self._squares,
            [],
            [self._count.fill_(self.taken)] * len(gradients),
            lr=rate,
            beta1=momentum,
            beta2=0.999,
            weight_decay=self.recipe.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
