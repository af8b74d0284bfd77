"""Reading a data set from a folder that has a subfolder of images for each class."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from convpool.models.twins import SMALLEST_SIDE
from convpool.training import pixels
from convpool.training.data import MAX_BYTES, Dataset, Examples, Preprocessing
from convpool.training.listing import Labelled, list_examples
from convpool.training.pixels import Preview, Size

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
    preview: Preview


def load(
    folder: Path,
    size: Size | None = None,
    validation: float | None = None,
    seed: int = 0,
    say: Callable[[str], None] = print,
    track: Tracker = lambda items, *, total: items,
    form: Preprocessing | None = None,
) -> Dataset:
    """Read every image. Unless the folder has its own split, hold out a share of each class.

    A resumed run gives its own `form`, of that `size`. Otherwise the training images decide it.
    """
    if validation is not None and not 0 < validation < 1:
        raise ValueError(f"--validation is a share between 0 and 1, such as 0.2, not {validation}")
    listing = list_examples(folder)
    if listing.test and validation is not None:
        raise ValueError(f"{folder} has its own held-out images: leave out --validation")
    for note in listing.notes:
        say(note)
    usual_channels, usual_size = _usual_shape(listing.train)
    channels, size = form.channels if form else usual_channels, size or usual_size
    _check_limits(folder, listing.train + listing.test, size, channels)
    preview = partial(pixels.preview, size=size, channels=channels)
    train, test = (_read(files, preview, say, track) for files in (listing.train, listing.test))
    classes = _classes(folder, train, test)
    if not test:
        train, test = _hold_out(train, validation or VALIDATION, seed, say)
    if not test:
        raise ValueError(f"no class in {folder} has two images, so none is left to test on")
    form = form or pixels.common_form([example.preview for example in train], size)
    train_set, test_set = (_stack(folder, each, classes, form, track) for each in (train, test))
    return Dataset(train_set, test_set, classes, form, str(folder))


def _usual_shape(files: Sequence[Labelled]) -> tuple[int, Size]:
    """The median channels and size of a few images, scaled down to one that trains quickly."""
    shapes = []
    for file in files[:: max(1, len(files) // SIZE_SAMPLES)]:
        with suppress(ValueError, OSError):  # it is named when all are read
            shapes.append(pixels.open_picture(file.path).planes.shape)
    shapes = shapes or [(3, LARGEST_DEFAULT_SIDE, LARGEST_DEFAULT_SIDE)]
    channels, *sides = map(median_low, zip(*shapes, strict=True))
    scale = min(1, LARGEST_DEFAULT_SIDE / max(sides))
    height, width = (max(SMALLEST_SIDE, round(side * scale)) for side in sides)
    return channels, (height, width)


def _check_limits(folder: Path, files: Sequence[Labelled], size: Size, channels: int) -> None:
    height, width = size
    if not SMALLEST_SIDE <= min(size) <= max(size) <= LARGEST_SIDE:
        raise ValueError(
            f"--image-size takes sides from {SMALLEST_SIDE} to {LARGEST_SIDE}, not {height}×{width}"
        )
    if (needed := len(files) * max(channels, 3) * height * width) > MAX_BYTES:
        raise ValueError(
            f"{len(files):,} images of {height}×{width} take {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES >> 30} GiB: choose a smaller --image-size"
        )
    if (classes := len({file.label for file in files})) > MOST_CLASSES:
        raise ValueError(f"{folder} has {classes:,} classes, and the limit is {MOST_CLASSES:,}")


def _read(
    files: Sequence[Labelled],
    preview: Callable[[Path], pixels.Preview],
    say: Callable[[str], None],
    track: Tracker,
) -> list[Decoded]:
    if not files:
        return []
    previews = pixels.read_all(preview, [file.path for file in files])
    results = list(track(previews, total=len(files)))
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
    folder: Path,
    examples: list[Decoded],
    classes: tuple[str, ...],
    form: Preprocessing,
    track: Tracker,
) -> Examples:
    images = _final_images(examples, form, track)
    numbers = {label: number for number, label in enumerate(classes)}
    labels = torch.tensor([numbers[example.file.label] for example in examples])
    files = tuple(str(example.file.path.relative_to(folder)) for example in examples)
    return Examples(torch.from_numpy(images), labels, files)


def _final_images(examples: list[Decoded], form: Preprocessing, track: Tracker) -> np.ndarray:
    """Deep images are read a second time, now that their black and white are known."""
    images = np.empty((len(examples), *form.shape), np.uint8)
    deep = {}
    for index, (file, preview) in enumerate(examples):
        if isinstance(preview.content, np.ndarray):
            images[index] = pixels.with_channels(preview.content, form)
        else:
            deep[index] = file.path
    results = pixels.read_all(partial(pixels.read, form=form), list(deep.values()))
    for index, result in zip(deep, track(results, total=len(deep)), strict=True):
        if isinstance(result, ValueError):  # the file has changed meanwhile
            raise result
        images[index] = result
    return images
