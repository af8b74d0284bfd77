"""`explain`: a page that shows an operator at work, or a trained network looking at an image."""

import html
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.nn import Module

from convpool.files import atomic_path
from convpool.geometry import Padding, Size
from convpool.geometry.arguments import one_of
from convpool.printing import printable
from convpool.teach.explanation.lesson import OPERATORS, Lesson, is_pooling, usual_setting
from convpool.teach.explanation.network import Tour
from convpool.teach.explanation.operands import SETTING, Operands, read_operands, read_planes

__all__ = ["Explanation", "explain"]


class Explanation:
    """A page, which a notebook shows and `save` writes."""

    def __init__(self, subject: Lesson | Tour) -> None:
        self.subject = subject

    @cached_property
    def html(self) -> str:
        """The whole page. It needs no other file, and no network."""
        from convpool.teach.explanation.page import render  # late: it imports jinja2

        template = "lesson" if isinstance(self.subject, Lesson) else "network"
        return render(template, self.subject.contents())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as .html, or the view that it opens on as an animated .gif."""
        path = Path(os.path.expanduser(path))
        if path.suffix.lower() in (".html", ".htm"):
            with atomic_path(path) as temporary:
                temporary.write_text(self.html, encoding="utf-8")
        elif path.suffix.lower() != ".gif":
            raise ValueError(f"cannot write {path}: end its name in .html or .gif")
        elif isinstance(self.subject, Lesson):
            from convpool.teach.explanation.gif import write_gif  # late: it imports matplotlib

            with atomic_path(path) as temporary:
                write_gif(self.subject, temporary)
        else:
            raise ValueError(f"cannot write {path}: a GIF shows an operator; for a model use .html")

    def _repr_html_(self) -> str:
        # In a frame of its own, the page shares no names or styles with a notebook or another page.
        style = "width: 100%; height: 760px; border: 0"
        frame = f'<iframe title="convpool" style="{style}" srcdoc="{html.escape(self.html)}">'
        return f"<div>{frame}</iframe></div>"

    def __repr__(self) -> str:
        return printable(f'<Explanation: {self.subject.title}. To see it, .save("page.html")>')


def explain(
    x: Any = None,
    kernel: Any = None,
    bias: Any = None,
    stride: Size | None = None,
    padding: Padding | None = None,
    dilation: Size | None = None,
    *,
    op: str = "conv2d",
    size: Size = 2,
    output_padding: Size = 0,
    grad: Any = None,
    view: str = "forward",
    image: Any = None,
    classes: Any = None,
) -> Explanation:
    """Show an operator step by step, or with `explain(model, image)` a network layer by layer.

    `x` is (H, W) or (C, H, W), and `kernel` is (kh, kw), (C, kh, kw) or a layer's weight, as lists,
    arrays or tensors. An example stands in for those not given. The page opens on `op`: "conv2d",
    "conv_transpose2d", or "max_pool2d" or "avg_pool2d" with a window of `size`. `view` is
    "forward", "backward", "kernel" or "sums", and `grad` is the gradient of the output.

    A model gets `image` as it is, so scale it as in training. `classes` names the model's outputs.

    >>> explain([[0, 1, 2], [3, 4, 5], [6, 7, 8]], [[0, 1], [2, 3]])
    <Explanation: Convolution. To see it, .save("page.html")>
    """
    if isinstance(x, Module):
        if (kernel is None) == (image is None):
            raise ValueError("a model needs one image to look at: explain(model, image)")
        return Explanation(
            Tour(x, read_planes("image", kernel if image is None else image), classes)
        )
    if image is not None or classes is not None:
        raise ValueError("image and classes go with a model: explain(model, image, classes=...)")

    pooling = is_pooling(one_of("op", op, tuple(OPERATORS)))
    if pooling and (kernel is not None or bias is not None):
        raise ValueError(f"{op} has no kernel or bias: give its window as size")
    example = SETTING if x is None and kernel is None and not pooling else {}
    tensors = read_operands(x, kernel, bias, transposed=op == "conv_transpose2d")
    grad = None if grad is None else read_planes("grad", grad)
    operands = Operands(*tensors, size, output_padding, grad)
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    asked = {name: value for name, value in given.items() if value is not None}
    return Explanation(Lesson(operands, op, usual_setting(op, operands) | example | asked, view))
