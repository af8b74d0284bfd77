"""`convpool explain`: write a page that shows an operator at work, or a trained network."""

import re
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import BadParameter, Option

from convpool.cli.terminal import say
from convpool.images.files import check_spared
from convpool.teach import explanation
from convpool.training.classifier import Classifier
from convpool.training.runs import find_model

OPERATORS = "conv2d, conv_transpose2d, max_pool2d or avg_pool2d"


def explain(
    output: Annotated[
        list[Path], Option("--output", "-o", help="A .html page or a .gif. Repeat it for both.")
    ] = [Path("explain.html")],  # noqa: B006 (typer only reads it)
    x: Annotated[
        str | None,
        Option(
            "--input", help='Rows, as "1 2; 3 4", or a text, CSV or .npy file; | parts channels.'
        ),
    ] = None,
    kernel: Annotated[
        list[str] | None, Option(help="Written like --input. Repeat it for more output channels.")
    ] = None,
    bias: Annotated[str | None, Option(help='A number for each kernel, as "1 0".')] = None,
    op: Annotated[str | None, Option(help=f"What to open on: {OPERATORS}.")] = None,
    size: Annotated[str | None, Option(help="The window of a pool: 2, or 2x3.")] = None,
    stride: Annotated[str | None, Option(help="2, or 2x1 for down and across.")] = None,
    padding: Annotated[str | None, Option(help="1, 1x0, same or valid.")] = None,
    dilation: Annotated[str | None, Option(help="2, or 2x1.")] = None,
    output_padding: Annotated[str | None, Option(help="For conv_transpose2d.")] = None,
    grad: Annotated[str | None, Option(help="The output's gradient, written like --input.")] = None,
    view: Annotated[
        str | None, Option(help="What to open on, or animate: forward, backward, kernel or sums.")
    ] = None,
    run: Annotated[Path | None, Option(help="A folder that convpool train wrote.")] = None,
    image: Annotated[Path | None, Option(help="An image file for the run to look at.")] = None,
    invert: Annotated[
        bool, Option("--invert", help="Swap dark and light: Fashion-MNIST is light on black.")
    ] = False,
) -> None:
    """Write a page that shows convolution and pooling step by step, or a trained run's layers."""
    options: dict[str, Any] = {
        "x": None if x is None else _planes("--input", x),
        "kernel": _weight(kernel, op) if kernel else None,
        "bias": None if bias is None else _planes("--bias", bias).squeeze(),
        "grad": None if grad is None else _planes("--grad", grad),
        "op": op,
        "view": view,
        "size": _pair("--size", size),
        "stride": _pair("--stride", stride),
        "padding": padding if padding in ("same", "valid") else _pair("--padding", padding),
        "dilation": _pair("--dilation", dilation),
        "output_padding": _pair("--output-padding", output_padding),
    }
    options = {name: value for name, value in options.items() if value is not None}
    targets = [Path(expanduser(path)) for path in output]
    if run or image or invert:
        if not (run and image) or options:
            raise BadParameter("--run and --image go together, with no other option but --invert")
        model, image = find_model(Path(expanduser(run))), Path(expanduser(image))
        check_spared([model, image], targets)
        classifier = Classifier(model)
        floats = classifier.read(image, invert)
        page = explanation.explain(classifier.model, floats, classes=classifier.classes)
    else:
        texts = "|".join(filter(None, [x, bias, grad, *(kernel or [])])).split("|")
        check_spared([Path(expanduser(text.strip())) for text in texts], targets)
        page = explanation.explain(**options)
    for target in targets:
        page.save(target)
        say(f"Wrote {target}")


def _planes(option: str, given: str) -> np.ndarray:
    """Channels parted by |, each typed or in a file. A .npy file may hold several."""
    from convpool.images.kernel_text import read_kernel  # late, as in convpool filter

    planes = []
    for part in given.split("|"):
        try:
            numbers = read_kernel(part.strip())
        except ValueError as error:
            raise ValueError(str(error).replace("--kernel", option)) from error
        if isinstance(numbers, str):
            raise ValueError(f"{option} {numbers!r} is neither rows of numbers nor a file")
        if numbers.dtype.kind not in "biuf":
            raise ValueError(f"{part} holds {numbers.dtype}, not real numbers")
        planes.append(numbers)
    return _stack(planes, f"the channels of {option}")


def _weight(kernels: list[str], op: str | None) -> np.ndarray:
    weights = [_planes("--kernel", kernel) for kernel in kernels]
    if len(weights) == 1:
        return weights[0]
    weight = _stack([np.array(each, ndmin=3) for each in weights], "the kernels")
    return weight.swapaxes(0, 1) if op == "conv_transpose2d" else weight


def _stack(arrays: list[np.ndarray], what: str) -> np.ndarray:
    if len({array.shape for array in arrays}) > 1:
        shapes = ", ".join("×".join(map(str, array.shape)) for array in arrays)
        raise ValueError(f"{what} differ in shape: {shapes}")
    return arrays[0] if len(arrays) == 1 else np.stack(arrays)


def _pair(option: str, given: str | None) -> int | tuple[int, int] | None:
    if given is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:\s*[x×, ]\s*(\d+))?", given.strip())):
        raise ValueError(f"{option} takes a whole number, or two as 2x1, but got {given!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])
