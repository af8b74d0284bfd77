"""Reading data sets in IDX, the format of MNIST and its relatives.

An IDX file is two zero bytes, a byte for the element type, a byte for the number of axes, the
size of each axis as a big-endian 32-bit integer, and then the elements in row-major order.
"""

import gzip
import math
import re
import struct
import zlib
from collections import defaultdict
from io import BufferedIOBase
from pathlib import Path

import torch
from torch import Tensor

from convpool.training import fashion_mnist
from convpool.training.data import MAX_BYTES, Dataset, Examples, Preprocessing

FILE_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}

# Archivers turn "-idx3" into ".idx3", and MNIST's relatives put their own name in front. A name
# that starts with a dot is no data: macOS leaves a "._" file beside each file that it copies.
_NAME = re.compile(
    r"(?P<prefix>(?!\.).*?)(?P<split>train|test|t10k)[-_.](?P<kind>images|labels)"
    r"[-_.]idx[13][-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
_LEVELS = ("*", "*/*", "*/*/*")  # deep enough for torchvision's FashionMNIST/raw/
_UNSIGNED_BYTES = b"\x00\x00\x08"
_GZIP = b"\x1f\x8b"

Files = dict[tuple[str, str], Path]


def load(folder: Path) -> Dataset:
    """Read the one data set that lies in or just below `folder`."""
    files = find_files(folder)
    train = _read_examples(files["train", "images"], files["train", "labels"])
    test = _read_examples(files["test", "images"], files["test", "labels"])
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"the training images in {folder} are {_sizes(train.images.shape[2:])} "
            f"but the test images are {_sizes(test.images.shape[2:])}"
        )
    classes = tuple(map(str, range(1 + int(max(train.labels.max(), test.labels.max())))))
    if zlib.crc32(test.labels.byte().numpy().data) == fashion_mnist.TEST_LABELS_CRC:
        classes = fashion_mnist.CLASSES + classes[len(fashion_mnist.CLASSES) :]
    _, channels, height, width = train.images.shape
    source = str(files["train", "images"].parent)
    return Dataset(train, test, classes, Preprocessing(channels, height, width), source)


def is_in(folder: Path) -> bool:
    """Whether any IDX file lies in or just below `folder`."""
    return any(_NAME.fullmatch(path.name) for level in _LEVELS for path in folder.glob(level))


def find_files(folder: Path) -> Files:
    """Return the four files of the nearest complete data set, never a mix of two sets."""
    datasets: dict[Path, Files] = defaultdict(dict)
    for level in _LEVELS:
        for path in sorted(folder.glob(level)):  # sorted: a plain file wins over its .gz
            if (name := _NAME.fullmatch(path.name)) and path.is_file():
                # Some archivers unpack each file into a folder of the same name.
                home = path.parent.parent if _NAME.fullmatch(path.parent.name) else path.parent
                split = name["split"].lower().replace("t10k", "test")
                datasets[home / name["prefix"]].setdefault((split, name["kind"].lower()), path)
        complete = [home for home, files in datasets.items() if len(files) == len(FILE_NAMES)]
        if len(complete) > 1:
            raise ValueError(
                f"{folder} holds several data sets ({', '.join(map(str, complete))}): "
                "give a folder that holds just one"
            )
        if complete:
            return datasets[complete[0]]
    found = max(datasets.values(), key=len, default={})
    missing = [name for role, name in FILE_NAMES.items() if role not in found]
    raise ValueError(f"{folder} lacks {', '.join(missing)} (gzipped or not)")


def read_array(path: Path, axes: int) -> Tensor:
    """Return the array of bytes in an IDX file, which must have `axes` axes."""
    with path.open("rb") as file:
        # Browsers unzip a download and keep its name, so the suffix says nothing.
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
        try:
            return _read_elements(stream, _read_shape(stream, axes))
        except (EOFError, struct.error) as error:
            raise ValueError(f"{path} is cut short: fetch it again") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}): fetch it again") from error
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None


def _read_shape(stream: BufferedIOBase, axes: int) -> tuple[int, ...]:
    kind, actual_axes = struct.unpack("3sB", stream.read(4))
    if kind != _UNSIGNED_BYTES:
        raise ValueError(
            f"is not an IDX file of unsigned bytes: it starts with {kind.hex(' ')}, "
            f"not {_UNSIGNED_BYTES.hex(' ')}"
        )
    if actual_axes != axes:
        raise ValueError(f"holds a {actual_axes}-D array where its name promises a {axes}-D one")
    shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
    if not 0 < math.prod(shape) <= MAX_BYTES:
        raise ValueError(
            f"declares {_sizes(shape)} values; a file may hold 1 byte to {MAX_BYTES >> 30} GiB"
        )
    return shape


def _read_elements(stream: BufferedIOBase, shape: tuple[int, ...]) -> Tensor:
    # In pieces, so that memory follows what the file holds and not what its header claims.
    size = math.prod(shape)
    elements = bytearray()
    while len(elements) <= size and (piece := stream.read(2**20)):
        elements += piece
    if len(elements) != size:
        held = "more" if len(elements) > size else f"only {len(elements):,}"
        raise ValueError(f"declares {_sizes(shape)} values but holds {held}: fetch it again")
    return torch.frombuffer(elements, dtype=torch.uint8).view(shape)


def _read_examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = read_array(images_path, axes=3), read_array(labels_path, axes=1)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} holds {len(images):,} images "
            f"but {labels_path} holds {len(labels):,} labels"
        )
    return Examples(images.unsqueeze(1), labels.long())


def _sizes(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
