"""`convpool filter`: run a kernel over an image file."""

from pathlib import Path
from typing import Annotated

import typer

from convpool.cli.terminal import say
from convpool.images.kernels import named_kernel


def filter_images(
    image: Annotated[Path, typer.Argument(help="A PNG, JPEG, TIFF, WebP, GIF, BMP or PGM file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The result; its suffix picks the format.")
    ],
    kernel: Annotated[str, typer.Option(help="The kernel's name.")] = "laplacian",
) -> None:
    """Find the edges in an image."""
    from convpool.images.files import filter_file  # late: only this command needs libvips

    pages = filter_file(image, output, named_kernel(kernel))
    height, width, _ = pages[0].colour.shape
    size = f"{width}×{height}" if len(pages) == 1 else f"{len(pages)} pages"
    say(f"Wrote {output}: {size}, {pages[0].colour.dtype}")
