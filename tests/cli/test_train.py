import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from idx_files import NAMES, write_dataset
from PIL import Image
from torch.testing import assert_close

from convpool.cli import main
from convpool.training import checkpoints, image_folder, runs
from convpool.training.job import Job
from convpool.training.trainer import Trainer

TRAIN = ["train", "--data", "data", "--epochs", "2", "--batch-size", "32", "--device", "cpu"]
DRAW_CURVES, DRAW_MISTAKES = Job.draw_curves, Job.draw_mistakes


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data")
    # Drawing takes far longer than these tiny runs do. The tests that look at it put it back.
    monkeypatch.setattr(Job, "draw_curves", lambda job: None)
    monkeypatch.setattr(Job, "draw_mistakes", lambda job: None)


def results(capsys, *options):
    assert main([*TRAIN, "--json", *options]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_run_prints_its_epochs_and_draws_its_pictures(capsys, monkeypatch):
    monkeypatch.setattr(Job, "draw_curves", DRAW_CURVES)
    monkeypatch.setattr(Job, "draw_mistakes", DRAW_MISTAKES)
    assert main([*TRAIN, "--out", "my [bold] run/曲线"]) == 0
    out, err = capsys.readouterr()
    assert [line[:9] for line in out.splitlines() if "loss" in line] == ["Epoch 1/2", "Epoch 2/2"]
    assert "my [bold] run" in out
    assert err == ""
    run = Path("my [bold] run/曲线")
    assert sorted(path.name for path in run.glob("[!.]*")) == [
        *("confusion.png", "curves.png", "mistakes.png"),
        *("model.safetensors", "resume.safetensors"),
    ]
    for picture in run.glob("*.png"):
        with Image.open(picture) as image:
            assert len(image.convert("RGB").getcolors(2**24)) > 100


def test_a_terminal_sees_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(TRAIN) == 0
    assert "100%" in capsys.readouterr().err


def test_json_ends_the_output(capsys):
    figures = results(capsys)
    assert list(figures) == [
        *("train_loss", "train_acc", "test_acc"),
        *("examples_per_s", "seconds", "parameters"),
    ]
    assert figures["parameters"] == 61_706
    assert 0 < 2 * 70 / figures["examples_per_s"] < figures["seconds"]


@pytest.mark.parametrize("model", ["lenet", "lenet-relu", "fast"])
def test_the_backends_agree(capsys, model):
    options = "--model", model, *(["--lr=1e-5"] if model != "lenet" else [])
    ours, theirs = results(capsys, *options), results(capsys, *options, "--backend", "torch")
    assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-5)


def test_a_run_repeats_exactly_until_an_option_changes(capsys):
    loss = results(capsys)["train_loss"]
    assert results(capsys)["train_loss"] == loss
    for option in ("--seed=1", "--lr=0.1", f"--batch-size={10**30}", "--epochs=1"):
        assert results(capsys, option)["train_loss"] != loss


def test_runs_do_not_share_the_default_folder():
    for _ in range(2):
        assert main([*TRAIN, "--epochs=1"]) == 0
    assert len(list(Path("runs").glob("*/model.safetensors"))) == 2


@pytest.mark.parametrize(
    ("batch_size", "words"), [(1, "near 10% for the first epoch"), (32, "an epoch here has 4")]
)
def test_the_slow_start_of_sigmoids_is_announced(capsys, batch_size, words):
    write_dataset(Path("data"), train=100)
    assert main([*TRAIN, "--epochs=1", f"--batch-size={batch_size}"]) == 0
    assert words in capsys.readouterr().out


def interrupt(monkeypatch, after_steps, *options):
    step = Trainer.step

    def interrupted(self, *batch, **weight):
        if self.optimiser.taken == after_steps:
            raise KeyboardInterrupt
        return step(self, *batch, **weight)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        assert main([*TRAIN, *options]) == 130


def assert_same_end(run, other):
    for name in (runs.MODEL, runs.RESUME):
        ours, theirs = (checkpoints.load(Path(folder, name)) for folder in (run, other))
        assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
        assert_close(ours.optimiser, theirs.optimiser, rtol=0, atol=0)
        losses = [[epoch.train_loss for epoch in each.record.history] for each in (ours, theirs)]
        assert losses[0] == losses[1]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def error(capsys, arguments):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_ctrl_c_keeps_the_curves_so_far(capsys, monkeypatch):
    monkeypatch.setattr(Job, "draw_curves", DRAW_CURVES)
    interrupt(monkeypatch, 4, "--out", "my run")
    assert "convpool train --resume 'my run'" in capsys.readouterr().out
    assert Path("my run/curves.png").exists()


@pytest.mark.parametrize(
    ("model", "steps", "resume"),
    [
        ("lenet", 4, ["--resume", "runs/1"]),
        ("lenet-relu", 1, ["--resume"]),
        ("fast", 5, [*TRAIN[1:], "--model=fast", "--seed=3", "--out=runs/1", "--resume"]),
    ],
)
def test_resuming_after_ctrl_c_ends_on_the_same_bits(monkeypatch, model, steps, resume):
    assert main([*TRAIN, "--model", model, "--seed=3", "--out=unbroken"]) == 0
    interrupt(monkeypatch, steps, "--model", model, "--seed=3")
    assert main(["train", *resume, "--device=cpu"]) == 0
    assert_same_end("runs/1", "unbroken")


# Dies by SIGKILL just as a finished temporary file is about to become the second epoch's
# resume.safetensors: the weights are then one epoch ahead of the optimiser's file.
KILLED = """
import os, pathlib, signal, sys
from convpool.cli import main
replace, names = pathlib.Path.replace, []
def replace_or_die(path, target):
    names.append(target.name)
    if names.count("resume.safetensors") == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = replace_or_die
main(sys.argv[1:])
"""


def test_resuming_after_a_kill_while_saving_ends_on_the_same_bits():
    arguments = [*TRAIN, "--model=fast", "--epochs=3"]
    assert main([*arguments, "--out=unbroken"]) == 0
    killed = subprocess.run([sys.executable, "-c", KILLED, *arguments, "--out=run"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert len(list(Path("run").glob(".*.safetensors"))) == 1
    assert main(["train", "--resume", "run", "--device=cpu"]) == 0
    assert_same_end("run", "unbroken")
    assert not list(Path("run").glob(".*.safetensors"))


def test_a_constant_rate_extends_even_after_the_data_has_moved(capsys):
    expected = results(capsys, "--epochs=3", "--out=unbroken")
    results(capsys, "--out=run")
    Path("data").rename("moved")
    extended = results(capsys, "--epochs=3", "--out=run", "--resume", "--data=moved")
    assert extended["test_acc"] == expected["test_acc"]
    assert_same_end("run", "unbroken")
    assert main(["train", "--resume", "run", "--device=cpu"]) == 0  # with nothing left to do
    assert_same_end("run", "unbroken")


def test_resuming_refuses_what_would_make_it_another_run(capsys, monkeypatch):
    interrupt(monkeypatch, 4, "--model=lenet-relu", "--out=run")
    before = contents("run")
    write_dataset(Path("other"), seed=1)
    for option, words in [
        ("--lr=0.5", "not 0.5: leave out --lr"),
        ("--model=fast", "has --model lenet-relu, not fast"),
        ("--epochs=3", "has --epochs 2, not 3"),
        ("--data=other", "not those that this run began with"),
        ("--out=typo", "typo holds no resume.safetensors"),
    ]:
        assert words in error(capsys, [*TRAIN, "--resume", "--out=run", option])
    assert contents("run") == before
    assert main([*TRAIN, "--resume", "--out=run", "--backend=torch"]) == 0
    assert "Rounding will differ" in capsys.readouterr().out


def test_a_new_run_never_overwrites_an_old_one(capsys):
    results(capsys, "--out=run")
    before = contents("run")
    assert "already holds a run" in error(capsys, [*TRAIN, "--out=run", "--seed=1"])
    assert contents("run") == before
    Path("run", runs.RESUME).unlink()
    assert "already holds model.safetensors" in error(capsys, [*TRAIN, "--out=run"])


def test_two_processes_cannot_write_one_run(capsys):
    results(capsys, "--out=run")
    with runs.hold(Path("run")):
        assert "another process" in error(capsys, [*TRAIN, "--resume", "--out=run"])


@pytest.mark.parametrize(("steps", "words"), [(4, "loss became nan"), (6, "weights stopped")])
def test_nan_stops_the_run_and_keeps_the_last_good_epoch(capsys, monkeypatch, steps, words):
    """After the epoch's last step the loss is still finite, and only the weights show it."""
    results(capsys, "--epochs=1", "--out=good")
    step = Trainer.step

    def poisoned(self, *batch, **weight):
        scores = step(self, *batch, **weight)
        if self.optimiser.taken == steps:
            self.optimiser.parameters[0].data.fill_(float("nan"))
        return scores

    monkeypatch.setattr(Trainer, "step", poisoned)
    line = error(capsys, [*TRAIN, "--out=run"])
    assert words in line
    assert "in epoch 2: try a learning rate below 0.9; run/model.safetensors keeps epoch 1" in line
    assert_same_end("run", "good")


@pytest.mark.parametrize(
    ("option", "status", "words"),
    [
        ("--epochs=0", 1, "at least 1, not 0"),
        ("--batch-size=-4", 1, "at least 1, not -4"),
        ("--lr=nan", 1, "not nan"),
        ("--lr=1e38", 1, "try a learning rate below 1e+38"),
        (f"--seed={2**64}", 1, "seed must be"),
        ("--device=tpu", 1, "no device 'tpu'"),
        ("--data=nowhere", 1, "nowhere does not exist"),
        ("--data=red\x1b[31m\nline", 1, r"red\x1b[31m line does not exist"),
        (f"--data=data/{NAMES[0]}", 1, "is a file"),
        ("--data=small", 1, "at least 12×12 pixels, not 8×8"),
        ("--image-size=64", 1, "are for folders of images"),
        ("--image-size=big", 2, "like 48x96, not 'big'"),
        ("--model=resnet", 2, "'lenet-relu'"),
        ("--resume", 1, "no run in runs to resume"),
        ("photos", 2, "photos needs --data"),
        (f"--out=data/{NAMES[0]}", 1, "--out takes a folder"),
        (f"--out=data/{NAMES[0]}/run", 1, "run: Not a directory"),
        ("--epochs=ten", 2, "--epochs"),
        ("--backend=jax", 2, "'convpool'"),
        ("--epoch=3", 2, "--epochs"),
        ("--lr", 2, "--lr"),
    ],
)
def test_bad_input_gets_one_line(capsys, option, status, words):
    write_dataset(Path("small"), size=(8, 8))
    assert main([*TRAIN, option]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("convpool: error: ")
    assert words in line


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [([], 0, "Train LeNet"), (["--version"], 0, "convpool 0."), (["trian"], 2, "mean 'train'")],
)
def test_the_command_itself(capsys, arguments, status, words):
    assert main(arguments) == status
    assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize("bands", [2, 4])
def test_every_band_of_a_tiff_is_learnt_from(tmp_path, monkeypatch, capsys, bands):
    """Only the last band tells the classes apart. Taken for alpha, it would bleach the others."""
    monkeypatch.setattr(Job, "draw_mistakes", DRAW_MISTAKES)
    for label, level in ("dry", 20), ("wet", 200):
        (tmp_path / "tiles" / label).mkdir(parents=True)
        tile = np.full((16, 16, bands), 90, np.uint8)
        tile[..., -1] = level
        for n in range(4):
            layout = {"photometric": "minisblack", "planarconfig": "contig"}
            tifffile.imwrite(f"tiles/{label}/{n}.tif", tile, **layout)
    Image.new("RGB", (16, 16), "red").save("tiles/wet/photo.png")
    data = image_folder.load(tmp_path / "tiles")
    assert {tuple(image[-2:, 0, 0].tolist()) for image in data.train.images} == {
        (90, 20),
        (90, 200),
    }
    assert f"photo.png: it has 3 channels, not {bands}" in capsys.readouterr().out
    assert main(["train", "--data", "tiles", "--epochs", "1", "--out", "run"]) == 0
    assert main(["predict", "run", "tiles/wet/0.tif"]) == 0
    assert main(["predict", "run", "tiles/wet/photo.png"]) == 1
