"""`convpool train`: a small network on Fashion-MNIST, on IDX files or on folders of images."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Exit, Option

from convpool.cli.terminal import quoted, say
from convpool.models import Backend, ModelName
from convpool.training import runs
from convpool.training.devices import choose_device
from convpool.training.job import Job, Workshop
from convpool.training.options import Options
from convpool.training.pixels import Size
from convpool.training.team import Team, TeammateFailed, assemble
from convpool.training.trainer import Diverged


def _option(help: str, default: str, **options: Any) -> Any:
    return Option(help=help, show_default=default, **options)


def train(
    run: Annotated[Path | None, Argument(hidden=True, metavar="")] = None,
    data: Annotated[
        Path | None,
        _option("A subfolder of images a class, or IDX files.", "Fashion-MNIST", metavar="DIR"),
    ] = None,
    model: Annotated[ModelName | None, _option("The network.", "lenet; fast for images")] = None,
    out: Annotated[
        Path | None, _option("Where checkpoints and pictures go.", "runs/1, runs/2", metavar="DIR")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run named next or by --out, or the last one.")
    ] = False,
    epochs: Annotated[int | None, _option("Passes over the images.", "10; fast: 5")] = None,
    lr: Annotated[float | None, _option("The highest learning rate.", "the model's")] = None,
    batch_size: Annotated[int | None, _option("Images in each step.", "256; fast: 128")] = None,
    seed: Annotated[int | None, _option("Fixes the weights, the order and the split.", "0")] = None,
    image_size: Annotated[
        str | None, _option("Resize images: 96, or 48x96.", "their own, up to 64", metavar="HxW")
    ] = None,
    validation: Annotated[float | None, _option("The share of images held out.", "0.2")] = None,
    device: Annotated[str | None, _option("cpu, cuda, cuda:1, mps...", "a GPU if any")] = None,
    backend: Annotated[Backend | None, _option("Whose layers to run.", "convpool")] = None,
    graph: Annotated[
        bool | None, _option("Replay each step as a CUDA graph.", "with --backend triton")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="End with the results as JSON.")] = False,
) -> None:
    """Train LeNet or a relative on Fashion-MNIST, or on your own images."""
    if run and (out or not resume):
        raise BadParameter(f"{run} needs --data, --out or --resume in front of it")
    size, folder = _parse_size(image_size), _expand(run or out)
    options = Options(_expand(data), model, epochs, lr, batch_size, seed, size, validation, backend)
    chosen_device = choose_device(device)
    with assemble(chosen_device) as team:
        screen = Screen(team)
        workshop = Workshop(chosen_device, team, screen.say, screen.track, graph)
        try:
            summary = _run((workshop.resume if resume else workshop.start)(options, folder), screen)
        except TeammateFailed:
            raise Exit(1) from None
    screen.say(
        f"Test accuracy {summary['test_acc']:.1%} after {summary['seconds']:.1f} s, "
        f"training at {summary['examples_per_s']:,.0f} examples/s"
    )
    if as_json:
        screen.say(json.dumps(summary))


class Screen:
    """The terminal, which of several processes only the first one writes to."""

    def __init__(self, team: Team) -> None:
        self.shown = team.leads

    def say(self, text: str) -> None:
        if self.shown:
            say(text)

    def progress(self) -> Progress:
        console = Console(stderr=True)
        hidden = not (self.shown and console.is_terminal)
        # Each refresh takes the interpreter away from the training loop, so there are few.
        return Progress(console=console, transient=True, refresh_per_second=4, disable=hidden)

    def track(self, items: Iterable[Any], *, total: int) -> Iterator[Any]:
        with self.progress() as progress:
            yield from progress.track(items, total, description="Reading images")


def _expand(path: Path | None) -> Path | None:
    return Path(expanduser(path)) if path else None


def _parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×,]\s*(\d{1,9})\s*)?", text)):
        raise BadParameter(f"--image-size takes a side or height x width, like 48x96, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _run(opening: AbstractContextManager[Job], screen: Screen) -> dict[str, float]:
    """The job ends with this call, so that its model lets go of the team before that disbands."""
    with opening as job:
        _introduce(job, screen)
        _work(job, screen)
    return job.trainer.summary()


def _introduce(job: Job, screen: Screen) -> None:
    data, record, trainer = job.data, job.record, job.trainer
    channels, height, width = record.preprocessing.shape
    kind = {1: "grey", 3: "colour"}.get(channels, f"{channels}-band")
    backend = record.platform.backend
    ours = backend == "triton" or (backend == "convpool" and trainer.device.type == "cpu")
    processes = f" in {trainer.team.size} processes" if trainer.team.size > 1 else ""
    screen.say(
        f"Data: {len(data.train):,} training and {len(data.test):,} test images "
        f"of {len(data.classes):,} classes, {height}×{width} {kind}, from {data.source}"
    )
    screen.say(
        f"Model: {record.model}, {trainer.parameter_count:,} parameters, on {trainer.device}"
        f"{processes} with {'convpool' if ours else 'PyTorch'}'s convolution and pooling"
    )
    screen.say(f"Recipe: {record.recipe}")
    if done := len(trainer.history):
        screen.say(f"Resuming {job.folder} after epoch {done} of {record.recipe.epochs}")
    elif record.model == "lenet":
        screen.say(
            f"Accuracy stays near {1 / len(data.classes):.0%} for the first epoch or so. "
            "That is expected: sigmoids start slowly."
            if trainer.steps_an_epoch >= 100
            else "Sigmoids take some hundreds of steps to start learning, and an epoch here has "
            f"{trainer.steps_an_epoch}: --model fast suits this data better."
        )


def _work(job: Job, screen: Screen) -> None:
    """Run the epochs that are left. A run that stops early keeps the curves it has earned."""
    history = job.trainer.history
    try:
        while len(history) < job.record.recipe.epochs:
            _run_epoch(job, screen)
    except KeyboardInterrupt:
        screen.say(f"Stopped. To go on: convpool train --resume {quoted(job.folder)}")
        job.draw_curves()
        raise
    except Diverged as error:
        job.draw_curves()
        kept = f"; {job.folder / runs.MODEL} keeps epoch {len(history)}" if history else ""
        raise ValueError(f"{error}{kept}") if screen.shown else TeammateFailed from error
    job.draw_curves()
    job.draw_mistakes()
    screen.say(f"Saved in {job.folder}: {runs.MODEL}, {', '.join(runs.PICTURES)}")


def _run_epoch(job: Job, screen: Screen) -> None:
    """Show a progress bar for one epoch, save it, and leave a line of results."""
    trainer = job.trainer
    total = str(trainer.recipe.epochs)
    name = f"Epoch {len(trainer.history) + 1:{len(total)}}/{total}"
    with screen.progress() as progress:
        bar = progress.add_task(name, total=len(trainer.train) + len(trainer.test))
        epoch = trainer.run_epoch(lambda size: progress.advance(bar, size))
    job.save()
    screen.say(
        f"{name}  loss {epoch.train_loss:.3f}  train {epoch.train_acc:5.1%}  "
        f"test {epoch.test_acc:5.1%}  {len(trainer.train) / epoch.train_seconds:,.0f} examples/s"
    )
