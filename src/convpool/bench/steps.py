"""The body of a user's training loop, on one batch, with plain SGD."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from convpool.bench.networks import NOISE_CHANNELS

LEARNING_RATE = 1e-3

Wrapper = Callable[[nn.Module], nn.Module]


def float_tensors(output: Any) -> list[Tensor]:
    """Those that a model returned, however deep in tuples, lists and dicts."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else []
    return [tensor for part in parts for tensor in float_tensors(part)]


class TrainingStep:
    """Forward, loss, backward and the optimiser. `wrap` is `accelerate`, on our side."""

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor], wrap: Wrapper) -> None:
        self.model, self.inputs = wrap(model), inputs
        self.optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def __call__(self) -> list[Tensor]:
        self.optimizer.zero_grad()
        outputs = float_tensors(self.model(*self.inputs))
        torch.stack([_loss(output) for output in outputs]).sum().backward()
        self.optimizer.step()
        return outputs


def _loss(output: Tensor) -> Tensor:
    """Cross-entropy for a vector of scores, and the mean square for anything else."""
    if output.dim() == 2:
        return F.cross_entropy(output, torch.arange(len(output)) % output.shape[1])
    return output.square().mean()


class AdversarialStep:
    """The discriminator learns from real and made images, and then the generator from it."""

    def __init__(self, model: Any, inputs: Sequence[Tensor], wrap: Wrapper) -> None:
        self.generator, self.discriminator = wrap(model.generator), wrap(model.discriminator)
        [self.real] = inputs
        shape = len(self.real), NOISE_CHANNELS, 1, 1
        self.noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.real)
        self.generator_optimizer = torch.optim.SGD(model.generator.parameters(), LEARNING_RATE)
        self.discriminator_optimizer = torch.optim.SGD(
            model.discriminator.parameters(), LEARNING_RATE
        )

    def __call__(self) -> list[Tensor]:
        made = self.generator(self.noise)
        self.discriminator_optimizer.zero_grad()
        verdicts = [self._judge(self.real, is_real=True), self._judge(made.detach(), is_real=False)]
        self.discriminator_optimizer.step()
        self.generator_optimizer.zero_grad()
        self._judge(made, is_real=True)
        self.generator_optimizer.step()
        return [made, torch.cat(verdicts)]

    def _judge(self, images: Tensor, is_real: bool) -> Tensor:
        scores = self.discriminator(images)
        F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real)).backward()
        return scores
