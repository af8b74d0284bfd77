"""`convpool predict`: classify image files with a trained run."""

import json
from os.path import expanduser
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from convpool.cli.terminal import complain, say
from convpool.folders import find_images
from convpool.training.classifier import Classifier
from convpool.training.devices import choose_device
from convpool.training.runs import is_run


def predict(
    run: Annotated[Path, Argument(help="A folder that convpool train wrote, or a checkpoint.")],
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top: Annotated[int, Option(help="How many classes to print for each image.", min=1)] = 3,
    invert: Annotated[
        bool, Option("--invert", help="Swap dark and light: Fashion-MNIST is light on black.")
    ] = False,
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, mps...")] = "cpu",
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON an image.")] = False,
) -> None:
    """Print the likeliest classes of images, with their probabilities."""
    classifier = Classifier(Path(expanduser(run)), choose_device(device))
    paths = [path for given in images for path in _files(Path(expanduser(given)))]
    failed = False
    for path, ranked in zip(paths, classifier.classify(paths, invert), strict=True):
        if isinstance(ranked, ValueError):
            complain(ranked)
            failed = True
        elif as_json:
            answer = {"class": ranked[0][0], "probabilities": dict(ranked[:top])}
            say(json.dumps({"image": str(path), **answer}))
        else:
            say(f"{path}: " + ", ".join(f"{name} {share:.1%}" for name, share in ranked[:top]))
    if failed:
        raise Exit(1)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    images, _ = find_images(path, is_run)
    if not images:
        raise ValueError(f"{path} holds no images")
    return [path.joinpath(*parts) for parts in images]
