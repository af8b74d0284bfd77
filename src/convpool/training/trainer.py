"""The training loop: minibatch gradient descent on the cross-entropy."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from convpool.training.data import Dataset
from convpool.training.optimiser import Optimiser
from convpool.training.recipes import Recipe
from convpool.training.replay import Replay
from convpool.training.team import ALONE, Team

# Figures are added up once in so many steps, so that a step stays short.
STRETCH = 64
MOST_SCORES = 2**22  # that wait to be added up, which shortens a stretch of very many classes
# Batch norm's running statistics keep 90% of their value at each step, so they need this many
# steps to forget where they stood.
SETTLING_STEPS = 40

OnBatch = Callable[[int], None]


class Diverged(ValueError):
    """The loss or the weights are no longer finite."""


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

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or self.train_seconds <= 0:
            raise ValueError(f"an epoch has finite figures and takes some time, unlike {self}")


@dataclass(frozen=True)
class Guesses:
    """For each test image, the most probable class and its probability."""

    classes: Tensor
    probabilities: Tensor


class Trainer:
    """Trains `model` in place, an epoch a call, and keeps the figures in `history`.

    The members of a team split each batch between them, so a recipe means the same for any team.
    With `graph`, a lone process on CUDA replays its full batches as a CUDA graph.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        data: Dataset,
        recipe: Recipe,
        device: torch.device,
        team: Team = ALONE,
        graph: bool = False,
    ) -> None:
        self.model = model.to(device)
        self.recipe, self.device, self.team = recipe, device, team
        self.train, self.test = data.train.to(device), data.test.to(device)
        self.classes = len(data.classes)
        self.batch_size = min(recipe.batch_size, len(self.train))
        self.steps_an_epoch = recipe.steps_an_epoch(len(self.train))
        steps = recipe.epochs * self.steps_an_epoch
        self.optimiser = Optimiser(model.named_parameters(), recipe, steps)
        self.shuffler = torch.Generator().manual_seed(recipe.seed)
        self.history: list[Epoch] = []
        self._learner = self.model if team.size == 1 else self._replicate()
        self._replay = Replay(self._passes, self.batch_size, device) if graph else None

    def skip(self, history: Sequence[Epoch]) -> None:
        """Move the shuffling and the schedule past epochs that an earlier process ran."""
        for _ in history:
            self._shuffle()
        self.optimiser.taken += len(history) * self.steps_an_epoch
        self.history += history

    def run_epoch(self, on_batch: OnBatch = lambda size: None) -> Epoch:
        """Learn from every training example once, in a new random order, and then test."""
        start = perf_counter()
        self.model.train()
        order = self._shuffle().to(self.device)
        steps = min(STRETCH, math.ceil(MOST_SCORES / (self.batch_size * self.classes)))
        stretches = order.split(steps * self.batch_size)
        totals = torch.stack([self._learn(stretch, on_batch) for stretch in stretches])
        # Only here does the host wait for a GPU.
        loss, accuracy = (self.team.total(totals.cpu().double().sum(dim=0)) / len(order)).tolist()
        self._check_loss(loss)
        self._settle_statistics(order)
        trained = perf_counter()
        guesses = self.guess(on_batch)
        self._check_finite("weights", self.model.state_dict().values())
        self._check_finite("optimiser's averages", self.optimiser.state.values())
        self._check_finite("test scores", [guesses.probabilities])
        correct = int((guesses.classes == self.test.labels.cpu()).sum())
        seconds = trained - start, perf_counter() - trained
        self.history.append(Epoch(loss, accuracy, correct / len(self.test), *seconds))
        return self.history[-1]

    def step(self, images: Tensor, labels: Tensor, weight: float = 1) -> Tensor:
        """Move the weights down one batch's gradient; return the scores from before the move."""
        scores = self._learner(images)
        loss = self._loss(scores, labels)
        (loss if weight == 1 else weight * loss).backward()
        self.optimiser.step()
        return scores.detach()

    @torch.no_grad()
    def guess(self, on_batch: OnBatch = lambda size: None) -> Guesses:
        """Classify the test images."""
        self.model.eval()
        count = len(self.test)
        classes = torch.zeros(count, dtype=torch.int64, device=self.device)
        probabilities = torch.zeros(count, device=self.device)
        for batch in torch.arange(count, device=self.device).split(self.batch_size):
            if len(mine := self.team.share_of(batch)):
                images, _ = self.test.batch(mine)
                probabilities[mine], classes[mine] = self.model(images).softmax(dim=1).max(dim=1)
            on_batch(len(batch))
        return Guesses(self.team.total(classes.cpu()), self.team.total(probabilities.cpu()))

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
        return sum(parameter.numel() for parameter in self.optimiser.parameters)

    def _shuffle(self) -> Tensor:
        return torch.randperm(len(self.train), generator=self.shuffler)

    def _learn(self, stretch: Tensor, on_batch: OnBatch) -> Tensor:
        """Take a step for each batch; return the summed loss and the number of right answers."""
        batches = stretch.split(self.batch_size)
        shares = [self.team.share_of(batch) for batch in batches]
        labels = self.train.labels[torch.cat(shares)]
        # No tensor outlives its step. Small ones that did would split up the heap, and each step
        # would then fetch fresh pages from the system for its large ones.
        scores = torch.empty(len(labels), self.classes, device=self.device)
        places = scores.split([share.numel() for share in shares])
        for batch, share, place in zip(batches, shares, places, strict=True):
            place.copy_(self._step_on_share(batch, share))
            on_batch(batch.numel())
        loss = cross_entropy(scores, labels, reduction="sum")
        if loss.is_cpu and self.team.size == 1:  # looking costs nothing, so stop early
            self._check_loss(float(loss))
        return torch.stack([loss, (scores.argmax(dim=1) == labels).sum().float()])

    def _loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(scores, labels, label_smoothing=self.recipe.label_smoothing)

    def _passes(self, batch: Tensor) -> tuple[Tensor, ...]:
        images, labels = self.train.batch(batch)
        scores = self.model(images)
        parameters = self.optimiser.parameters
        gradients = torch.autograd.grad(self._loss(scores, labels), parameters)
        # The optimiser's kernel needs each gradient laid out as its parameter is.
        pairs = zip(parameters, gradients, strict=True)
        alike = [g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for p, g in pairs]
        return scores.detach(), *alike

    def _step_on_share(self, batch: Tensor, share: Tensor) -> Tensor:
        if self._replay and batch.numel() == self.batch_size:
            scores, *gradients = self._replay(batch)
            self.optimiser.step(gradients)  # outside the graph, since its rates change
            return scores
        count = share.numel()
        # Gradients are averaged over members, whose shares of a batch may differ in size. One
        # with no share must still take part, so it borrows an example and gives it no weight.
        images, labels = self.train.batch(share if count else batch[:1])
        scores = self.step(images, labels, weight=count * self.team.size / batch.numel())
        return scores if count else scores[:0]

    def _settle_statistics(self, order: Tensor) -> None:
        """Make batch norm's statistics fit the present weights, and agree across the team."""
        if self.steps_an_epoch < SETTLING_STEPS:
            batches = order.tensor_split(self.steps_an_epoch)
            update_bn((self.train.batch(batch) for batch in batches), self.model)
        for buffer in self.model.buffers():
            buffer.copy_(self.team.leaders(buffer.cpu()))

    def _replicate(self) -> torch.nn.Module:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
        replica = DistributedDataParallel(self.model).eval()
        # After its first step DDP rearranges the gradients, which changes the order of their sums.
        # Taking that step idly lets a resumed run round exactly as an unbroken one does.
        images, _ = self.train.batch(torch.zeros(1, dtype=torch.int64, device=self.device))
        replica(images).sum().backward()
        self.optimiser.clear_gradients()
        return replica.train()

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._divergence(f"the loss became {loss}")

    def _check_finite(self, name: str, tensors: Iterable[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise self._divergence(f"the {name} stopped being finite")

    def _divergence(self, symptom: str) -> Diverged:
        epoch, rate = len(self.history) + 1, self.recipe.lr
        return Diverged(f"{symptom} in epoch {epoch}: try a learning rate below {rate:g}")
