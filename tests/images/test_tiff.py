"""TIFF as microscopy and mapping use it."""

import os
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pixel_samples import assert_near, assert_same, noise, picture, ramp
from tifffile import TiffFile, TiffWriter, imread, imwrite

from convpool.cli import main
from convpool.imagefiles import read_pages, write_pages

UNCHANGED = ("--kernel", "1")
STACK = noise(6, "uint16", size=(3, 2, 8))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read():
    [page] = read_pages("in.tif")
    return page


def filtered(*options):
    assert main(["filter", "in.tif", "-o", "out.tif", *options]) == 0
    return imread("out.tif")


@pytest.mark.parametrize("bands", [2, 3, 4, 5])
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_separate_planes_are_bands_and_stay_apart(bands, tile):
    planes = np.arange(bands * 12, dtype=np.uint8).reshape(bands, 2, 6)
    imwrite("in.tif", planes, photometric="minisblack", planarconfig="separate", tile=tile)
    assert_same(read().colour, np.moveaxis(planes, 0, -1))
    assert_array_equal(filtered(*UNCHANGED), planes)
    with TiffFile("out.tif") as tiff:
        assert tiff.pages[0].photometric == tifffile.PHOTOMETRIC.MINISBLACK


@pytest.mark.parametrize(
    "codec", ["zstd", "lzma", "lerc", "jpeg2000", "lzw", "zlib", "packbits", "png", "jpegxl"]
)
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_every_codec_gives_the_pixels_or_if_cut_a_refusal(codec, tile):
    pixels = noise(1, "uint16", size=(40, 50))
    imwrite("in.tif", pixels[..., 0], compression=codec, tile=tile)
    assert_same(read().colour, pixels)
    os.truncate("in.tif", os.path.getsize("in.tif") // 2)
    with pytest.raises(ValueError, match="cut short"):
        read()


@pytest.mark.parametrize(
    ("mode", "codec"), [("1", "group4"), ("1", "group3"), ("RGB", "jpeg"), ("YCbCr", "tiff_lzw")]
)
def test_libtiffs_files_look_as_they_do_to_it(mode, codec):
    image = picture(ramp()).convert(mode)
    image.save("in.tif", compression=codec)
    assert_near(read().colour, np.atleast_3d(image.convert("L" if mode == "1" else "RGB")), 6)


def test_lerc_keeps_its_nans():
    heights = noise(1, "float32", size=(16, 32))[..., 0]
    heights[3, 5:9] = np.nan
    strip = imagecodecs.lerc_encode(heights, masks=~np.isnan(heights), version=4)
    imwrite("in.tif", iter([strip]), shape=heights.shape, dtype="float32", compression="lerc")
    assert_same(read().colour, heights)


def test_a_jpeg_tile_that_lost_its_data_is_refused():
    imwrite("in.tif", noise(3, size=(32, 32)), compression="jpeg", tile=(32, 32))
    assert read().colour.shape == (32, 32, 3)
    with TiffFile("in.tif", mode="r+") as tiff:
        sizes = tiff.pages[0].tags["TileByteCounts"]
        sizes.overwrite(sizes.value[0] - 200)
    with pytest.raises(ValueError, match="premature end"):
        read()


@pytest.mark.parametrize(
    "options", [{"imagej": True, "truncate": True}, {"imagej": True}, {"ome": True}, {}], ids=str
)
def test_a_stack_cut_anywhere_is_refused_or_complete(options):
    stack = noise(2, "uint16", size=(10, 3))
    imwrite("in.tif", stack, metadata={"axes": "ZYX"}, **options)
    assert len(read_pages("in.tif")) == 10
    for size in range(os.path.getsize("in.tif"), 0, -7):
        os.truncate("in.tif", size)
        with suppress(ValueError):
            assert_array_equal([page.colour[..., 0] for page in read_pages("in.tif")], stack)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_odd_depths_keep_their_values(bits):
    pixels = noise(1, "uint16", size=(5, 8)) >> (16 - bits)
    imwrite("in.tif", pixels[..., 0], bitspersample=bits)
    assert_same(read().colour, pixels)
    opaque = np.dstack([pixels, np.full_like(pixels, 2**bits - 1)])
    imwrite("in.tif", opaque, bitspersample=bits, planarconfig="contig", extrasamples=[2])
    assert read().alpha is not None and read().is_opaque


@pytest.mark.parametrize(("stored", "held"), [("f2", "f4"), ("i8", "f8"), ("f8", "f8")])
def test_other_depths_are_held_exactly(stored, held):
    pixels = noise(1, "float64")[..., 0].astype(stored)
    imwrite("in.tif", pixels)
    assert_array_equal(filtered(*UNCHANGED), pixels.astype(held), strict=True)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(np.ones((2, 2), complex), "complex"), (np.full((2, 2), 2**60 + 1), "would round")],
)
def test_pixels_that_cannot_be_held_are_refused(pixels, message):
    imwrite("in.tif", pixels)
    with pytest.raises(ValueError, match=message):
        read()


def test_a_huge_claim_is_refused_before_decoding():
    imwrite("in.tif", noise(3), compression="zlib", metadata=None)
    with TiffFile("in.tif", mode="r+") as tiff:
        for name in "ImageWidth", "ImageLength":
            tiff.pages[0].tags[name].overwrite(90_000)
    with pytest.raises(ValueError, match="90000×90000"):
        read()


def test_one_large_compressed_strip_is_read():
    imwrite("in.tif", np.full((7000, 10_000), 7, np.uint8), compression="zlib", rowsperstrip=7000)
    assert read().colour[-1, -1] == 7


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("space", ["cielab", "icclab"])
def test_lab_becomes_srgb(space, dtype):
    lab = np.array([[[54.29, 80.8, 69.89], [100, 0, 0], [48.28, -10.59, -36.4]]])  # under D50
    full = np.iinfo(dtype).max
    unit, offset = (full + 1) / 256, (0, 128, 128) if space == "icclab" else 0
    stored = ((lab + offset) * (full / 100, unit, unit)).round().astype(int).astype(dtype)
    imwrite("in.tif", stored, photometric=space)
    shown = read().colour / full * 255
    assert_near(shown[:, :2], [[[255, 0, 0], [255, 255, 255]]], levels=3)
    assert_near(shown[:, 2:], as_pillow_shows(lab[:, 2:]), levels=3)


def as_pillow_shows(lab):
    """By Pillow's own Little CMS, which takes a and b as signed bytes."""
    stored = (lab * (2.55, 1, 1)).round().astype(int).astype(np.uint8)
    return Image.frombytes("LAB", (lab.shape[1], 1), stored.tobytes()).convert("RGB")


@pytest.mark.parametrize(("photometric", "bands"), [("minisblack", 2), ("rgb", 4), ("rgb", 6)])
def test_an_unspecified_band_is_like_the_others(photometric, bands):
    pixels = np.full((3, 3, bands), 0, np.uint16)
    pixels[1, 1] = 9000
    extras = [0] * (bands - (3 if photometric == "rgb" else 1))
    imwrite("in.tif", pixels, photometric=photometric, extrasamples=extras, planarconfig="contig")
    assert read().alpha is None
    assert filtered("--kernel", "box")[1, 1].tolist() == [1000] * bands
    with TiffFile("out.tif") as tiff:
        assert list(tiff.pages[0].extrasamples) == extras


def test_alpha_is_the_band_that_the_tags_name():
    pixels = np.array([[[10, 20, 30, 51, 40]]], np.uint8)
    imwrite(
        "in.tif",
        pixels,
        photometric="rgb",
        planarconfig="contig",
        extrasamples=["assocalpha", "unspecified"],
    )
    assert (read().colour.tolist(), read().alpha.tolist()) == ([[[50, 100, 150, 200]]], [[51]])


@pytest.mark.parametrize("described", [None, {}])
@pytest.mark.parametrize("subifds", [0, 1])
def test_overviews_are_no_pages(described, subifds):
    with TiffWriter("in.tif") as tiff:
        tiff.write(ramp(), subifds=subifds, metadata=described)
        tiff.write(ramp()[::2, ::2], subfiletype=1, metadata=described)
    assert main(["filter", "in.tif", "-o", "out.png", *UNCHANGED]) == 0
    assert_same(ramp(), Image.open("out.png"))


def test_plain_pages_keep_their_order_and_a_small_one_is_no_overview():
    arrays = [ramp(), ramp()[::2, ::2], ramp()[::-1]]
    for pixels in arrays:
        imwrite("in.tif", pixels, append=True, metadata=None)
    write_pages("out.tif", read_pages("in.tif"))
    for page, pixels in zip(read_pages("out.tif"), arrays, strict=True):
        assert_same(page.colour, pixels)


def test_plain_pages_that_are_alike_stay_one_sequence():
    imwrite("in.tif", STACK[:, 0], photometric="minisblack", metadata=None)
    assert_array_equal(filtered(*UNCHANGED), STACK[:, 0])


def test_one_of_a_set_of_ome_files_is_read_alone_with_its_scale():
    imwrite("in.tif", STACK[0], ome=True, metadata={"axes": "ZYX", "PhysicalSizeX": 0.5})
    elsewhere = '<TiffData FirstC="1"><UUID FileName="other.tif">urn:uuid:1</UUID></TiffData>'
    xml = tifffile.tiffcomment("in.tif").replace('SizeC="1"', 'SizeC="2"')
    tifffile.tiffcomment("in.tif", xml.replace("</Pixels>", elsewhere + "</Pixels>"))
    assert_array_equal(filtered(*UNCHANGED), STACK[0])
    assert read_pages("out.tif")[1].metadata.ome["PhysicalSizeX"] == "0.5"


def test_gdals_mask_page_is_alpha():
    shown = noise(1, size=(48, 64))[..., 0] > 99
    with TiffWriter("in.tif") as tiff:
        tiff.write(ramp(), metadata=None)
        tiff.write(shown, subfiletype=4, photometric="mask", metadata=None)
    assert_array_equal(read().alpha, shown * 255)


def test_a_compressed_mask_stays_small():
    mask = np.zeros((2000, 2000), np.uint8)
    mask[500:900, 700:1500] = 255
    imwrite("in.tif", mask, compression="zlib")
    assert_array_equal(filtered(*UNCHANGED), mask)
    assert os.path.getsize("out.tif") < 2 * os.path.getsize("in.tif")


@pytest.mark.parametrize(("options", "pixel"), [((), 0.325), (("--resize", "50%"), 0.65)])
def test_an_imagej_stack_keeps_its_axes_and_scale(options, pixel):
    described = {"axes": "ZCYX", "unit": "um", "spacing": 2.5, "Labels": list("abcdef"), "max": 9}
    imwrite("in.tif", STACK, imagej=True, resolution=(1 / 0.325,) * 2, metadata=described)
    result = filtered(*UNCHANGED, *options)
    assert options or np.array_equal(result, STACK)
    with TiffFile("out.tif") as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes) == ("imagej", "ZCYX")
        assert tiff.pages[0].resolution == pytest.approx((1 / pixel,) * 2)
        assert tiff.pages[0].resolutionunit == tifffile.RESUNIT.NONE
        kept = tiff.imagej_metadata
    assert (kept["unit"], kept["spacing"], kept["Labels"]) == ("um", 2.5, list("abcdef"))
    assert "max" not in kept


@pytest.mark.parametrize(("options", "pixel"), [((), 0.325), (("--resize", "50%"), 0.65)])
def test_an_ome_stack_keeps_its_axes_and_scale(options, pixel):
    described = {"axes": "ZCYX", "PhysicalSizeX": 0.325, "PhysicalSizeXUnit": "µm"}
    described |= {"Channel": {"Name": ["DAPI", "α & <β>"]}, "Plane": {"DeltaT": list(range(6))}}
    imwrite("in.tif", STACK, ome=True, metadata=described | {"PhysicalSizeZ": 2.5})
    result = filtered(*UNCHANGED, "--dtype", "float32", *options)
    assert options or np.array_equal(result, STACK)
    with TiffFile("out.tif") as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes) == ("ome", "ZCYX")
        kept = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (kept["PhysicalSizeX"], kept["PhysicalSizeXUnit"]) == (pixel, "µm")
    assert (kept["PhysicalSizeZ"], kept["Type"]) == (2.5, "float")
    assert [channel["Name"] for channel in kept["Channel"]] == ["DAPI", "α & <β>"]
    assert [plane["DeltaT"] for plane in kept["Plane"]] == list(range(6))


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}], ids=str)
@pytest.mark.parametrize("axes", ["TZYXS", "TYXS", "TZCYX", "CYX", "YX"])
def test_any_stack_comes_back_as_it_was_and_a_part_as_plain_pages(kind, axes):
    shape = [{"T": 2, "Z": 5, "C": 2, "Y": 6, "X": 7, "S": 3}[axis] for axis in axes]
    stack = noise(shape[-1], size=shape[:-1])
    imwrite("in.tif", stack, metadata={"axes": axes}, **kind)
    pages = read_pages("in.tif")
    write_pages("out.tif", pages)
    with TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == axes
        assert_array_equal(tiff.asarray(), stack)
    for part in pages[:1], pages[:3]:
        write_pages("part.tif", part)
        assert_array_equal([p.colour for p in read_pages("part.tif")], [p.colour for p in part])


def test_each_image_of_an_ome_file_keeps_its_own_scale():
    with TiffWriter("in.tif", ome=True) as tiff:
        tiff.write(STACK, metadata={"axes": "ZCYX", "PhysicalSizeX": 0.5})
        tiff.write(ramp(), metadata={"PhysicalSizeX": 4.0})
    write_pages("out.tif", read_pages("in.tif"))
    sizes = [float(page.metadata.ome["PhysicalSizeX"]) for page in read_pages("out.tif")]
    assert sizes == [0.5] * 6 + [4]


def save_map(pixels, centred=False, nodata=None, rotated=False):
    """30 m cells, with a corner or the first cell's centre at 500000, 4000000."""
    keys = (1, 1, 0, 3, 1025, 0, 1, 1 + centred, 1026, 34737, 8, 0, 3072, 0, 1, 32633)
    tags = [(34735, "H", 16, keys), (34737, "s", 0, "UTM 33N|")]
    if rotated:
        tags += [(34264, "d", 16, (24, 18, 0, 5e5, 18, -24, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1))]
    else:
        tags += [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    tags += [(42113, "s", 0, nodata)] * bool(nodata)
    imwrite("in.tif", pixels, extratags=tags, metadata=None)


def map_tags():
    with TiffFile("out.tif") as tiff:
        return tiff.geotiff_metadata


@pytest.mark.parametrize(
    ("options", "centred", "cell", "shift"),
    [
        ((), False, 30, 0),
        (("--resize", "50%"), False, 60, 0),
        (("--resize", "50%"), True, 60, 15),
        (("--border", "valid"), False, 30, 30),
        (("--resize", "50%", "--border", "valid"), True, 60, 75),
    ],
)
def test_a_map_stays_in_its_place(options, centred, cell, shift):
    save_map(np.ones((8, 12), np.float32), centred)
    filtered(*options)
    tags = map_tags()
    assert (tags["ProjectedCSTypeGeoKey"], tags["GTCitationGeoKey"]) == (32633, "UTM 33N")
    assert tags["ModelPixelScale"] == [cell, cell, 0]
    assert tags["ModelTiepoint"] == [0, 0, 0, 5e5 + shift, 4e6 - shift, 0]


def test_a_rotated_map_stays_in_its_place():
    save_map(np.ones((8, 12), np.float32), rotated=True)
    filtered("--resize", "50%", "--border", "valid")
    assert map_tags()["ModelTransformation"][:2] == [[48, 36, 0, 500_084], [36, -48, 0, 3_999_988]]


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("int16", "-9999"), ("float32", "nan"), ("float32", "-3.40282346638529e+38")],
)
@pytest.mark.parametrize("options", [("--kernel", "box"), (*UNCHANGED, "--resize", "12x8")])
def test_cells_without_data_are_left_out_and_stay_so(dtype, nodata, options):
    heights = np.full((8, 12), 10, dtype)
    heights[3, 3] = float(nodata)
    save_map(heights, nodata=nodata)
    assert_allclose(filtered(*options), heights, rtol=1e-6)
    assert_array_equal(read_pages("out.tif")[0].metadata.nodata, float(nodata))


def test_a_real_result_never_passes_for_a_missing_one():
    heights = np.arange(100, 196, dtype=np.int16).reshape(8, 12)
    heights[3, 3] = -9999
    save_map(heights, nodata="-9999")
    result = filtered(*UNCHANGED, "--normalize", "--dtype", "uint8")
    assert read_pages("out.tif")[0].metadata.nodata == 0
    assert_array_equal(result == 0, heights == -9999)
    assert (result[0, 0], result[-1, -1]) == (1, 255)
