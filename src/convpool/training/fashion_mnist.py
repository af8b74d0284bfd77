"""Finding Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence)."""

import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import pooch
import requests

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

ADDRESSES = (
    "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)

# As Zalando publishes them. They fit downloads only: Debian compressed its copies again.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}

# IDX files name no classes, so a copy in any folder is recognised by its test labels.
TEST_LABELS_CRC = 0x242BC73F
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def locate(say: Callable[[str], None]) -> Path:
    """Return a folder with the four files: Debian's, or else the cache, filled if need be."""
    if _has_all_files(DEBIAN_FOLDER):
        return DEBIAN_FOLDER
    cache = Path(pooch.os_cache("convpool")) / "fashion-mnist"
    if not _has_all_files(cache):
        say(f"Downloading Fashion-MNIST (31 MB) to {cache}")
    _download(cache)
    return cache


def _has_all_files(folder: Path) -> bool:
    return all((folder / name).is_file() for name in CHECKSUMS)


def _download(cache: Path) -> None:
    """Fetch each file that is absent or fails its checksum; only a whole file is ever kept."""
    pooch.get_logger().setLevel("WARNING")
    failures = []
    for address in ADDRESSES:
        host = urlsplit(address).netloc
        try:
            for name, checksum in CHECKSUMS.items():
                pooch.retrieve(
                    address + name, checksum, name, cache, progressbar=sys.stderr.isatty()
                )
            return
        except requests.HTTPError as error:
            failures.append(f"{host}: {error}")
        except requests.RequestException:
            failures.append(f"{host}: the connection failed")
        except ValueError:
            failures.append(f"{host}: wrong checksum")
    raise OSError(
        f"could not download Fashion-MNIST ({'; '.join(failures)}). Install it with "
        f"`apt install dataset-fashion-mnist`, or save the four .gz files of {ADDRESSES[0]} "
        "in a folder and pass --data FOLDER"
    )
