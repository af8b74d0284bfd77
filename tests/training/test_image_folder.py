import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from convpool.training import image_folder

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.integers(256, size=shape or (16, 16), dtype=np.uint8)


def write(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = noise() if pixels is None else pixels
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def fill(root, *folders, count=5):
    for folder in folders:
        for number in range(count):
            write(root / folder / f"{number}.png")


def load(folder, **options):
    notes = []
    return image_folder.load(folder, say=notes.append, **options), "\n".join(notes)


def by_file(data):
    splits = data.train, data.test
    return {
        file: image.numpy() for s in splits for file, image in zip(s.files, s.images, strict=True)
    }


def test_each_class_is_split_by_the_seed(tmp_path):
    for name, count in {"many": 20, "pair": 2, "single": 1}.items():
        fill(tmp_path, name, count=count)
    data, notes = load(tmp_path)
    assert data.classes == ("many", "pair", "single")
    assert data.train.labels.bincount().tolist() == [16, 1, 1]
    assert data.test.labels.bincount().tolist() == [4, 1]
    assert "single has one image" in notes
    assert len(by_file(data)) == 23
    for split in (data.train, data.test):
        assert [data.classes[n] for n in split.labels] == [Path(f).parent.name for f in split.files]
    assert load(tmp_path)[0].checksum == data.checksum
    assert load(tmp_path, seed=1)[0].test.files != data.test.files
    assert len(load(tmp_path, validation=0.5)[0].test) == 11


def test_strays_are_counted_and_unreadable_images_named(tmp_path):
    fill(tmp_path, "a", "b", "b/nested", ".ipynb_checkpoints", "__MACOSX/a", "runs/1")
    expected = 15
    for name in (
        "notes.txt",
        "a/Thumbs.db",
        "a/.DS_Store",
        "a/._0.png",
        "runs/1/resume.safetensors",
    ):
        (tmp_path / name).write_text("no image")
    (tmp_path / "empty").mkdir()
    write(tmp_path / "cover.png")
    (tmp_path / "a/cut.png").write_bytes((tmp_path / "a/0.png").read_bytes()[:100])
    (tmp_path / "a/blank.JPG").touch()
    (tmp_path / "a/gone.png").symlink_to("nowhere")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "a/pipe.png")
    write(tmp_path / "b/nan.tif", np.full((16, 16), np.nan, np.float32))
    data, notes = load(tmp_path)
    assert (data.classes, len(by_file(data))) == (("a", "b"), expected)
    for words in ("4 stray files", "cover.png", "cut.png", "blank.JPG", "gone", "pipe", "nan.tif"):
        assert words in notes


def test_odd_names_are_classes_like_any_other(tmp_path):
    names = ["$x^$", "10", "[red] a,b", "café", "train", "猫"]
    fill(tmp_path, *(unicodedata.normalize("NFD", name) for name in names), count=2)
    assert load(tmp_path)[0].classes == tuple(names)


@pytest.mark.parametrize(
    ("folders", "held_out"),
    [
        (["train/a", "train/b", "test/a", "test/b"], "test"),
        (["set/Training/a", "set/Training/b", "set/valid/b", "set/test/a"], "set/valid"),
        (["seg_train/a", "seg_train/b", "seg_test/a", "samples"], "seg_test"),
        (["train/a", "train/b", "test"], "train"),  # its test images have no labels
        (["pets/pets/a", "pets/pets/b"], "pets"),
    ],
)
def test_a_folders_own_split_is_kept(tmp_path, folders, held_out):
    fill(tmp_path, *folders)
    data, _ = load(tmp_path)
    assert data.classes == ("a", "b")
    assert all(file.startswith(held_out) for file in data.test.files)
    assert not {*data.train.files} & {*data.test.files}
    assert [data.classes[n] for n in data.test.labels] == [
        Path(f).parent.name for f in data.test.files
    ]


def test_a_picture_is_the_same_however_it_was_saved(tmp_path):
    grey, opaque = noise(20, 14), np.full((20, 14), 255, np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    write(tmp_path / "a/plain.png", grey)
    write(tmp_path / "a/deep.png", grey.astype(np.uint16) * 257)
    write(tmp_path / "a/float.tif", grey / np.float32(255))
    write(tmp_path / "a/rgb.BMP", np.dstack([grey] * 3))
    write(tmp_path / "b/rgba.png", np.dstack([grey] * 3 + [opaque]))
    write(tmp_path / "b/palette.gif", grey)
    write(tmp_path / "b/turned.png", np.rot90(grey), exif=turned)
    write(tmp_path / "b/black ink.png", np.dstack([0 * grey, 255 - grey]))
    write(tmp_path / "b/white ink.png", np.dstack([opaque, grey]))
    images = by_file(load(tmp_path)[0])
    assert len(images) == 9
    for name, image in images.items():
        assert np.array_equal(image, grey[None]), name


def test_mixed_sizes_and_colours_are_brought_to_one(tmp_path):
    photo, grey = noise(150, 200, 3), noise(48, 64)
    for number in range(3):
        write(tmp_path / f"a/{number}.png", photo)
    write(tmp_path / "b/grey.png", grey)
    write(tmp_path / "b/tiny.jpg", noise(1, 3, 3))
    data, _ = load(tmp_path)
    assert data.preprocessing.shape == (3, 48, 64)
    exact = torch.from_numpy(photo).permute(2, 0, 1)[None].double()
    [expected] = interpolate(exact, (48, 64), mode="bilinear", antialias=True).numpy()
    assert np.abs(by_file(data)["a/0.png"] - expected).max() < 0.501
    assert np.array_equal(by_file(data)["b/grey.png"], [grey] * 3)
    assert load(tmp_path, size=(20, 30))[0].train.images.shape[1:] == (3, 20, 30)


def write_deep(root, images):
    """Two classes that both hold `images`, split so that all are trained on."""
    for folder in ("train/a", "train/b", "test/a"):
        for number, image in enumerate(images):
            write(root / folder / f"{number}.tif", image)


@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [
        (np.uint16, 0, 16),  # a 12-bit camera
        (np.uint16, 30_900, 1),
        (np.int32, -2_000_000_000, 1),  # float32 could not tell these levels apart
        (np.float32, 273.15, 0.01),
        (np.float32, 0, 1e-20),
    ],
)
def test_deep_images_keep_their_contrast_wherever_their_levels_lie(tmp_path, dtype, offset, step):
    grey = rng.permutation(256).reshape(16, 16)
    write_deep(tmp_path, [(offset + step * grey).astype(dtype)])
    assert np.abs(load(tmp_path)[0].test.images.numpy() - grey).max() <= 1


@pytest.mark.parametrize(
    ("fills", "share"),
    [([-9999], 0.002), ([-9999], 0.6), ([-3.4e38, -9999, 65535], 0.05), (range(9, 999), 0.0003)],
)
def test_outliers_do_not_set_the_range(tmp_path, fills, share):
    images = rng.uniform(0.1, 0.8, (8, 48, 48)).astype(np.float32)
    is_outlier = rng.random(images.shape) < share
    write_deep(tmp_path, np.where(is_outlier, rng.choice(fills, images.shape), images).astype("f4"))
    data, _ = load(tmp_path)
    real = data.test.images.numpy()[:, 0][~is_outlier]
    assert np.ptp(real) > 160
    assert np.corrcoef(real, images[~is_outlier])[0, 1] > 0.999


def test_an_outlier_does_not_spread_when_an_image_shrinks(tmp_path):
    ramp = np.tile(np.linspace(0.1, 0.8, 96, dtype=np.float32), (96, 1))
    holed = ramp.copy()
    holed[4::8, 4::8] = -9999
    write_deep(tmp_path, [ramp, holed])
    whole, with_holes = load(tmp_path, size=(12, 12))[0].test.images.int()
    assert (whole - with_holes).abs().max() <= 6  # one pixel in 64 has turned black


def test_rare_spots_on_a_flat_background_keep_their_levels(tmp_path):
    images = np.full((2, 64, 64), 100, np.uint16)
    images[:, 9, 9] = 151, 355
    write_deep(tmp_path, images)
    assert load(tmp_path)[0].test.images.unique().tolist() == [0, 51, 255]


def test_held_out_images_do_not_set_the_range(tmp_path):
    write_deep(tmp_path, [noise().astype(np.uint16)])
    form = load(tmp_path)[0].preprocessing
    write(tmp_path / "test/a/0.tif", noise().astype(np.uint16) * 200)
    assert load(tmp_path)[0].preprocessing == form


@pytest.mark.parametrize(("eight_bit", "brightest"), [(1, 255), (5, 16)])
def test_a_deep_image_is_dim_only_among_more_of_8_bits(tmp_path, eight_bit, brightest):
    write_deep(tmp_path, [np.arange(0, 4096, 16, np.uint16).reshape(16, 16)])
    fill(tmp_path, "train/a", count=eight_bit)
    assert load(tmp_path)[0].test.images.max() == brightest


@pytest.mark.parametrize(
    ("folders", "options", "words"),
    [
        ([], {}, "images in no subfolder"),
        (["."], {}, "images in no subfolder"),
        (["a"], {}, "only in a: give it a subfolder"),
        (["a", "b"], {}, "none is left to test on"),
        (["train/a", "train/b", "test/c"], {}, "no training images of: c"),
        (["train/a", "train/b", "val/a", "valid/b"], {}, "both val and valid"),
        (["train/a", "train/b", "val/a"], {"validation": 0.1}, "its own held-out"),
        (["a", "b"], {"validation": 20}, "between 0 and 1"),
        (["a", "b"], {"size": (5000, 64)}, "from 12 to 1024, not 5000×64"),
    ],
)
def test_a_folder_that_cannot_work_is_explained(tmp_path, folders, options, words):
    fill(tmp_path, *folders, count=1)
    with pytest.raises(ValueError, match=words):
        load(tmp_path, **options)


def test_too_much_data_is_refused_before_it_is_read(tmp_path):
    fill(tmp_path, "a", "b", count=1)
    for number in range(3000):
        (tmp_path / f"a/{number}.jpg").touch()
    with pytest.raises(ValueError, match=r"8\.8 GiB, and the limit is 8 GiB"):
        load(tmp_path, size=(1024, 1024))
