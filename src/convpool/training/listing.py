"""Which files of a folder are images, and what the folder's layout says about them."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convpool.training import runs

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".gif", ".bmp"),
    *(".pgm", ".ppm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".avif", ".jxl"),  # unreadable, which the user should hear of
}
MOST_FILES = 5_000_000
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN"}
# Such as "train", "Training", "seg_train" and "test_set".
_SPLIT = re.compile(
    r"(.*[-_ ])?((?P<train>train(ing)?)|(?P<val>val(id(ation)?)?)|(?P<test>test(ing)?)|pred)"
    r"([-_ ]?(set|data|images))?",
    re.IGNORECASE,
)

Parts = tuple[str, ...]  # a path below the folder that the user gave


class Labelled(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class Listing:
    train: list[Labelled]
    test: list[Labelled]  # empty if the folder has no split of its own
    notes: list[str]  # what was left out


def find_images(folder: Path) -> tuple[list[Parts], list[Parts]]:
    """Return the images in and below `folder`, and the other files, in the same order anywhere."""
    images: list[Parts] = []
    strays: list[Parts] = []
    for home, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(home)
        below = here.relative_to(folder).parts
        if _loops_back(here, len(below)) or (below and runs.RESUME in names):
            folders.clear()  # a run's own pictures are no data
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _SYSTEM_FOLDERS]
        for name in names:
            is_image = name[0] != "." and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
            (images if is_image else strays).append((*below, name))
        if len(images) + len(strays) > MOST_FILES:
            raise ValueError(f"{folder} holds over {MOST_FILES:,} files, which is the limit")
    return sorted(images, key=lambda parts: tuple(map(_as_text, parts))), sorted(strays)


def list_examples(folder: Path) -> Listing:
    """Label each image with the name of its class's folder."""
    images, strays = find_images(folder)
    depth = 0
    # An archive often unpacks into a folder or two of its own, above the classes.
    while len(names := _folders(images, depth)) == 1 and _folders(images, depth + 1):
        depth += 1
    train_name, test_name = _find_split(folder, images, depth)
    train, test, unlabelled = [], [], []
    for parts in images:
        *homes, _ = parts[depth:] or ("",)
        split = homes.pop(0) if train_name and homes else None
        if homes and split == train_name:
            train.append(Labelled(folder.joinpath(*parts), _as_text(homes[0])))
        elif homes and split == test_name:
            test.append(Labelled(folder.joinpath(*parts), _as_text(homes[0])))
        else:
            unlabelled.append(parts)
    if len({example.label for example in train}) < 2:
        found = f"only in {', '.join(sorted(names))}" if names else "in no subfolder"
        raise ValueError(
            f"{folder} holds no IDX files, and images {found}: "
            "give it a subfolder of images for each of two or more classes"
        )
    notes = [
        f"Skipped {len(files):,} {kind}, such as {Path(*files[0])}"
        for files, kind in (
            (strays, "stray " + ("file" if len(strays) == 1 else "files")),
            (unlabelled, "of the images as outside the folders in use"),
        )
        if files
    ]
    return Listing(train, test, notes)


def _find_split(folder: Path, images: list[Parts], depth: int) -> tuple[str | None, str | None]:
    """Return the folders of training and of held-out classes, where the user has made them."""
    roles: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    # Only a folder that holds classes is a split: "train" may also be a class, beside "truck".
    for name in sorted({parts[depth] for parts in images if len(parts) > depth + 2}):
        for role, names in roles.items():
            if (match := _SPLIT.fullmatch(name)) and match[role]:
                names.append(name)
    train, held_out = roles["train"], roles["val"] or roles["test"]
    if not train or not (held_out or all(map(_SPLIT.fullmatch, _folders(images, depth)))):
        return None, None
    for names in (train, held_out):
        if len(names) > 1:
            raise ValueError(f"{folder} holds both {' and '.join(names)}: keep just one there")
    return train[0], held_out[0] if held_out else None


def _folders(images: list[Parts], depth: int) -> set[str]:
    return {parts[depth] for parts in images if len(parts) > depth + 1}


def _as_text(name: str) -> str:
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
