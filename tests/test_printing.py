"""Output in the encodings that Windows gives to files and pipes, and for its shells."""

import io
import json
import sys
from pathlib import Path, PureWindowsPath

import pytest
from idx_files import write_dataset
from PIL import Image
from torch import nn

import convpool
from convpool.cli import main
from convpool.cli.terminal import quoted
from convpool.training.job import Job


@pytest.fixture(params=["cp1251", "cp1252"])
def printed(request, monkeypatch):
    """Calls a function with both streams as PYTHONIOENCODING makes them; returns what it wrote."""

    def call(function, *arguments):
        stream = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            function(*arguments)
        # One of the two encodings has the sign.
        return stream.buffer.getvalue().decode(request.param).replace("×", "x")

    return call


def test_every_command_finishes(printed, tmp_path, monkeypatch):
    def run(*arguments, status=0):
        assert main(arguments) == status

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Job, "draw_curves", lambda job: None)  # slow, and prints nothing
    monkeypatch.setattr(Job, "draw_mistakes", lambda job: None)
    write_dataset(Path("data"), size=(12, 12))
    Image.new("L", (16, 16)).save("猫.png")
    out = printed(run, "train", "--data=data", "--epochs=1", "--out=猫", "--device=cpu")
    assert "12x12 grey" in out and r"Saved in \u732b" in out
    assert printed(run, "predict", "猫", "猫.png").startswith(r"\u732b.png: ")
    assert json.loads(printed(run, "predict", "猫", "猫.png", "--json"))["image"] == "猫.png"
    assert r"Wrote \u72ac.png" in printed(run, "filter", "猫.png", "-o", "犬.png")
    assert r"Wrote \u732b.html" in printed(run, "explain", "-o", "猫.html")
    assert r"error: \u9ce5" in printed(lambda: run("predict", "鳥", "猫.png", status=1))
    for command in ("train", "predict", "filter", "explain", "bench"):
        assert f"convpool {command}" in printed(run, command, "--help")


def test_a_summary_stays_a_table(printed):
    model = nn.Sequential()
    model.add_module("卷积", nn.Conv2d(1, 6, 5))
    _, heading, rule, row, *_ = printed(print, convpool.summary(model, (1, 1, 9, 9))).splitlines()
    assert rule == "-" * len(heading) and len(row) == len(heading)
    assert row.split()[:3] == [r"\u5377\u79ef", "Conv2d", "1x6x5x5"]
    assert "at least 5x5" in printed(lambda: print(convpool.summary(model, (1, 1, 4, 4)).error))


def test_a_verdict_is_printed(printed):
    def 相关(x, kernel):
        raise ValueError("没有")

    assert r"ValueError: \u6ca1\u6709" in printed(print, convpool.check(相关, "corr2d"))


@pytest.mark.parametrize(
    ("folder", "typed"),
    [(r"runs\1", r"runs\1"), (r"C:\my run", r'"C:\my run"'), ("cats&dogs", '"cats&dogs"')],
)
def test_a_folder_is_quoted_for_cmd_exe(monkeypatch, folder, typed):
    monkeypatch.setattr("convpool.cli.terminal.sys", type("sys", (), {"platform": "win32"}))
    assert quoted(PureWindowsPath(folder)) == typed
