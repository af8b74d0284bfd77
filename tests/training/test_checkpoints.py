import json
import shutil
from pathlib import Path

import pytest
import torch
from idx_files import write_dataset
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from convpool.cli import main
from convpool.training import checkpoints

# Written by convpool 0.1.0, and never to be written again: it stands for users' old files. The
# run was `--model lenet-relu --epochs 2 --batch-size 32`, on `write_dataset(size=(12, 12),
# classes=3)`, stopped after its first epoch.
VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def test_version_1_opens_and_means_what_it_did():
    checkpoint = checkpoints.load(VERSION_1)
    record = checkpoint.record
    assert (record.model, record.classes) == ("lenet-relu", ("0", "1", "2"))
    assert (record.preprocessing.shape, len(record.history)) == ((1, 12, 12), 1)
    plain = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 3)),
    )
    plain.load_state_dict(checkpoint.weights)
    images = torch.rand(5, 1, 12, 12)
    assert_close(checkpoint.model()(images), plain.double()(images.double()).float())


def test_version_1_resumes(tmp_path):
    write_dataset(tmp_path / "data", size=(12, 12), classes=3)
    shutil.copy(VERSION_1, tmp_path / "resume.safetensors")
    assert main(["train", "--resume", str(tmp_path), "--data", str(tmp_path / "data")]) == 0
    first, _ = checkpoints.load(tmp_path / "model.safetensors").record.history
    assert first == checkpoints.load(VERSION_1).record.history[0]


def rewritten(path, drop=None, **changes):
    with safe_open(VERSION_1, "pt") as file:
        header = file.metadata() | changes
    tensors = load_file(VERSION_1)
    for mapping in (header, tensors):
        mapping.pop(drop, None)
    save_file(tensors, path, header)
    return path


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": "2"}, "format version 2.*upgrade convpool"),
        ({"drop": "format_version"}, "not written by convpool train"),
        ({"drop": "recipe"}, "damaged header: recipe: Field required"),
        ({"classes": "cat, dog"}, "classes is not JSON"),
        ({"model": '"resnet"'}, "damaged header: model"),
        ({"classes": json.dumps(["a", "b"])}, r"11.bias is \(3,\), not \(2,\)"),
        ({"drop": "0.bias"}, r"0.bias is absent, not \(6,\)"),
    ],
)
def test_a_changed_checkpoint_is_explained(tmp_path, changes, words):
    with pytest.raises(ValueError, match=words):
        checkpoints.load(rewritten(tmp_path / "changed.safetensors", **changes)).model()


def test_other_files_are_refused(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickle")
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-1])
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name} is damaged or is no safetensors file"):
            checkpoints.load(path)
