"""`convpool filter`: run a kernel over image files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from rich.console import Console
from rich.progress import track
from typer import Argument, BadParameter, Exit, Option

from convpool.cli.terminal import complain, say
from convpool.images import SAMPLE
from convpool.images.files import check_spared, pair_up
from convpool.images.filtering import BORDERS, DTYPES
from convpool.images.kernels import NAMES, make_chain

if TYPE_CHECKING:
    from convpool.images.job import FilterJob


def filter_images(
    output: Annotated[
        str, Option("--output", "-o", help="A file, whose suffix picks the format, or a folder.")
    ],
    images: Annotated[
        list[Path] | None,
        Argument(help="PNG, JPEG, TIFF, WebP, GIF, AVIF, HEIC, BMP or PGM files, or folders."),
    ] = None,
    sample: Annotated[bool, Option("--sample", help="Filter the cameraman photograph.")] = False,
    kernel: Annotated[
        list[str] | None,
        Option(
            help=f'{", ".join(NAMES)}; sobel-x; rows, as "0 1 0; 1 -4 1; 0 1 0"; or a file. '
            "Repeat it to apply several in turn.",
            show_default="laplacian",
        ),
    ] = None,
    size: Annotated[int | None, Option(help="The side of a box, gaussian or log.")] = None,
    sigma: Annotated[float | None, Option(help="The spread of a gaussian or log.")] = None,
    border: Annotated[str, Option(help=f"{', '.join(BORDERS)}.")] = "reflect",
    resize: Annotated[
        str | None, Option(help="First resize: to WIDTHxHEIGHT, a longer side, or 50%.")
    ] = None,
    grey: Annotated[bool, Option("--gray", "--grey", help="First turn grey.")] = False,
    absolute: Annotated[bool, Option("--abs", help="Make negative responses positive.")] = False,
    normalize: Annotated[
        bool, Option("--normalize", help="Stretch the responses from black to white.")
    ] = False,
    dtype: Annotated[
        str | None, Option(help="The result's depth, such as int16 or float32 for signed values.")
    ] = None,
    suffix: Annotated[
        str | None, Option("--format", help="For a folder of results: png, tif, jpg...")
    ] = None,
    compare: Annotated[
        Path | None, Option(help="Draw the input and the result side by side.", metavar="FIGURE")
    ] = None,
    keep_location: Annotated[
        bool, Option("--keep-location", help="Keep the GPS position in a photograph's EXIF.")
    ] = False,
) -> None:
    """Find edges in images, or blur, sharpen or otherwise filter them."""
    # Late, because only this command needs the decoders.
    from convpool.images.effects import chain
    from convpool.images.job import FilterJob, PageStep
    from convpool.images.kernel_text import read_kernel
    from convpool.images.preparing import Resize, to_grey

    inputs = [Path(os.path.expanduser(path)) for path in images or []] + [SAMPLE] * sample
    if not inputs:
        raise BadParameter("name an image or a folder, or try --sample")
    kernel = kernel or ["laplacian"]
    given = list(map(read_kernel, kernel))
    try:
        kernels = make_chain(given, size, sigma)
    except TypeError as error:
        raise ValueError(f"{', '.join(kernel)}: {error}") from error
    depth = np.dtype(_choice("--dtype", dtype, DTYPES)) if dtype else None
    effects = chain(kernels, _choice("--border", border, BORDERS), absolute, normalize, depth)
    preparations: list[PageStep] = [to_grey] if grey else []
    preparations += [Resize.parse(resize)] if resize else []
    caption = ", ".join(each if isinstance(each, str) else "result" for each in given).capitalize()
    job = FilterJob(preparations, [*effects], keep_location, compare, caption)

    target = Path(os.path.expanduser(output))
    many = (
        len(inputs) > 1 or inputs[0].is_dir() or target.is_dir() or output.endswith(("/", os.sep))
    )
    pairs = _pair_up(inputs, target, suffix) if many else {inputs[0]: target}
    if suffix and not many:
        raise BadParameter(f"--format is for a folder of results; end {output} in the suffix")
    if compare:
        _check_figure(compare, pairs)
    check_spared(
        [*pairs, *(Path(os.path.expanduser(each)) for each in kernel)],
        [*pairs.values(), *filter(None, [compare])],
    )
    if many:
        _filter_many(job, pairs)
    else:
        say(f"Wrote {target}: {job.run(inputs[0], target)}")


def _choice(option: str, given: str, choices: tuple[str, ...]) -> str:
    if given.lower() not in choices:
        raise ValueError(f"{option} is one of {', '.join(choices)}, not {given!r}")
    return given.lower()


def _pair_up(inputs: list[Path], folder: Path, suffix: str | None) -> dict[Path, Path]:
    from convpool.imagefiles import FORMATS

    names = tuple(ending[1:] for each in FORMATS for ending in each.suffixes)
    if not folder.is_dir() and (folder.exists() or folder.suffix[1:].lower() in names):
        raise ValueError(f"several images need a folder for their results, not the file {folder}")
    chosen = suffix and "." + _choice("--format", suffix.lstrip("."), names)
    # A format that can only be read, such as HEIC, becomes PNG.
    return pair_up(
        inputs, folder, lambda own: chosen or (own if own[1:].lower() in names else ".png")
    )


def _check_figure(figure: Path, pairs: dict[Path, Path]) -> None:
    from convpool.figures import check_figure_path

    if len(pairs) > 1:
        raise ValueError(f"--compare draws one image, and there are {len(pairs)}")
    if figure.resolve() in map(Path.resolve, pairs.values()):
        raise ValueError(f"--compare and --output both name {figure}")
    check_figure_path(figure)


def _filter_many(job: "FilterJob", pairs: dict[Path, Path]) -> None:
    console, failed = Console(stderr=True), 0
    outcomes = track(
        job.run_all(pairs),
        "Filtering",
        len(pairs),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    for outcome, (source, target) in zip(outcomes, pairs.items(), strict=True):
        if isinstance(outcome, Exception):
            complain(outcome if str(source) in str(outcome) else f"{source}: {outcome}")
            failed += 1
        else:
            say(f"Wrote {target} from {source}: {outcome}")
    if failed:
        say(f"Filtered {len(pairs) - failed} of {len(pairs)} images", err=True)
        raise Exit(1)
