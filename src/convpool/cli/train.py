"""`convpool train`: LeNet on Fashion-MNIST, or on any data set in the same format."""

import json
import os
from itertools import count
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import torch
from rich.console import Console
from rich.progress import Progress
from typer import Option

from convpool.cli.terminal import say
from convpool.models import LENET_INPUT, Backend, lenet
from convpool.training import fashion_mnist, idx
from convpool.training.curves import save_curves
from convpool.training.data import Dataset
from convpool.training.devices import choose_device
from convpool.training.trainer import Recipe, Trainer


def train(
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A folder of IDX files, gzipped or not.",
            show_default="Fashion-MNIST, installed or downloaded",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where curves.png goes.", show_default="runs/1, runs/2..."),
    ] = None,
    epochs: Annotated[int, Option(help="Passes over the training images.")] = Recipe.epochs,
    lr: Annotated[float, Option(help="The learning rate.")] = Recipe.lr,
    batch_size: Annotated[int, Option(help="Images in each step.")] = Recipe.batch_size,
    seed: Annotated[int, Option(help="Fixes the first weights and the shuffling.")] = Recipe.seed,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:1, mps...", show_default="a GPU if there is one")
    ] = None,
    backend: Annotated[Backend, Option(help="Whose convolution and pooling to run.")] = "convpool",
    as_json: Annotated[bool, Option("--json", help="End with the results as JSON.")] = False,
) -> None:
    """Train LeNet on Fashion-MNIST and draw its learning curves."""
    recipe = Recipe(epochs, lr, batch_size, seed)
    chosen_device = choose_device(device)
    dataset = _load(data)
    curves = _make_folder(out) / "curves.png"

    torch.manual_seed(seed)
    trainer = Trainer(lenet(dataset.classes, backend=backend), dataset, recipe, chosen_device)
    _introduce(trainer, dataset, backend)
    try:
        for _ in range(epochs):
            _run_epoch(trainer)
    finally:  # a run that is stopped early keeps the curves it has earned
        if trainer.history:
            save_curves(trainer.history, curves, f"LeNet: SGD at {lr:g}, batches of {batch_size}")
            say(f"Curves: {curves}")

    summary = trainer.summary()
    say(
        f"Test accuracy {summary['test_acc']:.1%} after {summary['seconds']:.1f} s, "
        f"training at {summary['examples_per_s']:,.0f} examples/s"
    )
    if as_json:
        say(json.dumps(summary))


def _load(folder: Path | None) -> Dataset:
    dataset = idx.load(Path(expanduser(folder)) if folder else fashion_mnist.locate(say))
    if dataset.image_shape != LENET_INPUT:
        raise ValueError(
            f"LeNet takes images of shape {LENET_INPUT}, "
            f"but those in {dataset.source} are {dataset.image_shape}"
        )
    return dataset


def _make_folder(out: Path | None) -> Path:
    """Create the output folder now, so that a bad one costs no training time."""
    numbered = (Path("runs", str(number)) for number in count(1))
    folder = Path(expanduser(out)) if out else next(path for path in numbered if not path.exists())
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{folder} is not writable: choose another folder with --out")
    return folder


def _introduce(trainer: Trainer, dataset: Dataset, backend: Backend) -> None:
    ours = backend == "convpool" and trainer.device.type == "cpu"
    say(
        f"Data: {len(dataset.train):,} training and {len(dataset.test):,} test images "
        f"from {dataset.source}"
    )
    say(
        f"Model: LeNet, {trainer.parameter_count:,} parameters, on {trainer.device} "
        f"with {'convpool' if ours else 'PyTorch'}'s convolution and pooling"
    )
    say(
        f"Accuracy stays near {1 / dataset.classes:.0%} for the first epoch or so. "
        "That is expected: sigmoids start slowly."
    )


def _run_epoch(trainer: Trainer) -> None:
    """Show a progress bar for one epoch, and leave a line of results in its place."""
    total = str(trainer.recipe.epochs)
    name = f"Epoch {len(trainer.history) + 1:{len(total)}}/{total}"
    console = Console(stderr=True)
    # Each refresh takes the interpreter away from the training loop, so there are few.
    with Progress(
        console=console, transient=True, refresh_per_second=5, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task(name, total=len(trainer.train) + len(trainer.test))
        epoch = trainer.run_epoch(lambda size: progress.advance(bar, size))
    say(
        f"{name}  loss {epoch.train_loss:.3f}  train {epoch.train_acc:5.1%}  "
        f"test {epoch.test_acc:5.1%}  {len(trainer.train) / epoch.train_seconds:,.0f} examples/s"
    )
