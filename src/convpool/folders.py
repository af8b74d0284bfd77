"""Which files of a folder are images."""

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".gif", ".bmp"),
    *(".pgm", ".ppm", ".pbm", ".pnm"),
    *(".apng", ".avif", ".heic", ".heif", ".hif"),
    ".jxl",  # unreadable, which the user should hear of
}
MOST_FILES = 5_000_000
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN"}

Parts = tuple[str, ...]  # a path below the folder that the user gave


def find_images(folder: Path, skips: Callable[[Path], bool]) -> tuple[list[Parts], list[Parts]]:
    """Return the images in and below `folder`, and the other files, in the same order anywhere.

    Hidden folders are left out, and so is any that the caller `skips`.
    """
    images: list[Parts] = []
    strays: list[Parts] = []
    for home, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(home)
        below = here.relative_to(folder).parts
        if _loops_back(here, len(below)) or (below and skips(here)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _SYSTEM_FOLDERS]
        for name in names:
            is_image = name[0] != "." and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
            (images if is_image else strays).append((*below, name))
        if len(images) + len(strays) > MOST_FILES:
            raise ValueError(f"{folder} holds over {MOST_FILES:,} files, which is the limit")
    return sorted(images, key=lambda parts: tuple(map(as_text, parts))), sorted(strays)


def as_text(name: str) -> str:
    """A file name as valid Unicode, in one spelling: macOS stores é as e and an accent."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _loops_back(here: Path, depth: int) -> bool:
    """Whether a link leads to a folder that the walk is already inside."""
    if not (depth and here.is_symlink()):
        return False
    target = here.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in here.parents[:depth])


def _raise(error: OSError) -> None:
    raise error
