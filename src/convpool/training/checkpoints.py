"""Checkpoints: tensors in a safetensors file, and a record of the run in its header.

docs/checkpoints.md defines the format. Every released version of it must keep opening.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from convpool.files import atomic_path
from convpool.models import MODELS, Backend, ModelName
from convpool.training.data import Preprocessing
from convpool.training.recipes import Recipe
from convpool.training.trainer import Epoch

FORMAT_VERSION = 1
OPTIMISER_PREFIX = "optimiser."


@dataclass(frozen=True)
class Source:
    """How to find a run's data again, and how to know that it has not changed."""

    folder: str | None  # None for Fashion-MNIST, wherever that is kept
    validation: float | None  # the share of a folder's images held out, if the user chose it
    checksum: int


@dataclass(frozen=True)
class Platform:
    """What decides the order of sums, and so the last bits of the weights."""

    backend: Backend
    device: str
    threads: int
    processes: int

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in asdict(self).items())


@dataclass(frozen=True)
class Record:
    """All that a checkpoint says besides its tensors. Each field is one key of the header."""

    model: ModelName
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    recipe: Recipe
    data: Source
    platform: Platform
    history: tuple[Epoch, ...] = ()

    def new_model(self, backend: Backend) -> torch.nn.Sequential:
        return MODELS[self.model](len(self.classes), self.preprocessing.shape, backend=backend)


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    weights: Mapping[str, Tensor]  # the model's state_dict
    optimiser: Mapping[str, Tensor]

    def model(self, backend: Backend = "convpool") -> torch.nn.Sequential:
        """Return the trained network, ready to predict."""
        with torch.random.fork_rng(devices=[]):  # its first weights are drawn only to be replaced
            model = self.record.new_model(backend)
        restore(model.state_dict(), self.weights)
        return model.eval()


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` in one step, so that a crash leaves the old checkpoint or the new."""
    fields = {"format_version": FORMAT_VERSION, **asdict(checkpoint.record)}
    header = {name: json.dumps(value) for name, value in fields.items()}
    optimiser = {OPTIMISER_PREFIX + name: tensor for name, tensor in checkpoint.optimiser.items()}
    tensors = {**checkpoint.weights, **optimiser}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, header))


def load(path: Path) -> Checkpoint:
    """Read a checkpoint. It holds only numbers and JSON, so opening one runs no code."""
    path.open("rb").close()  # for an error that names the file and the cause
    try:
        with safe_open(path, framework="pt") as file:
            record = _parse_header(file.metadata() or {})
            # Copies, because the file is mapped into memory and may be replaced later.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is no safetensors file ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} {error}") from error
    optimiser = {
        name.removeprefix(OPTIMISER_PREFIX): tensors.pop(name)
        for name in list(tensors)
        if name.startswith(OPTIMISER_PREFIX)
    }
    return Checkpoint(record, tensors, optimiser)


def restore(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Copy saved tensors into those of the same names."""
    for name in sorted({*targets, *saved}):
        wanted, found = (
            tuple(tensors[name].shape) if name in tensors else "absent"
            for tensors in (targets, saved)
        )
        if wanted != found:
            raise ValueError(
                f"the checkpoint does not fit its own model: {name} is {found}, not {wanted}"
            )
        targets[name].copy_(saved[name])


def _parse_header(header: dict[str, str]) -> Record:
    version = header.get("format_version")
    if version is None or "classes" not in header:
        raise ValueError("was not written by convpool train")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"has format version {version}, and this convpool reads up to {FORMAT_VERSION}: "
            "upgrade convpool"
        )
    fields: dict[str, Any] = {}
    try:
        for name in header.keys() & Record.__annotations__.keys():
            fields[name] = json.loads(header[name])
        return TypeAdapter(Record).validate_python(fields)
    except json.JSONDecodeError as error:
        raise ValueError(f"has a damaged header: {name} is not JSON") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"has a damaged header: {place}: {first['msg']}") from error
