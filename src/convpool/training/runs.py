"""A run's folder: one run to a folder, and one writer at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from convpool.training import checkpoints
from convpool.training.checkpoints import Checkpoint

RUNS = Path("runs")

MODEL = "model.safetensors"  # the weights alone, so that they load straight into a network
RESUME = "resume.safetensors"  # the weights and the optimiser's state
PICTURES = CURVES, CONFUSION, MISTAKES = "curves.png", "confusion.png", "mistakes.png"
_LOCK = ".lock"
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{16}\.(safetensors|png)")  # as `atomic_path` names them


def is_run(folder: Path) -> bool:
    """A run's own pictures are no data, even if it lies among the data."""
    return (folder / RESUME).exists()


def check_unused(folder: Path) -> None:
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and --out takes a folder")
    if (folder / RESUME).exists():
        raise ValueError(
            f"{folder} already holds a run: continue it with --resume, or choose another --out"
        )
    for name in (MODEL, *PICTURES):
        if os.path.lexists(folder / name):
            raise ValueError(f"{folder} already holds {name}: choose another --out")


def create(folder: Path | None) -> Path:
    """Make the folder for a new run; without a name, the next of runs/1, runs/2..."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    while True:
        folder = RUNS / str(1 + max(_numbered(), default=0))
        RUNS.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:  # another run has just taken that number
            continue
        return folder


def find_resumable(folder: Path | None) -> Path:
    """Return the run that `folder` names; without a name, the last of runs/1, runs/2..."""
    if folder is None:
        if not (numbered := _numbered()):
            raise ValueError(f"there is no run in {RUNS} to resume: name one with --out")
        folder = numbered[max(numbered)]
    if folder.name in (MODEL, RESUME):
        folder = folder.parent
    if not (folder / RESUME).is_file():
        raise ValueError(f"{folder} holds no {RESUME}: check the name, or start without --resume")
    return folder


def find_model(run: Path) -> Path:
    """Return the weights of a run, given its folder or the file itself."""
    if not run.is_dir():
        return run
    if not (run / MODEL).exists():
        raise ValueError(f"{run} holds no {MODEL}: give a run that has finished an epoch")
    return run / MODEL


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Keep other writers out. The system lifts the lock when the process ends, however it ends."""
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{folder} is not writable: choose another folder with --out")
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another process is training in {folder}") from None
    with lock:
        yield


def remove_half_written(folder: Path) -> None:
    """Clear away what a process left if it was killed while it saved."""
    for path in folder.iterdir():
        if _HALF_WRITTEN.fullmatch(path.name):
            path.unlink()


def save(checkpoint: Checkpoint, folder: Path) -> None:
    """A crash between the two files repeats an epoch, which writes the same weights again."""
    whole = checkpoints.encode(checkpoint)  # first, so that a refusal leaves both files alone
    if checkpoint.record.history:
        checkpoints.save(replace(checkpoint, optimiser={}), folder / MODEL)
    checkpoints.write(whole, folder / RESUME)


def load(folder: Path) -> Checkpoint:
    """Return the checkpoint to resume from.

    Format version 1 has no checksum, but its two files hold the same weights for the same epoch.
    """
    checkpoint = checkpoints.load(folder / RESUME)
    try:
        model = checkpoints.load(folder / MODEL)
    except (ValueError, OSError):  # resuming writes it again
        return checkpoint
    if model.record == checkpoint.record:
        for name, weight in checkpoint.weights.items():
            if not torch.equal(weight, model.weights[name]):
                raise ValueError(
                    f"{folder / RESUME} and {MODEL} disagree on {name}, so one is damaged: "
                    f"to resume anyway, move {MODEL} away"
                )
    return checkpoint


def _numbered() -> dict[int, Path]:
    return {int(path.name): path for path in RUNS.glob("*") if path.name.isdecimal()}
