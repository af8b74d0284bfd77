import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD

from convpool import filter2d
from convpool.cli import main
from convpool.images import SAMPLE, effects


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


def filtered(source, target, *options):
    assert main(["filter", source, "-o", target, *options]) == 0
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
        ([".", "-o", "out.png"], "need a folder"),
        ([".", "-o", "."], "it is an input"),
        (["dot.png", "-o", "out.png", "--compare", "dot.png"], "it is an input"),
        (["dot.png", "-o", "out.png", "--compare", "out.png"], "both name"),
        (["dot.png", "-o", "out.png", "--kernel", "k.csv"], "no file"),
        (["dot.png", "-o", "out.png", "--kernel", "1 2; 3"], "row 2 has 1"),
        (["dot.png", "-o", "out.png", "--kernel", "log", "--border", "valid"], "does not fit"),
        (["dot.png", "-o", "out.png", "--resize", "0"], "--resize takes"),
        (["dot.png", "-o", "out.png", "--resize", "900000"], "pass the limit"),
        (["dot.png", "-o", "out.png", "--dtype", "int16"], "cannot hold int16 pixels; use .tif"),
        (["dot.png", "-o", "missing/out.png"], "missing/out.png: No such file"),
        (["dot.png", "-o", "out"], "end its name in one of .png"),
        (["dot.png", "-o", "out.png", "--kernel", "lap"], "choose from laplacian"),
        (["dot.png", "-o", "./dot.png"], "it is an input"),
        (["dot.png", "-o", "link.png"], "it is an input"),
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


def test_the_classic_exercise():
    options = ["--resize", "256x256", "--gray", "--border", "valid", "--compare", "both.png"]
    edges = filtered("--sample", "edges.png", *options)
    small = filtered(str(SAMPLE), "small.png", "--resize", "50%", "--kernel", "1")
    assert abs(small.mean() - np.mean(Image.open(SAMPLE))) < 0.1
    assert edges.shape == (254, 254)
    np.testing.assert_array_equal(edges, filter2d(small, "laplacian", "valid"))
    assert np.std(Image.open("both.png").convert("L")) > 30


@pytest.mark.parametrize("border", ["reflect", "zeros", "circular", "valid"])
def test_bands_join_up(monkeypatch, border):
    monkeypatch.setattr(effects, "VALUES_AT_ONCE", 1)
    pixels = np.random.default_rng(0).integers(0, 256, (41, 30, 3), np.uint8)
    Image.fromarray(pixels).save("noise.png")
    result = filtered("noise.png", "out.png", "--kernel", "-1 2; 0 1; 1/2 -2", "--border", border)
    np.testing.assert_array_equal(result, filter2d(pixels, [[-1, 2], [0, 1], [0.5, -2]], border))


def test_negative_responses_can_be_kept():
    assert filtered("dot.png", "a.png", "--abs")[2].tolist() == [0, 40, 255, 40, 0, 0]
    assert filtered("dot.png", "b.png", "--normalize")[2].tolist() == [227, 255, 0, 255, 227, 227]
    assert filtered("dot.png", "c.png", "--abs", "--normalize")[2, :3].tolist() == [0, 32, 255]
    assert filtered("dot.png", "d.tif", "--dtype", "float32")[2, :3].tolist() == [0, 40, -320]


def test_grey_is_pillows():
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(pixels).save("colour.png")
    grey = filtered("colour.png", "out.png", "--gray", "--kernel", "1")
    np.testing.assert_array_equal(grey, Image.open("colour.png").convert("L"))


@pytest.mark.parametrize("options", [["--kernel", "box"], ["--kernel", "1", "--resize", "4x2"]])
def test_hidden_colours_do_not_seep_out(options):
    pixels = np.zeros((4, 8, 4), np.uint8)
    pixels[:, :4], pixels[:, 4:] = (0, 0, 200, 255), (255, 0, 0, 0)
    Image.fromarray(pixels).save("half.png")
    result = filtered("half.png", "out.png", *options)
    alpha = result[..., 3]
    assert (result[alpha > 0][:, :3] == (0, 0, 200)).all()
    assert ((alpha > 0) & (alpha < 255)).any()


def test_every_page_is_filtered(dot):
    Image.fromarray(dot).save("two.tif", append_images=[Image.fromarray(dot.T)], save_all=True)
    filtered("two.tif", "out.tif")
    with Image.open("out.tif") as pages:
        pages.seek(1)
        np.testing.assert_array_equal(pages, ring(40, np.uint8).T)


def test_many_files_each_get_an_output_and_a_bad_one_is_named(capsys, dot):
    Path("in/deep").mkdir(parents=True)
    for name in "in/dot.bmp", "in/DOT.png", "in/dot-2.png", "in/deep/dot.png":
        Image.fromarray(dot).save(name)
    Path("in/broken.jpg").write_text("not a photo")
    Path("in/notes.txt").touch()
    for _ in range(2):  # the second run must not take the first one's results as inputs
        assert (
            main(["filter", "in", "dot.png", "./dot.png", "-o", "in/out", "--format", "png"]) == 1
        )
        names = sorted(str(path.relative_to("in/out")) for path in Path("in/out").rglob("*.*"))
        assert names == ["DOT.png", "deep/dot.png", "dot-2.png", "dot-3.png", "dot-4.png"]
        problem, summary = capsys.readouterr().err.splitlines()
        assert "in/broken.jpg" in problem and summary == "Filtered 5 of 6 images"
    np.testing.assert_array_equal(Image.open("in/out/dot-4.png"), ring(40, np.uint8))


def test_an_output_never_replaces_another_input():
    Path("out").mkdir()
    shutil.copy("dot.png", "out")
    assert main(["filter", "dot.png", "out/dot.png", "-o", "out"]) == 1
    assert Path("out/dot.png").read_bytes() == Path("dot.png").read_bytes()


def test_depth_is_never_cut_down_unasked(dot, capsys):
    Image.fromarray(dot.astype(np.uint16) * 301).save("deep.png")
    assert main(["filter", "deep.png", "-o", "out.png", "--dtype", "uint8"]) == 1
    assert "add --normalize" in capsys.readouterr().err
    assert filtered("deep.png", "out.png", "--dtype", "uint8", "--normalize")[2, 0] == 227


def test_a_kernels_name_is_not_taken_for_a_file(dot):
    Path("log").write_text("1 2 3")
    np.testing.assert_array_equal(
        filtered("dot.png", "o.png", "--kernel", "log"), filter2d(dot, "log")
    )


def test_kernels_are_applied_in_turn(dot):
    result = filtered("dot.png", "o.png", "--kernel", "gaussian", "--kernel", "sharpen")
    np.testing.assert_array_equal(result, filter2d(filter2d(dot, "gaussian"), "sharpen"))


def test_a_chain_shares_out_its_options(dot):
    kernels = ["--kernel", "laplacian", "--kernel", "box", "--size", "2"]
    result = filtered("dot.png", "o.tif", *kernels, "--dtype", "float32", "--abs")
    signed = filter2d(dot, "laplacian", dtype=np.float32)
    np.testing.assert_array_equal(result, np.abs(filter2d(signed, "box", size=2)))
    assert main(["filter", "dot.png", "-o", "o.png", *kernels, "--sigma", "2"]) == 1


def test_only_the_end_of_a_chain_loses_depth(dot):
    Image.fromarray(dot.astype(np.uint16) * 301).save("deep.png")
    options = ["--kernel", "1", "--kernel", "laplacian", "--dtype", "uint8", "--normalize"]
    assert filtered("deep.png", "out.png", *options)[2, 0] == 227


def test_a_format_that_is_only_read_becomes_png(dot):
    Image.fromarray(dot).save("dot.avif")
    assert main(["filter", "dot.avif", "-o", "out/"]) == 0
    assert os.listdir("out") == ["dot.png"]


@pytest.mark.parametrize("options", [[], ["--keep-location"]])
def test_the_location_is_kept_only_if_asked(dot, options):
    exif = Image.Exif()
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N"}
    Image.fromarray(dot).save("photo.jpg", exif=exif)
    filtered("photo.jpg", "out.jpg", *options)
    with Image.open("out.jpg") as written:
        assert (IFD.GPSInfo in written.getexif()) == bool(options)
