import json
from pathlib import Path

import pytest
from idx_files import NAMES, write_dataset
from PIL import Image

from convpool.cli import main
from convpool.training.trainer import Trainer

TRAIN = ["train", "--data", "data", "--epochs", "2", "--batch-size", "32", "--device", "cpu"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data")


def results(capsys, *options):
    assert main([*TRAIN, "--json", *options]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_run_prints_its_epochs_and_draws_its_curves(capsys):
    assert main([*TRAIN, "--out", "my [bold] run/曲线"]) == 0
    out, err = capsys.readouterr()
    assert "near 10% for the first epoch" in out
    assert [line[:9] for line in out.splitlines() if "loss" in line] == ["Epoch 1/2", "Epoch 2/2"]
    assert "my [bold] run" in out
    assert err == ""
    (picture,) = Path("my [bold] run/曲线").iterdir()
    assert picture.name == "curves.png"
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


def test_the_backends_agree(capsys):
    ours, theirs = results(capsys), results(capsys, "--backend", "torch")
    assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-5)


def test_a_run_repeats_exactly_until_an_option_changes(capsys):
    loss = results(capsys)["train_loss"]
    assert results(capsys)["train_loss"] == loss
    for option in ("--seed=1", "--lr=0.1", f"--batch-size={10**30}", "--epochs=1"):
        assert results(capsys, option)["train_loss"] != loss


def test_runs_do_not_share_the_default_folder():
    for _ in range(2):
        assert main([*TRAIN, "--epochs=1"]) == 0
    assert len(list(Path("runs").glob("*/curves.png"))) == 2


def test_ctrl_c_keeps_the_curves_so_far(monkeypatch):
    step = Trainer.step

    def interrupted(self, *batch):
        if self.history:
            raise KeyboardInterrupt
        return step(self, *batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    assert main([*TRAIN, "--out", "run"]) == 130
    assert Path("run/curves.png").exists()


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
        ("--data=large", 1, "(1, 28, 28), but those in large are (1, 32, 32)"),
        (f"--out=data/{NAMES[0]}", 1, "--out takes a folder"),
        (f"--out=data/{NAMES[0]}/run", 1, "run: Not a directory"),
        ("--epochs=ten", 2, "--epochs"),
        ("--backend=jax", 2, "'convpool'"),
        ("--epoch=3", 2, "--epochs"),
        ("--lr", 2, "--lr"),
    ],
)
def test_bad_input_gets_one_line(capsys, option, status, words):
    write_dataset(Path("large"), size=(32, 32))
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
