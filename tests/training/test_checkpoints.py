import json
import os
import shutil
import zlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from idx_files import write_dataset
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from convpool.cli import main
from convpool.training import checkpoints, runs
from convpool.training.classifier import Classifier
from convpool.training.job import Job
from convpool.training.trainer import Epoch

# Written by convpool 0.1.0, and never to be written again: it stands for users' old files. The
# run was `--model lenet-relu --epochs 2 --batch-size 32`, on `write_dataset(size=(12, 12),
# classes=3)`, stopped after its first epoch.
VERSION_1 = Path(__file__).with_name("version-1.safetensors")
# Likewise, one for each format version: `--model lenet --epochs 2 --batch-size 4 --image-size 12`
# on these images, most of which have over 8 bits, stopped after the first epoch.
IMAGES = Path(__file__).with_name("stored-images")
ON_IMAGES = {n: IMAGES.with_name(f"version-{n}-images.safetensors") for n in (1, 2)}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(Job, "draw_curves", lambda job: None)
    monkeypatch.setattr(Job, "draw_mistakes", lambda job: None)


def resume(run, data):
    return main(["train", "--resume", str(run), "--data", str(data), "--device=cpu"])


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
    assert resume(tmp_path, tmp_path / "data") == 0
    first, _ = checkpoints.load(tmp_path / "model.safetensors").record.history
    assert first == checkpoints.load(VERSION_1).record.history[0]


# The last loss of the unbroken run, and the CRC-32 of two images as the model saw them, both from
# the convpool that wrote the file.
@pytest.mark.parametrize(
    ("version", "loss", "seen"), [(1, 3.937011, 1529986792), (2, 3.936946, 4189766859)]
)
def test_a_stored_run_keeps_its_own_preprocessing(tmp_path, version, loss, seen):
    shutil.copy(ON_IMAGES[version], tmp_path / runs.RESUME)
    for _ in range(2):  # the second time from the file that the first has written
        assert resume(tmp_path, IMAGES) == 0
    history = checkpoints.load(tmp_path / runs.MODEL).record.history
    assert history[1].train_loss == pytest.approx(loss, rel=1e-5)
    for run in (ON_IMAGES[version], tmp_path):
        names = "test/dim/hole.tif", "train/bright/0.png"
        images = torch.stack([Classifier(run).read(IMAGES / name) for name in names])
        assert zlib.crc32((255 * images).round().byte().numpy()) == seen


@pytest.mark.parametrize("ending", [b"\xff", b"\0", b"\x3c"], ids=["NaN", "zeros", "plausible"])
@pytest.mark.parametrize("version", ON_IMAGES)
def test_a_damaged_run_is_refused_and_nothing_is_replaced(tmp_path, capsys, version, ending):
    shutil.copy(ON_IMAGES[version], tmp_path / runs.MODEL)  # with SGD, the two files are alike
    (tmp_path / runs.RESUME).write_bytes(ON_IMAGES[version].read_bytes()[:-4096] + 4096 * ending)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert resume(tmp_path, IMAGES) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert runs.RESUME in line and "is damaged" in line
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("ending", [b"\0", b"\xbc"], ids=["zeros", "negative"])
def test_version_1_with_a_damaged_optimiser_is_refused(tmp_path, ending):
    (tmp_path / "file").write_bytes(VERSION_1.read_bytes()[:-4096] + 4096 * ending)
    with pytest.raises(ValueError, match=r"is damaged: .*optimiser's state"):
        checkpoints.load(tmp_path / "file")


def test_the_checksum_sees_one_bit_in_a_tensor_or_in_the_record(tmp_path):
    whole, path = ON_IMAGES[2].read_bytes(), tmp_path / "file"
    for place in (len(whole) - 4, len(whole) // 2, whole.index(b"bright")):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="do not match their checksum"):
            checkpoints.load(path)
    checkpoints.load(rewritten(path, source=ON_IMAGES[2], comment="any other key may be added"))


@pytest.mark.parametrize("name", ["0.bias", "optimiser.exp_avg_sq.0.bias"])
def test_nothing_is_written_unless_all_is_finite(tmp_path, name):
    checkpoint = checkpoints.load(VERSION_1)
    checkpoint.tensors[name][0] = torch.inf
    with pytest.raises(ValueError, match=f"because {name} is not finite"):
        runs.save(checkpoint, tmp_path)
    assert not list(tmp_path.iterdir())


def test_scores_that_overflow_are_never_printed(tmp_path, capsys):
    checkpoint = checkpoints.load(VERSION_1)
    weights = {name: torch.full_like(tensor, 1e30) for name, tensor in checkpoint.weights.items()}
    checkpoints.save(replace(checkpoint, weights=weights), tmp_path / runs.MODEL)
    assert main(["predict", str(tmp_path), str(IMAGES / "train/dim/photo.jpg"), "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert "photo.jpg: the model's scores are not finite" in err


@pytest.mark.parametrize("refusals", [2, 100])
def test_saving_waits_a_while_for_a_reader_on_windows(tmp_path, monkeypatch, refusals):
    path, replace_file, pauses = tmp_path / runs.MODEL, os.replace, []

    def replace_unless_open(source, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied", str(source))
        replace_file(source, target)

    path.write_bytes(b"old")
    monkeypatch.setattr("os.replace", replace_unless_open)
    monkeypatch.setattr("time.sleep", pauses.append)
    with nullcontext() if refusals == 2 else pytest.raises(PermissionError, match=runs.MODEL):
        checkpoints.write(b"new", path)
    assert path.read_bytes() == (b"new" if refusals == 2 else b"old")
    assert list(tmp_path.iterdir()) == [path]


def sized(side):
    return json.dumps({"channels": 1, "height": side, "width": side})


def rewritten(path, drop=None, source=VERSION_1, **changes):
    with safe_open(source, "pt") as file:
        header = file.metadata() | changes
    tensors = load_file(source)
    for mapping in (header, tensors):
        mapping.pop(drop, None)
    save_file(tensors, path, header)
    return path


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": "3"}, "format version 3.*upgrade convpool"),
        ({"source": ON_IMAGES[2], "drop": "checksum"}, "do not match their checksum"),
        ({"preprocessing": sized(100_000)}, "100000×100000 pass the limit"),
        ({"preprocessing": sized(4096)}, r"7.weight is \(120, 16\), not \(120, 16711744\)"),
        ({"preprocessing": sized(-5)}, "at least 12×12"),
        ({"classes": "[]"}, "at least one class"),
        ({"recipe": '{"label_smoothing": 5}'}, "label smoothing from 0 to 1"),
        ({"history": json.dumps([dict.fromkeys(Epoch.__annotations__, torch.nan)])}, "finite"),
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
        checkpoints.load(rewritten(tmp_path / "changed.safetensors", **changes))


def test_other_files_are_refused(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickle")
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-1])
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name} is damaged or is no safetensors file"):
            checkpoints.load(path)
