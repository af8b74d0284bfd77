import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convpool.cli import main


@pytest.fixture(autouse=True)
def dot(tmp_path, monkeypatch):
    """A dark dot on grey, whose Laplacian is a ring."""
    monkeypatch.chdir(tmp_path)
    pixels = np.full((5, 6), 100, np.uint8)
    pixels[2, 2] = 60
    Image.fromarray(pixels).save("dot.png")
    return pixels


def ring(value, dtype):
    pixels = np.zeros((5, 6), dtype)
    pixels[1:4, 1:4] = value
    pixels[2, 2] = 0
    return pixels


def filtered(source, target):
    assert main(["filter", source, "-o", target, "--kernel", "laplacian"]) == 0
    with Image.open(target) as image:
        return np.asarray(image)


def test_edges_are_found_and_flat_borders_stay_dark(capsys):
    result = filtered("dot.png", "边缘 [bold].PNG")
    np.testing.assert_array_equal(result, ring(40, np.uint8), strict=True)
    assert capsys.readouterr().out == "Wrote 边缘 [bold].PNG: 6×5, uint8\n"


def test_sixteen_bits_go_in_and_out(dot):
    Image.fromarray(dot.astype(np.uint16) * 301).save("deep.tif")
    result = filtered("deep.tif", "deep.png")
    np.testing.assert_array_equal(result, ring(40 * 301, np.uint16), strict=True)


def test_colour_is_filtered_and_alpha_is_kept(dot):
    flat, alpha = np.full_like(dot, 7), np.arange(226, 256, dtype=np.uint8).reshape(5, 6)
    Image.fromarray(np.dstack([dot, flat, dot // 2, alpha])).save("rgba.png")
    expected = np.dstack([ring(40, np.uint8), flat * 0, ring(20, np.uint8), alpha])
    np.testing.assert_array_equal(filtered("rgba.png", "out.png"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png", "-o", "out.png"], "missing.png: No such file"),
        ([".", "-o", "out.png"], "Is a directory"),
        (["dot.png", "-o", "missing/out.png"], "missing/out.png: No such file"),
        (["dot.png", "-o", "out"], "end its name in one of .png"),
        (["dot.png", "-o", "out.png", "--kernel", "lap"], "choose from laplacian"),
        (["dot.png", "-o", "./dot.png"], "it is the input"),
        (["dot.png", "-o", "link.png"], "it is the input"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(capsys, arguments, message):
    Path("link.png").symlink_to("dot.png")
    before = Path("dot.png").read_bytes()
    assert main(["filter", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["dot.png", "link.png"]
    assert Path("dot.png").read_bytes() == before
