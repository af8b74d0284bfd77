"""Files are made by Pillow or by hand where possible, so that the reader does not check itself."""

import os
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin
from pixel_samples import assert_same, noise, picture

from convpool.imagefiles import Metadata, Page, read_pages, write_pages
from convpool.imagefiles.formats import TIFF_DEPTHS


def png_bytes(width, height, channels, depth, rows):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")


def tiff_bytes(pixels, order, photometric=None):
    height, width, channels = pixels.shape
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 1}
    tags[262] = (2 if channels == 3 else 1) if photometric is None else photometric
    tags |= {273: 8, 277: channels, 278: height, 279: len(data)}
    tags[339] = {"u": 1, "i": 2, "f": 3}[pixels.dtype.kind]
    entries = b"".join(struct.pack(order + "HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return header + data + struct.pack(order + "H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("suffix", "channels"),
    [(suffix, channels) for suffix in (".png", ".TIF") for channels in (1, 2, 3, 4)]
    + [(".bmp", 1), (".BMP", 3), (".pgm", 1), (".ppm", 3), (".webp", 3), (".webp", 4)],
)
def test_eight_bit_files_agree_with_pillow_both_ways(tmp_path, suffix, channels):
    pixels = noise(channels)
    picture(pixels).save(tmp_path / f"in{suffix}", lossless=True, exact=True)
    pages = read_pages(tmp_path / f"in{suffix}")
    assert_same(pages[0].bands(), pixels)
    assert (pages[0].alpha is not None) == (channels in (2, 4))
    write_pages(tmp_path / f"out{suffix}", pages)
    with Image.open(tmp_path / f"out{suffix}") as written:
        assert_same(pixels, np.asarray(written))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bit_png_keeps_every_bit(tmp_path, channels, suffix):
    pixels = noise(channels, "uint16")
    rows = [row.astype(">u2").tobytes() for row in pixels]
    (tmp_path / "in.png").write_bytes(png_bytes(17, 11, channels, 16, rows))
    write_pages(tmp_path / f"out{suffix}", read_pages(tmp_path / "in.png"))
    assert_same(read_pages(tmp_path / f"out{suffix}")[0].bands(), pixels)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize("dtype", TIFF_DEPTHS)
def test_tiff_keeps_every_depth_in_either_byte_order(tmp_path, order, channels, dtype):
    pixels = noise(channels, dtype)
    (tmp_path / "in.tif").write_bytes(tiff_bytes(pixels, order))
    write_pages(tmp_path / "out.tif", read_pages(tmp_path / "in.tif"))
    assert_same(read_pages(tmp_path / "out.tif")[0].colour, pixels)


def test_sixteen_bit_pgm_keeps_every_bit(tmp_path):
    pixels = noise(1, "uint16")
    contents = b"P5\n17 11\n65535\n" + pixels.astype(">u2").tobytes()
    (tmp_path / "in.pgm").write_bytes(contents)
    pages = read_pages(tmp_path / "in.pgm")
    assert_same(pages[0].colour, pixels)
    write_pages(tmp_path / "out.pgm", pages)
    assert (tmp_path / "out.pgm").read_bytes() == contents


@pytest.mark.parametrize("suffix", [".png", ".gif", ".bmp", ".tif"])
def test_palette_gives_colours_not_indices(tmp_path, suffix):
    indexed = picture(noise(3)).quantize(16)
    indexed.save(tmp_path / f"in{suffix}")
    assert_same(read_pages(tmp_path / f"in{suffix}")[0].colour, indexed.convert("RGB"))


def test_palette_transparency_becomes_alpha(tmp_path):
    indexed = picture(noise(3)).quantize(16)
    indexed.save(tmp_path / "in.png", transparency=3)
    [page] = read_pages(tmp_path / "in.png")
    np.testing.assert_array_equal(page.alpha, np.where(np.asarray(indexed) == 3, 0, 255))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".pbm"])
def test_one_bit_pixels_span_the_whole_range(tmp_path, suffix):
    bits = picture(noise(1)).convert("1")
    bits.save(tmp_path / f"in{suffix}")
    assert_same(read_pages(tmp_path / f"in{suffix}")[0].colour, bits.convert("L"))


def test_white_is_zero_tiff_looks_as_in_a_viewer(tmp_path):
    (tmp_path / "in.tif").write_bytes(tiff_bytes(noise(1), "<", photometric=0))
    assert_same(read_pages(tmp_path / "in.tif")[0].colour, 255 - noise(1))


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb(tmp_path, suffix):
    inks = Image.new("CMYK", (32, 16), (0, 0, 0, 0))
    inks.paste((0, 255, 255, 0), (0, 0, 16, 16))
    inks.save(tmp_path / f"in{suffix}")
    [page] = read_pages(tmp_path / f"in{suffix}")
    red, paper = page.colour[8, 4], page.colour[8, 28]
    assert page.alpha is None
    assert red[0] > 200 and red[1:].max() < 60 and paper.min() > 250


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    blocks = np.kron(noise(1, size=(2, 3)), np.ones((8, 8, 3), np.uint8))
    photo = picture(blocks)
    photo.getexif()[0x0112] = orientation
    photo.save(tmp_path / f"in{suffix}", exif=photo.getexif(), quality=100, lossless=True)
    write_pages(tmp_path / "out.png", read_pages(tmp_path / f"in{suffix}"))
    with Image.open(tmp_path / "out.png") as written:
        shown = np.asarray(ImageOps.exif_transpose(written), dtype=int)
    np.testing.assert_allclose(shown, np.asarray(ImageOps.exif_transpose(photo)), atol=1)


@pytest.mark.parametrize(
    "arrays",
    [
        [noise(1, "uint16", seed=seed) for seed in range(4)],
        [noise(3), noise(1, size=(5, 9)), noise(1, "float32", size=(20, 3))],
    ],
    ids=["alike", "different"],
)
def test_every_page_of_a_tiff_goes_in_and_out(tmp_path, arrays):
    first, *rest = map(picture, arrays)
    first.save(tmp_path / "in.tif", save_all=True, append_images=rest)
    write_pages(tmp_path / "out.tif", read_pages(tmp_path / "in.tif"))
    with Image.open(tmp_path / "out.tif") as written:
        for page, expected in zip(ImageSequence.Iterator(written), arrays, strict=True):
            assert_same(expected, np.asarray(page))


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_animation_keeps_its_frames_and_timing(tmp_path, suffix):
    frames = [picture(noise(3, seed=seed)).quantize(16) for seed in range(3)]
    timing = {"duration": [50, 120, 300], "loop": 0}
    frames[0].save(tmp_path / "in.gif", save_all=True, append_images=frames[1:], **timing)
    write_pages(tmp_path / f"out{suffix}", read_pages(tmp_path / "in.gif"))
    pages = read_pages(tmp_path / f"out{suffix}")
    assert [page.metadata.delay for page in pages] == timing["duration"]
    for page, frame in zip(pages, frames, strict=True):
        assert_same(page.colour, frame.convert("RGB"))


@pytest.mark.parametrize("channels", [1, 3])
def test_gif_holds_all_256_greys(tmp_path, channels):
    greys = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    write_pages(tmp_path / "out.gif", [Page(greys.repeat(channels, axis=2))])
    with Image.open(tmp_path / "out.gif") as written:
        assert_same(greys, written.convert("L"))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_colour_profile_and_resolution_are_kept(tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture(noise(3)).save(tmp_path / "in.tif", icc_profile=profile, dpi=(300, 300))
    write_pages(tmp_path / f"out{suffix}", read_pages(tmp_path / "in.tif"))
    with Image.open(tmp_path / f"out{suffix}") as written:
        assert written.info["icc_profile"] == profile
        assert list(map(float, written.info["dpi"])) == pytest.approx([300, 300], abs=0.1)


@pytest.mark.parametrize(
    "name", ["my photo [1].PNG", "图像 (2).png", "a.png[page=3].png", "%d.png"]
)
def test_names_are_only_names(tmp_path, name):
    write_pages(tmp_path / name, [Page(noise(3))])
    assert os.listdir(tmp_path) == [name]
    assert_same(read_pages(tmp_path / name)[0].colour, noise(3))


@pytest.mark.parametrize("kind", ["PNG", "BMP", "PPM", "TIFF", "JPEG", "WEBP", "GIF"])
@pytest.mark.parametrize("name", ["a.jpg", "a.bmp", "a.pgm", "a"])
def test_contents_count_for_more_than_the_suffix(tmp_path, kind, name):
    picture(noise(3)).save(tmp_path / name, kind)
    with Image.open(tmp_path / name) as image:
        assert_same(read_pages(tmp_path / name)[0].colour, image.convert("RGB"))


def test_a_changed_file_is_read_afresh(tmp_path):
    for seed in range(3):
        picture(noise(3, seed=seed)).save(tmp_path / "in.png")
        assert_same(read_pages(tmp_path / "in.png")[0].colour, noise(3, seed=seed))


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1)])
def test_thin_images_keep_their_axes(tmp_path, size):
    write_pages(tmp_path / "thin.png", [Page(noise(3, size=size))])
    assert_same(read_pages(tmp_path / "thin.png")[0].colour, noise(3, size=size))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".gif", ".bmp", ".ppm"])
@pytest.mark.parametrize("kept", [0, 0.002, 0.6])
def test_a_file_cut_short_is_refused(tmp_path, suffix, kept):
    path = tmp_path / f"cut{suffix}"
    picture(noise(3, size=(90, 90))).save(path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(ValueError, match=r"cannot read .*cut\.\w+: \S.*\Z"):
        read_pages(path)


def test_a_stack_cut_short_is_refused(tmp_path):
    path = tmp_path / "cut.tif"
    first, *rest = (picture(noise(1, size=(80, 80), seed=seed)) for seed in range(5))
    first.save(path, save_all=True, append_images=rest)
    os.truncate(path, int(path.stat().st_size * 0.7))
    with pytest.raises(ValueError, match="cannot read"):
        read_pages(path)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("huge.png", png_bytes(90_000, 90_000, 3, 8, [b"0"]), "90000×90000 pixels"),
        ("huge.pgm", b"P5 900000 900000 255 0", "900000×900000 pixels"),
        ("page.png", b"<html>Not found</html>", "not a PNG, JPEG"),
        ("numbers.png", b"2 2\n1 2\n3 4\n", "not a PNG, JPEG"),
        ("short.png", png_bytes(2, 9, 1, 8, [b"01"]), "Not enough image data"),
        ("bright.pgm", b"P2 1 1 255 300", "maximum of 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_say_why(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_pages(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "pages", "message"),
    [
        ("a.jpg", [Page(noise(1, "uint16"))], "JPEG cannot hold uint16 pixels; use .png or .tif"),
        ("a.png", [Page(noise(1, "float32"))], "PNG cannot hold float32 pixels; use .tif"),
        ("a.png", [Page(noise(1))] * 2, "PNG cannot hold 2 pages; use .tif"),
        ("a.gif", [Page(noise(1)), Page(noise(3))], "pages that differ"),
        ("a.jpg", [Page.from_bands(noise(4), Metadata())], "JPEG cannot hold transparency"),
        ("a.gif", [Page.from_bands(noise(4), Metadata())], "GIF cannot hold partial transparency"),
        ("a.pgm", [Page(noise(3))], "PGM cannot hold colour"),
        ("a.webp", [Page(noise(3, size=(1, 20_000)))], "WebP cannot hold 20000×1 pixels"),
        ("a.doc", [Page(noise(3))], "end its name in one of .png"),
    ],
)
def test_a_format_that_would_lose_something_is_refused(tmp_path, name, pages, message):
    with pytest.raises(ValueError, match=message):
        write_pages(tmp_path / name, pages)
    assert os.listdir(tmp_path) == []


def test_opaque_alpha_is_no_obstacle_to_jpeg(tmp_path):
    grey = np.full((8, 8, 3), 90, np.uint8)
    write_pages(tmp_path / "out.jpg", [Page(grey, np.full((8, 8), 255, np.uint8))])
    assert_same(read_pages(tmp_path / "out.jpg")[0].bands(), grey)


@pytest.mark.parametrize("poster", [False, True])
def test_an_animated_png_gives_every_frame(tmp_path, poster):
    frames, notes = [noise(4, seed=seed) for seed in range(3)], PngImagePlugin.PngInfo()
    notes.add_text("Comment", "x" * 5000)
    first, *rest = map(picture, frames)
    options = {"append_images": rest, "pnginfo": notes, "default_image": poster, "loop": 2}
    first.save(tmp_path / "in.png", save_all=True, **options)
    write_pages(tmp_path / "out.png", read_pages(tmp_path / "in.png"))
    for page, frame in zip(read_pages(tmp_path / "out.png"), frames[poster:], strict=True):
        assert_same(page.bands(), frame)
        assert page.metadata.plays == 2


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_cut_anywhere_is_refused_or_complete(tmp_path, kind):
    path = tmp_path / "cut"
    first, *rest = (picture(noise(3, size=(3, 4), seed=seed)).quantize(4) for seed in range(3))
    if kind == "TIFF":  # or palettes would make up most of it
        first, *rest = (frame.convert("RGB") for frame in (first, *rest))
    first.save(path, kind, save_all=True, append_images=rest, duration=50)
    whole = [page.colour for page in read_pages(path)]
    assert len(whole) == 3
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with suppress(ValueError):
            np.testing.assert_array_equal([page.colour for page in read_pages(path)], whole)


def test_a_gif_keeps_its_transparency_and_plays_once(tmp_path):
    holes = [np.where(noise(1, seed=seed)[..., 0] > 99, 255, 0).astype("u1") for seed in (1, 2)]
    once = Metadata(plays=1)
    write_pages(tmp_path / "out.gif", [Page(noise(3), alpha, once) for alpha in holes])
    for page, alpha in zip(read_pages(tmp_path / "out.gif"), holes, strict=True):
        np.testing.assert_array_equal(page.alpha, alpha)
        np.testing.assert_array_equal(page.colour[alpha > 0], noise(3)[alpha > 0])
        assert page.metadata.plays == 1


@pytest.mark.parametrize(
    ("contents", "samples", "maximum"),
    [
        (b"P5 2 1 4095\n\x0d\x3e\x00\x01", np.array([[3390, 1]], "u2"), 4095),
        (b"P2\n# a note\n2 1\n4095\n3390 # another\n1\n", np.array([[3390, 1]], "u2"), 4095),
        (b"P5 2 1 100\n\x32\x01", np.array([[50, 1]], "u1"), 100),
        (b"P6 1 1 1023\n\x03\xff\x00\x01\x01\x00", np.array([[[1023, 1, 256]]], "u2"), 1023),
    ],
)
def test_netpbm_samples_keep_their_values_and_maximum(tmp_path, contents, samples, maximum):
    (tmp_path / "in.pnm").write_bytes(contents)
    write_pages(tmp_path / "out.pnm", read_pages(tmp_path / "in.pnm"))
    [page] = read_pages(tmp_path / "out.pnm")
    assert_same(page.colour, samples)
    assert page.metadata.maximum == maximum


def test_a_sixteen_bit_png_keeps_its_metadata(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    write_pages(tmp_path / "out.png", [Page(noise(3, "uint16"), None, Metadata(profile))])
    [page] = read_pages(tmp_path / "out.png")
    assert_same(page.colour, noise(3, "uint16"))
    assert page.metadata.profile == profile


@pytest.mark.parametrize("suffix", [".bmp", ".ppm", ".png", ".jpg", ".gif", ".webp", ".tif"])
def test_a_full_disk_leaves_the_old_file(tmp_path, suffix):
    """A limit on the size of files makes the system take part of a write, as a full disk does."""
    resource, path = pytest.importorskip("resource"), tmp_path / f"out{suffix}"
    pages, limits = [Page(noise(3, size=(40, 40)))], resource.getrlimit(resource.RLIMIT_FSIZE)
    write_pages(path, pages)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 10, limits[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*out{suffix}"):
            write_pages(path, pages)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
