"""Small IDX data sets for tests."""

import gzip
import struct

import numpy as np
import pytest

from convpool.training.fashion_mnist import DEBIAN_FOLDER

NAMES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]

needs_fashion_mnist = pytest.mark.skipif(
    not DEBIAN_FOLDER.is_dir(), reason="Debian's dataset-fashion-mnist is not installed"
)


def encode(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def random_arrays(train=70, test=30, size=(28, 28), classes=10, seed=0):
    """Return training images and labels, then test images and labels."""
    rng = np.random.default_rng(seed)
    return [
        array
        for count in (train, test)
        for array in (rng.integers(256, size=(count, *size)), rng.permutation(count) % classes)
    ]


def write_dataset(folder, pattern="{}", names=NAMES, zipped=False, **options):
    """Write four files named by `pattern` into `folder`, and return their arrays."""
    arrays = random_arrays(**options)
    for name, array in zip(names, arrays, strict=True):
        path = folder / pattern.format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(encode(array)) if zipped else encode(array))
    return arrays
