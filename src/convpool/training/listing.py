"""What the layout of a folder of images says about their classes and their split."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convpool.folders import Parts, as_text, find_images
from convpool.training import runs

# Such as "train", "Training", "seg_train" and "test_set".
_SPLIT = re.compile(
    r"(.*[-_ ])?((?P<train>train(ing)?)|(?P<val>val(id(ation)?)?)|(?P<test>test(ing)?)|pred)"
    r"([-_ ]?(set|data|images))?",
    re.IGNORECASE,
)


class Labelled(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class FolderListing:
    train: list[Labelled]
    test: list[Labelled]  # empty if the folder has no split of its own
    notes: list[str]  # what was left out


def list_examples(folder: Path) -> FolderListing:
    """Label each image with the name of its class's folder."""
    images, strays = find_images(folder, runs.is_run)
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
            train.append(Labelled(folder.joinpath(*parts), as_text(homes[0])))
        elif homes and split == test_name:
            test.append(Labelled(folder.joinpath(*parts), as_text(homes[0])))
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
    return FolderListing(train, test, notes)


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
