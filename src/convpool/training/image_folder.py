"""Reading a data set from a folder that has a subfolder of images for each class."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from convpool.models.twins import SMALLEST_SIDE
from convpool.training import pixels
from convpool.training.data import MAX_BYTES, Dataset, Examples, Preprocessing
from convpool.training.listing import Labelled, list_examples
from convpool.training.pixels import Size

VALIDATION = 0.2
LARGEST_SIDE = 1024
LARGEST_DEFAULT_SIDE = 64
MOST_CLASSES = 25_000
SIZE_SAMPLES = 15


class Tracker(Protocol):
    """Passes items through, and may show how many have gone by."""

    def __call__(self, items: Iterable[Any], /, *, total: int) -> Iterable[Any]: ...


class Decoded(NamedTuple):
    file: Labelled
    image: np.ndarray


def load(
    folder: Path,
    size: Size | None = None,
    validation: float | None = None,
    seed: int = 0,
    say: Callable[[str], None] = print,
    track: Tracker = lambda items, *, total: items,
) -> Dataset:
    """Read every image. Unless the folder has its own split, hold out a share of each class."""
    if validation is not None and not 0 < validation < 1:
        raise ValueError(f"--validation is a share between 0 and 1, such as 0.2, not {validation}")
    listing = list_examples(folder)
    if listing.test and validation is not None:
        raise ValueError(f"{folder} has its own held-out images: leave out --validation")
    for note in listing.notes:
        say(note)
    size = size or _usual_size(listing.train)
    _check_limits(folder, listing.train + listing.test, size)
    train, test = (_read(files, size, say, track) for files in (listing.train, listing.test))
    classes = _classes(folder, train, test)
    if not test:
        train, test = _hold_out(train, validation or VALIDATION, seed, say)
    if not test:
        raise ValueError(f"no class in {folder} has two images, so none is left to test on")
    form = pixels.common_form([example.image for example in train])
    train_set, test_set = (_stack(folder, examples, classes, form) for examples in (train, test))
    return Dataset(train_set, test_set, classes, form, str(folder))


def _usual_size(files: Sequence[Labelled]) -> Size:
    """The median size of a few images, scaled down to one that trains quickly."""
    sizes = []
    for file in files[:: max(1, len(files) // SIZE_SAMPLES)]:
        with suppress(ValueError, OSError):  # it is named when all are read
            sizes.append(pixels.read(file.path).shape[1:])
    sides = [median_low(side) for side in zip(*sizes or [(LARGEST_DEFAULT_SIDE,) * 2], strict=True)]
    scale = min(1, LARGEST_DEFAULT_SIDE / max(sides))
    height, width = (max(SMALLEST_SIDE, round(side * scale)) for side in sides)
    return height, width


def _check_limits(folder: Path, files: Sequence[Labelled], size: Size) -> None:
    height, width = size
    if not SMALLEST_SIDE <= min(size) <= max(size) <= LARGEST_SIDE:
        raise ValueError(
            f"--image-size takes sides from {SMALLEST_SIDE} to {LARGEST_SIDE}, not {height}×{width}"
        )
    if (needed := len(files) * 3 * height * width) > MAX_BYTES:
        raise ValueError(
            f"{len(files):,} colour images of {height}×{width} take {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES >> 30} GiB: choose a smaller --image-size"
        )
    if (classes := len({file.label for file in files})) > MOST_CLASSES:
        raise ValueError(f"{folder} has {classes:,} classes, and the limit is {MOST_CLASSES:,}")


def _read(
    files: Sequence[Labelled], size: Size, say: Callable[[str], None], track: Tracker
) -> list[Decoded]:
    if not files:
        return []
    results = list(track(pixels.read_all([file.path for file in files], size), total=len(files)))
    decoded = []
    for file, result in zip(files, results, strict=True):
        if isinstance(result, ValueError):
            say(f"Skipped an image: {result}")
        else:
            decoded.append(Decoded(file, result))
    return decoded


def _classes(folder: Path, train: list[Decoded], test: list[Decoded]) -> tuple[str, ...]:
    known, tested = ({example.file.label for example in examples} for examples in (train, test))
    if len(known) < 2:
        raise ValueError(f"fewer than two classes in {folder} have an image that can be read")
    if unknown := sorted(tested - known):
        raise ValueError(f"{folder} has held-out but no training images of: {', '.join(unknown)}")
    return tuple(sorted(known))


def _hold_out(
    examples: list[Decoded], share: float, seed: int, say: Callable[[str], None]
) -> tuple[list[Decoded], list[Decoded]]:
    """Split each class by itself, so that even a small one has images on both sides."""
    by_class = defaultdict(list)
    for example in examples:
        by_class[example.file.label].append(example)
    generator = torch.Generator().manual_seed(seed)
    train, test = [], []
    for label, members in by_class.items():
        if len(members) == 1:
            say(f"Class {label} has one image, so it is trained on but never tested")
        held = min(max(1, math.floor(share * len(members) + 0.5)), len(members) - 1)
        order = torch.randperm(len(members), generator=generator).tolist()
        test += [members[index] for index in sorted(order[:held])]
        train += [members[index] for index in sorted(order[held:])]
    return train, test


def _stack(
    folder: Path, examples: list[Decoded], classes: tuple[str, ...], form: Preprocessing
) -> Examples:
    images = np.empty((len(examples), *form.shape), np.uint8)
    for index, example in enumerate(examples):
        images[index] = pixels.to_bytes(example.image, form)
    numbers = {label: number for number, label in enumerate(classes)}
    labels = torch.tensor([numbers[example.file.label] for example in examples])
    files = tuple(str(example.file.path.relative_to(folder)) for example in examples)
    return Examples(torch.from_numpy(images), labels, files)
