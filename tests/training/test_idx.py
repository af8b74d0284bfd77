import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from idx_files import NAMES, encode, needs_fashion_mnist, random_arrays, write_dataset

from convpool.training import idx
from convpool.training.fashion_mnist import DEBIAN_FOLDER

IMAGES = encode(random_arrays(train=3, size=(4, 5))[0])


def assert_holds(dataset, arrays):
    train, test = dataset.train, dataset.test
    loaded = [train.images[:, 0], train.labels, test.images[:, 0], test.labels]
    for actual, expected in zip(loaded, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"pattern": "{}.gz", "zipped": True},
        {"pattern": "{}.gz"},
        {"zipped": True},
        {"pattern": "FashionMNIST/raw/{}"},
        {"pattern": "{0}/{0}"},
        {"pattern": "数据 [1]/emnist-digits-{}"},
        {"names": [name.replace("-idx", ".idx") for name in NAMES]},
        {"names": [name.replace("t10k", "test") for name in NAMES]},
        {"names": [name.upper() for name in NAMES]},
    ],
    ids=str,
)
def test_files_are_read_however_they_were_saved(tmp_path, saved):
    arrays = write_dataset(tmp_path, size=(5, 7), **saved)
    assert_holds(idx.load(tmp_path), arrays)


def test_copies_and_stray_files_do_not_confuse(tmp_path):
    arrays = write_dataset(tmp_path)
    write_dataset(tmp_path, "{}.gz", zipped=True)
    write_dataset(tmp_path, "._{}", seed=1)
    write_dataset(tmp_path, "older/{}", seed=2)
    assert_holds(idx.load(tmp_path), arrays)


def test_the_labels_decide_the_number_of_classes(tmp_path):
    write_dataset(tmp_path, classes=47)
    assert idx.load(tmp_path).classes == tuple(map(str, range(47)))


def test_two_data_sets_are_ambiguous(tmp_path):
    write_dataset(tmp_path, "MNIST/raw/{}")
    write_dataset(tmp_path, "FashionMNIST/raw/{}")
    with pytest.raises(ValueError, match=r"several data sets .*FashionMNIST.*MNIST"):
        idx.load(tmp_path)


def test_two_incomplete_data_sets_are_never_mixed(tmp_path):
    for folder, missing in (("a", NAMES[3]), ("b", NAMES[0])):
        write_dataset(tmp_path / folder)
        (tmp_path / folder / missing).unlink()
    with pytest.raises(ValueError, match=f"lacks {NAMES[3]} "):
        idx.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [(NAMES[1], (69,), "70 images but .* 69 labels"), (NAMES[2], (30, 8, 9), "28×28 but .* 8×9")],
)
def test_files_must_agree(tmp_path, name, shape, message):
    write_dataset(tmp_path)
    (tmp_path / name).write_bytes(encode(np.zeros(shape)))
    with pytest.raises(ValueError, match=message):
        idx.load(tmp_path)


BAD_FILES = {
    "is cut short": gzip.compress(IMAGES)[:-9],
    "is damaged": gzip.compress(IMAGES)[:-8] + bytes(8),
    "declares 3×4×5 values but holds only 59": IMAGES[:-1],
    "declares 3×4×5 values but holds more": IMAGES + b"\n",
    "is not an IDX file": b"<!DOCTYPE html><title>Not found</title>",
    "holds a 1-D array": encode(np.arange(20)),
    "declares 0×4×5": encode(np.zeros((0, 4, 5))),
    "declares 4000000000×28×28 .* 8 GiB": IMAGES[:4] + struct.pack(">3I", 4 * 10**9, 28, 28),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, message):
    (tmp_path / "pictures").write_bytes(BAD_FILES[message])
    with pytest.raises(ValueError, match=f"pictures {message}"):
        idx.read_array(tmp_path / "pictures", axes=3)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([IMAGES, gzip.compress(IMAGES, mtime=0)]), st.data())
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, whole, data):
    path = tmp_path_factory.getbasetemp() / "cut"
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ValueError, match="fetch it again"):
        idx.read_array(path, axes=3)


@needs_fashion_mnist
def test_the_real_data_set():
    dataset = idx.load(DEBIAN_FOLDER)
    assert dataset.train.images.shape == (60_000, 1, 28, 28)
    assert dataset.train.labels.bincount().tolist() == [6000] * 10
    assert dataset.test.labels.bincount().tolist() == [1000] * 10
