"""JPEG, AVIF and HEIC, and their EXIF."""

import io
import os

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from pixel_samples import assert_near, assert_same, noise, picture, ramp

from convpool.imagefiles import Metadata, Page, read_pages, write_pages

END = b"\xff\xd9"
CODINGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]
UNTIDY = {
    "tidy": lambda data: data,
    "stray bytes": lambda data: data.replace(b"\xff\xdb", b"abc\xff\xdb", 1),
    "odd version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    "padding": lambda data: data[:-2] + bytes(400) + END,
    "a video after it": lambda data: data + b"ftypmp42" * 9,
}


def jpeg(**options):
    buffer = io.BytesIO()
    picture(noise(3, size=(64, 80))).save(buffer, "JPEG", **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (tmp_path / "photo").write_bytes(contents)
        [page] = read_pages(tmp_path / "photo")
        return page

    return read


@pytest.mark.parametrize("coding", CODINGS, ids=str)
@pytest.mark.parametrize("untidy", UNTIDY)
def test_an_untidy_jpeg_is_read_only_if_it_is_whole(read, coding, untidy):
    data, spoil = jpeg(**coding), UNTIDY[untidy]
    assert_same(read(spoil(data)).colour, Image.open(io.BytesIO(data)))
    for kept in 0.3, 0.5, 0.9:
        with pytest.raises(ValueError, match="cannot read"):
            read(spoil(data[: int(len(data) * kept)] + END))


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_jpeg_that_lost_its_middle_is_refused(read, coding):
    data = jpeg(**coding)
    start = data[: len(data) // 4]
    for damaged in start + data[-len(data) // 4 :], start + bytes(len(data)) + END:
        with pytest.raises(ValueError, match="cannot read"):
            read(damaged)


def test_a_jpeg_that_lacks_only_its_end_marker_is_read(read):
    assert_same(read(jpeg()[:-2]).colour, read(jpeg()).colour)


def test_ultra_hdr_gives_the_picture_that_any_viewer_shows(read):
    light = np.dstack([ramp() / 128, np.ones((48, 64))]).astype(np.float16)
    data = imagecodecs.ultrahdr_encode(light)
    assert_same(read(data).colour, Image.open(io.BytesIO(data)))


def heic(pixels, **options):
    buffer, mode = io.BytesIO(), "RGB;16" if pixels.itemsize == 2 else "RGB"
    image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(buffer, quality=-1, chroma=444, **options)
    return buffer.getvalue()


def avif(pixels, **options):
    buffer = io.BytesIO()
    picture(pixels).save(buffer, "AVIF", quality=100, subsampling="4:4:4", **options)
    return buffer.getvalue()


@pytest.mark.parametrize("encode", [avif, heic])
def test_avif_and_heic_are_read_upright_and_whole(read, encode):
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Make: "Acme"})
    data = encode(ramp(50, 66), exif=exif.tobytes())
    page = read(data)
    assert_near(page.colour, np.rot90(ramp(50, 66), -1), levels=2)
    assert page.metadata.exif == {Base.Make: "Acme"}
    with pytest.raises(ValueError, match="cannot read"):
        read(data[: -len(data) // 4])


def test_ten_bit_photographs_come_in_sixteen(read):
    deep = ramp().astype(np.uint16) * 257 + 128
    for data in heic(deep), imagecodecs.avif_encode(deep >> 6, bitspersample=10):
        assert_near(read(data).colour, deep, levels=192)  # three steps of ten bits


@pytest.fixture
def holiday(tmp_path):
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Make: "Acme", Base.Copyright: "Ann"})
    exif[IFD.Exif] = {Base.ISOSpeedRatings: 400, Base.MakerNote: b"near the harbour"}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 8.0, 15.0)}

    def save(suffix):
        picture(ramp()).save(tmp_path / f"in{suffix}", exif=exif.tobytes())
        return read_pages(tmp_path / f"in{suffix}")

    return save


@pytest.mark.parametrize("source", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("asked", [False, True])
def test_exif_is_kept_upright_and_its_location_only_if_asked(
    tmp_path, holiday, source, suffix, asked
):
    path = tmp_path / f"out{suffix}"
    write_pages(path, holiday(source), **({"keep_location": True} if asked else {}))
    with Image.open(path) as written:
        exif = written.getexif()
        assert written.size == (48, 64) and Base.Orientation not in exif
        assert (exif[Base.Make], exif[Base.Copyright]) == ("Acme", "Ann")
        assert exif.get_ifd(IFD.Exif) == {Base.ISOSpeedRatings: 400}
        assert exif.get_ifd(IFD.GPSInfo).get(GPS.GPSLatitude) == ((48, 8, 15) if asked else None)
    assert b"harbour" not in path.read_bytes()


def test_garbled_exif_costs_no_picture(tmp_path, read):
    assert read(jpeg(exif=b"Exif\0\0nonsense")).colour.shape == (64, 80, 3)
    tags = {Base.Make: "Acme", IFD.Exif: {Base.ExifVersion: b"0230", Base.FocalLength: 5.0}}
    tags[IFD.GPSInfo] = {GPS.GPSAltitude: "high"}
    write_pages(tmp_path / "out.jpg", [Page(ramp(), None, Metadata(exif=tags))], keep_location=True)
    del tags[IFD.GPSInfo]
    assert read_pages(tmp_path / "out.jpg")[0].metadata.exif == tags
    assert sorted(os.listdir(tmp_path)) == ["out.jpg", "photo"]
