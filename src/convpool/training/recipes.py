"""How to train, and each model's defaults."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from convpool.models import ModelName
from convpool.training.data import Dataset

# What `suited_to` aims at.
FEWEST_STEPS = 300
STEPS_AN_EPOCH = 50
SMALLEST_BATCH = 16
MOST_EPOCHS = 30
MOST_PIXELS_A_BATCH = 2**20


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the textbook's for LeNet."""

    epochs: int = 10
    lr: float = 0.9
    batch_size: int = 256
    seed: int = 0
    optimiser: Literal["sgd", "adamw"] = "sgd"
    schedule: Literal["constant", "one-cycle"] = "constant"
    weight_decay: float = 0.0
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise ValueError(f"the number of epochs must be at least 1, not {self.epochs}")
        if not 0 < self.lr <= torch.finfo(torch.float32).max:
            raise ValueError(f"the learning rate must be a positive float32, not {self.lr}")
        if self.batch_size < 1:
            raise ValueError(f"the batch size must be at least 1, not {self.batch_size}")
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"the seed must be from 0 to {2**64 - 1}, not {self.seed}")
        if not (0 <= self.weight_decay < math.inf and 0 <= self.label_smoothing <= 1):
            raise ValueError(
                "the weight decay must be 0 or more and label smoothing from 0 to 1, "
                f"not {self.weight_decay} and {self.label_smoothing}"
            )

    def __str__(self) -> str:
        optimiser = {"sgd": "SGD", "adamw": "AdamW"}[self.optimiser]
        rate = {"constant": " at", "one-cycle": ", one cycle up to"}[self.schedule]
        return f"{optimiser}{rate} {self.lr:g}, batches of {self.batch_size}"

    def steps_an_epoch(self, examples: int) -> int:
        return -(-examples // self.batch_size)

    def suited_to(self, data: Dataset) -> "Recipe":
        """Give a small data set enough steps to learn in, and large images a smaller batch."""
        examples, (_, height, width) = len(data.train), data.preprocessing.shape
        size = min(self.batch_size, max(SMALLEST_BATCH, examples // STEPS_AN_EPOCH))
        size = min(size, max(1, MOST_PIXELS_A_BATCH // (height * width)))
        epochs = min(MOST_EPOCHS, math.ceil(FEWEST_STEPS * size / examples))
        return replace(self, batch_size=size, epochs=max(self.epochs, epochs))


_ADAMW = Recipe(optimiser="adamw", schedule="one-cycle", weight_decay=0.05, label_smoothing=0.1)

RECIPES: dict[ModelName, Recipe] = {
    "lenet": Recipe(),
    "lenet-relu": replace(_ADAMW, epochs=10, lr=1e-2, batch_size=256),
    "fast": replace(_ADAMW, epochs=5, lr=6e-3, batch_size=128),
}
