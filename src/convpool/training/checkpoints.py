"""Checkpoints: tensors in a safetensors file, and a record of the run in its header.

docs/checkpoints.md defines the format. Every released version of it must keep opening.
"""

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from convpool.files import atomic_path
from convpool.models import Backend
from convpool.training.optimiser import is_possible
from convpool.training.record import Header, Record

FORMAT_VERSION = 2
OPTIMISER_PREFIX = "optimiser."
LONGEST_HEADER = 100_000_000  # bytes, as in safetensors itself
PAUSES = 0.05, 0.1, 0.25, 0.5, 1, 2, 4  # seconds, between attempts to replace a file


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

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All of them, by their names in the file."""
        optimiser = {OPTIMISER_PREFIX + name: tensor for name, tensor in self.optimiser.items()}
        return {**self.weights, **optimiser}


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` in one step, so that a crash leaves the old checkpoint or the new."""
    write(encode(checkpoint), path)


def encode(checkpoint: Checkpoint) -> bytes:
    """Return a file's contents. Numbers that are not finite are refused."""
    tensors = {name: tensor.detach().cpu() for name, tensor in checkpoint.tensors.items()}
    if name := _first_not_finite(tensors):
        raise ValueError(f"the checkpoint is not saved, because {name} is not finite")
    header = {"format_version": str(FORMAT_VERSION), **checkpoint.record.as_header()}
    return safetensors.torch.save(tensors, header | {"checksum": _checksum(header, tensors)})


def write(content: bytes, path: Path) -> None:
    """Windows replaces no file that is open, so wait for readers such as `convpool predict`."""
    for pause in (*PAUSES, None):
        try:
            with atomic_path(path) as temporary:
                temporary.write_bytes(content)
            return
        except PermissionError:
            if pause is None:
                raise
            time.sleep(pause)


def load(path: Path) -> Checkpoint:
    """Read a checkpoint. It holds only numbers and JSON, so opening one runs no code."""
    with path.open("rb") as file:
        return read(file, path)


def read(file: BinaryIO, path: Path) -> Checkpoint:
    """Read and check all of an open file, which errors call `path`.

    It is not mapped into memory, because training may replace it at any moment.
    """
    try:
        header = _read_header(file)
        _check_version(header)
        record = Record.from_header(header)
        file.seek(0)
        tensors = safetensors.torch.load(file.read())
        optimiser = {
            name.removeprefix(OPTIMISER_PREFIX): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(OPTIMISER_PREFIX)
        }
        checkpoint = Checkpoint(record, tensors, optimiser)
        _check_shapes(checkpoint)
        _check_values(checkpoint, header)
    except (SafetensorError, KeyError) as error:  # a KeyError names a type that PyTorch lacks
        raise ValueError(f"{path} is damaged or is no safetensors file ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} {error}") from error
    return checkpoint


def restore(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Copy saved tensors into those of the same names."""
    if misfit := _misfit(targets, saved):
        raise ValueError(f"the checkpoint {misfit}")
    for name, target in targets.items():
        target.copy_(saved[name])


def _read_header(file: BinaryIO) -> Header:
    """A safetensors file opens with the length of its JSON. The library shows it only by mmap."""
    length = int.from_bytes(file.read(8), "little")
    text = file.read(length) if length <= LONGEST_HEADER else b""
    try:
        return dict(json.loads(text).get("__metadata__", {}))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SafetensorError("it has no readable header") from error


def _check_version(header: Header) -> None:
    version = header.get("format_version")
    if version is None or "classes" not in header:
        raise ValueError("was not written by convpool train")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"has format version {version}, and this convpool reads up to {FORMAT_VERSION}: "
            "upgrade convpool"
        )


def _check_shapes(checkpoint: Checkpoint) -> None:
    """Compare with a model that holds no data, so that a header's claims cost no memory."""
    with torch.device("meta"):
        model = checkpoint.record.new_model("torch")
    if misfit := _misfit(model.state_dict(), checkpoint.weights):
        raise ValueError(misfit)


def _misfit(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str | None:
    for name in sorted({*wanted, *found}):
        right, given = (
            tuple(each[name].shape) if name in each else "absent" for each in (wanted, found)
        )
        if given != right:
            return f"does not fit its own model: {name} is {given}, not {right}"
    return None


def _check_values(checkpoint: Checkpoint, header: Header) -> None:
    tensors = checkpoint.tensors
    has_checksum = header["format_version"] != "1"
    if has_checksum and header.get("checksum") != _checksum(header, tensors):
        raise ValueError("is damaged: its contents do not match their checksum")
    if name := _first_not_finite(tensors):
        raise ValueError(f"is damaged: {name} is not finite")
    if not has_checksum and not is_possible(checkpoint.optimiser):
        raise ValueError("is damaged: no training could have led to its optimiser's state")


def _first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next(
        (name for name in sorted(tensors) if not tensors[name].float().isfinite().all()), None
    )


def _checksum(header: Header, tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in Record.keys_in(header):
        checksum = zlib.crc32(header[name].encode(), checksum)
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)
