"""From a folder of images to predictions, as a user goes."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file

from convpool.cli import main
from convpool.models import fast
from convpool.training import checkpoints

SHAPES = {"[red]box": "rectangle", "円": "ellipse"}


def draw(path, shape, rng, size=None):
    width, height = size or rng.integers(20, 40, size=2)
    image = Image.new("RGB", (width, height), tuple(rng.integers(60, size=3)))
    left, top, right, bottom = rng.uniform(0.1, 0.2, size=4) * [width, height, width, height]
    corners = left, top, width - right, height - bottom
    getattr(ImageDraw.Draw(image), shape)(corners, fill=tuple(rng.integers(150, 256, size=3)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run with the default model and recipe, and larger images that it has never seen."""
    home, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        for number in range(30):
            draw(home / "data" / name / f"{number}.{('png', 'jpg')[number % 2]}", shape, rng)
        draw(home / "new" / f"{shape}.png", shape, rng, size=(300, 200))
    options = ["--data", str(home / "data"), "--out", str(home / "run"), "--image-size=20x24"]
    assert main(["train", *options]) == 0
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def answers(capsys, *arguments):
    assert main(["predict", "run", *arguments, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_new_images_get_their_classes(capsys):
    assert main(["predict", "run", "new/rectangle.png", "new/ellipse.png"]) == 0
    box, circle = capsys.readouterr().out.splitlines()
    assert box.startswith("new/rectangle.png: [red]box ")
    assert circle.startswith("new/ellipse.png: 円 ")
    assert box.count("%") == 2


def test_the_plain_pytorch_twin_gives_the_same_probabilities(capsys):
    twin = fast(2, (3, 20, 24), backend="torch").double().eval()
    twin.load_state_dict(load_file("run/model.safetensors"))
    draw(Path("exact.png"), "ellipse", np.random.default_rng(1), size=(24, 20))
    image = torch.tensor(np.array(Image.open("exact.png"))).permute(2, 0, 1).double() / 255
    expected = dict(zip(SHAPES, twin(image[None]).softmax(1)[0].tolist(), strict=True))
    [answer] = answers(capsys, "exact.png")
    assert answer["probabilities"] == pytest.approx(expected, rel=1e-4)


def test_predicting_repeats_what_training_measured(capsys):
    record = checkpoints.load(Path("run/model.safetensors")).record
    assert (record.model, record.history[-1].test_acc) == ("fast", 1)
    found = answers(capsys, "data", "--top=1")
    assert len(found) == 60
    assert all([Path(each["image"]).parent.name] == [*each["probabilities"]] for each in found)


def test_a_negative_is_inverted_back(capsys):
    draw(Path("positive.png"), "ellipse", np.random.default_rng(2), size=(24, 20))
    ImageOps.invert(Image.open("positive.png")).save("negative.png")
    [positive], [negative] = (
        answers(capsys, "positive.png"),
        answers(capsys, "negative.png", "--invert"),
    )
    assert negative["probabilities"] == positive["probabilities"]


def test_a_bad_image_is_named_and_the_rest_are_answered(capsys):
    Path("text.png").write_text("no image")
    assert main(["predict", "run/resume.safetensors", "text.png", "lost.png", "new"]) == 1
    out, err = (text.splitlines() for text in capsys.readouterr())
    assert [line.split(":")[0] for line in out] == ["new/ellipse.png", "new/rectangle.png"]
    assert len(err) == 2
    assert "cannot read text.png" in err[0]
    assert "lost.png: No such file" in err[1]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("nowhere", "nowhere: No such file"),
        ("data", "data holds no model.safetensors"),
        ("new/ellipse.png", "no safetensors file"),
    ],
)
def test_a_bad_run_gets_one_line(capsys, run, words):
    assert main(["predict", run, "new"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_16_bit_classes_that_lie_close_together_are_told_apart(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("convpool.training.job.Job.draw_curves", lambda job: None)  # slow
    monkeypatch.setattr("convpool.training.job.Job.draw_mistakes", lambda job: None)
    rng = np.random.default_rng(0)
    for level in (30965, 31015):
        (tmp_path / f"data/{level}").mkdir(parents=True)
        for number in range(10):
            image = Image.fromarray(rng.normal(level, 10, (12, 12)).astype(np.uint16))
            image.save(tmp_path / f"data/{level}/{number}.png")
    data, run = str(tmp_path / "data"), str(tmp_path / "run")
    assert main(["train", "--data", data, "--out", run]) == 0
    capsys.readouterr()
    assert main(["predict", run, data, "--json"]) == 0
    found = [json.loads(line)["class"] for line in capsys.readouterr().out.splitlines()]
    assert found == 10 * ["30965"] + 10 * ["31015"]


def test_wildcards_are_expanded_on_windows(capsys, monkeypatch):
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr("sys.argv", ["convpool", "predict", "run", "new/*.png"])
    assert main() == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
