"""Classifying image files with a trained run."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from convpool.training import checkpoints, pixels, runs
from convpool.training.data import to_floats


class Classifier:
    """The model of a run, behind the preprocessing that its training images went through."""

    def __init__(self, run: Path, device: torch.device | str = "cpu") -> None:
        checkpoint = checkpoints.load(runs.find_model(run))
        self.classes = checkpoint.record.classes
        self.preprocessing = checkpoint.record.preprocessing
        self.model = checkpoint.model().to(device)
        self.device = device

    def read(self, path: Path, invert: bool = False) -> torch.Tensor:
        """One file as the model sees it, (C, H, W)."""
        return self._as_input(pixels.read(path, self.preprocessing), invert)

    def _as_input(self, image: np.ndarray, invert: bool) -> torch.Tensor:
        levels = torch.from_numpy(image).to(self.device)
        return to_floats(255 - levels if invert else levels)

    def classify(
        self, paths: Sequence[Path], invert: bool = False
    ) -> Iterator[list[tuple[str, float]] | ValueError]:
        """For each file, yield every class and its probability, likeliest first, or the problem.

        Images go through one by one, so that an answer never depends on the other files given.
        """
        images = pixels.read_all(partial(pixels.read, form=self.preprocessing), paths)
        for path, image in zip(paths, images, strict=True):
            if isinstance(image, ValueError):
                yield image
                continue
            with torch.no_grad():
                [scores] = self.model(self._as_input(image, invert)[None])
            if not scores.isfinite().all():  # finite weights may still be large enough to overflow
                yield ValueError(f"cannot classify {path}: the model's scores are not finite")
                continue
            ranked = zip(self.classes, scores.softmax(dim=0).tolist(), strict=True)
            yield sorted(ranked, key=lambda pair: -pair[1])
