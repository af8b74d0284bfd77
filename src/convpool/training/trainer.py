"""The training loop: minibatch stochastic gradient descent on the cross-entropy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from convpool.training.data import Dataset, Examples


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the textbook's for LeNet."""

    epochs: int = 10
    lr: float = 0.9
    batch_size: int = 256
    seed: int = 0

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise ValueError(f"the number of epochs must be at least 1, not {self.epochs}")
        if not 0 < self.lr <= torch.finfo(torch.float32).max:
            raise ValueError(f"the learning rate must be a positive float32, not {self.lr}")
        if self.batch_size < 1:
            raise ValueError(f"the batch size must be at least 1, not {self.batch_size}")
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"the seed must be from 0 to {2**64 - 1}, not {self.seed}")


@dataclass(frozen=True)
class Epoch:
    """What one pass over the data achieved.

    The training figures are averages over the pass, taken while the weights were changing.
    """

    train_loss: float
    train_acc: float
    test_acc: float
    train_seconds: float
    test_seconds: float


class Trainer:
    """Trains `model` in place, an epoch a call, and keeps the figures in `history`."""

    def __init__(
        self, model: torch.nn.Module, data: Dataset, recipe: Recipe, device: torch.device
    ) -> None:
        self.model = model.to(device)
        self.recipe = recipe
        self.device = device
        self.classes = data.classes
        self.train, self.test = data.train.to(device), data.test.to(device)
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.shuffler = torch.Generator().manual_seed(recipe.seed)
        self.history: list[Epoch] = []

    def run_epoch(self, on_batch: Callable[[int], None] = lambda size: None) -> Epoch:
        """Learn from every training example once, in a new random order, and then test."""
        start = perf_counter()
        self.model.train()
        order = torch.randperm(len(self.train), generator=self.shuffler)
        train_loss, train_acc = self._sweep(self.train, order, self.step, on_batch)
        trained = perf_counter()
        if not math.isfinite(train_loss):
            raise ValueError(
                f"the loss became {train_loss} in epoch {len(self.history) + 1}: "
                f"try a learning rate below {self.recipe.lr:g}"
            )
        self.model.eval()
        _, test_acc = self._sweep(self.test, torch.arange(len(self.test)), self._predict, on_batch)
        epoch = Epoch(train_loss, train_acc, test_acc, trained - start, perf_counter() - trained)
        self.history.append(epoch)
        return epoch

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Move the weights down one batch's gradient; return the scores from before the move."""
        scores = self.model(images)
        gradients = torch.autograd.grad(cross_entropy(scores, labels), self.parameters)
        # Written out because torch.optim imports PyTorch's compiler, which takes over a second.
        with torch.no_grad():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=self.recipe.lr)
        return scores.detach()

    @torch.no_grad()
    def _predict(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.model(images)

    def _sweep(
        self,
        examples: Examples,
        order: Tensor,
        score: Callable[[Tensor, Tensor], Tensor],
        on_batch: Callable[[int], None],
    ) -> tuple[float, float]:
        """Score the examples batch by batch; return the mean loss and the accuracy.

        Both are computed once, at the end: a step stays short and never waits for a GPU.
        """
        order = order.to(self.device)
        size = min(self.recipe.batch_size, len(order))
        scores = torch.empty(len(order), self.classes, device=self.device)
        for indices, batch_scores in zip(order.split(size), scores.split(size), strict=True):
            batch_scores.copy_(score(*examples.batch(indices)))
            on_batch(len(indices))
        labels = examples.labels[order]
        correct = int((scores.argmax(dim=1) == labels).sum())
        return float(cross_entropy(scores, labels)), correct / len(labels)

    def summary(self) -> dict[str, float]:
        """Return the last epoch's results and the whole run's speed."""
        last = self.history[-1]
        train_seconds = sum(epoch.train_seconds for epoch in self.history)
        return {
            "train_loss": last.train_loss,
            "train_acc": last.train_acc,
            "test_acc": last.test_acc,
            "examples_per_s": len(self.history) * len(self.train) / train_seconds,
            "seconds": train_seconds + sum(epoch.test_seconds for epoch in self.history),
            "parameters": self.parameter_count,
        }

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)
