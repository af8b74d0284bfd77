"""convpool explain, from typed rows, files and a trained run."""

import gzip
import json
import re
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from idx_files import write_dataset
from PIL import Image

from convpool.cli import main
from convpool.teach.explanation import Explanation


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(path):
    [packed] = re.findall(r'application/gzip">([^<]*)', Path(path).read_text(encoding="utf-8"))
    return json.loads(gzip.decompress(b64decode(packed)))


def test_typed_rows_make_a_page_and_a_gif(capsys):
    rows = ["--input", "0 1 2; 3 4 5; 6 7 8", "--kernel", "0 1; 2 3", "--stride", "2x1"]
    assert main(["explain", *rows, "-o", "a.html", "-o", "a.gif"]) == 0
    assert capsys.readouterr().out == "Wrote a.html\nWrote a.gif\n"
    tab = contents("a.html")["ops"]["conv2d"]
    assert tab["chosen"] == {"stride": "(2, 1)", "padding": "0", "dilation": "1"}
    steps = tab["scenes"]["(2, 1)|0|1"]["views"][0]["steps"]
    assert [step["conclusion"] for step in steps] == ["y[0, 0, 0] = 19", "y[0, 0, 1] = 25"]
    with Image.open("a.gif") as gif:
        assert gif.n_frames == 2


@pytest.mark.parametrize("op", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("x", ["1 2 | second.csv | 5 6", "all.npy"])
def test_channels_and_kernels_keep_their_order(op, x, monkeypatch):
    saved = []
    monkeypatch.setattr(Explanation, "save", lambda self, _: saved.append(self.subject.operands))
    Path("second.csv").write_text("3,4\n")
    np.save("all.npy", np.arange(1, 7).reshape(3, 1, 2))
    kernels = ["--kernel", "1|2|3", "--kernel", "4|5|1/2", "--bias", "-1 7"]
    assert main(["explain", "--input", x, *kernels, "--op", op]) == 0
    assert saved[0].x.tolist() == [[[1, 2]], [[3, 4]], [[5, 6]]]
    assert saved[0].weight.squeeze().tolist() == [[1, 2, 3], [4, 5, 0.5]]
    assert saved[0].bias.tolist() == [-1, 7]


def test_a_run_shows_what_predict_prints(capsys):
    write_dataset(Path("data"))
    assert main(["train", "--data", "data", "--epochs=1", "--model=lenet-relu", "--out=run"]) == 0
    Image.linear_gradient("L").convert("RGB").save("photo.jpg")
    for invert in [], ["--invert"]:
        assert main(["predict", "run", "photo.jpg", "--top=10", *invert]) == 0
        predicted = capsys.readouterr().out.splitlines()[-1]
        assert main(["explain", "--run", "run", "--image", "photo.jpg", *invert]) == 0
        shown = [
            f"{each['name']} {each['percent']}" for each in contents("explain.html")["classes"]
        ]
        assert predicted == f"photo.jpg: {', '.join(shown)}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "1 2; 3"], "--input: row 2 has 1 numbers"),
        (["--input", "1 2 | 3"], "the channels of --input differ in shape: 1×2, 1×1"),
        (["--input", "absent.csv"], "--input 'absent.csv' is no"),
        (["--kernel", "sharp"], "neither rows of numbers nor a file"),
        (["--input", "1 " * 30, "--kernel", "1"], "too large to draw"),
        (["--stride", "big"], "--stride takes a whole number"),
        (["--run", "run"], "--run and --image go together"),
        (["--run", "run", "--image", "a.png", "--stride", "2"], "no other option"),
        (["--input", "rows.html", "-o", "rows.html"], "it is an input"),
        (["-o", "absent/a.gif"], "absent/a.gif: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, message, capsys):
    Path("rows.html").write_text("1 2 3\n" * 3)
    assert main(["explain", *arguments]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in Path().iterdir()] == ["1 2 3\n" * 3]
