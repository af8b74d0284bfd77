"""Saying what a model fused in its latest call, what it left, and why."""

import re
import textwrap
from collections.abc import Callable, Iterator

from torch import fx
from torch.nn import Module

from convpool.capture import obstacles
from convpool.capture.lowering import Part
from convpool.capture.runner import Neighbours, Runner
from convpool.capture.twins import Twin, is_layer, our_layer
from convpool.printing import printable

ShowPart = Callable[[Part, str], Iterator[str]]


def describe(model: Module) -> str:
    """What the latest call of an accelerated model fused, what it left, and why."""
    if not isinstance(model, Twin):
        return f"{type(model).__name__}: not accelerated"
    return printable("\n".join(report(model._original, model._runner, "", _calls)))


def report(module: Module, runner: Runner | None, path: str, show: ShowPart) -> Iterator[str]:
    """A line for the module, and below it those of its parts or of its submodules."""
    if isinstance(module, Twin):
        runner = module._runner
        module = module._original
    kind, way = type(module).__name__, runner.latest if runner else None
    title = f"{path} ({kind})" if path else kind
    own = "its forward has been replaced" if "forward" in vars(module) else ""
    own = own or (path and (why := obstacles.in_calling(module)) and f"it {why}")
    if way and way.capture:
        yield f"{title}: captured" + (f" by itself, because {own}" if own else "")
    elif reason := (way and way.reason) or own:
        yield f"{title}: not captured, because {reason}"
    elif is_layer(module):
        yield f"{title}: {'convpool' if way and our_layer(type(module)) else 'PyTorch'}'s layer"
    else:
        yield f"{title}: " + ("nothing in it to fuse" if way else "not called itself")
    yield from (f"  {line}" for line in contents(module, runner, path, show))


def contents(module: Module, runner: Runner | None, path: str, show: ShowPart) -> Iterator[str]:
    way = runner.latest if runner else None
    if way and way.capture:
        for part in way.capture.lowered.parts() if way.capture.lowered else ():
            yield from show(part, path)
        return
    if is_layer(module):
        return
    pieces = [piece for piece in (way.pieces if way else ()) if isinstance(piece, Neighbours)]
    within = {name: piece for piece in pieces for name in piece.layers._modules}
    for name, child in module._modules.items():
        if piece := within.get(name):
            if name == next(iter(piece.layers._modules)):
                yield from contents(piece.layers, piece.runner, path, show)
        elif child is not None:
            yield from report(child, runner and runner.children.get(name), _join(path, name), show)


def _calls(part: Part, path: str) -> Iterator[str]:
    calls = ", ".join(_label(node, path) for node in part.nodes)
    label = f"{part.how:<9}"
    text = f"{calls}  ({part.reason})" if part.reason else calls
    yield from textwrap.wrap(
        text, 96, initial_indent=label, subsequent_indent=" " * len(label), break_long_words=False
    )


def _label(node: fx.Node, path: str) -> str:
    """The operator, after the module whose forward calls it."""
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    names = re.findall(r"\w+", sources[-1])[2:] if sources else []  # after L['module']
    owner = _join(path, *(name for name in names if name not in ("_modules", "_original")))
    return f"{owner}:{operator_name(node)}".lstrip(":")


def operator_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _join(*names: str) -> str:
    return ".".join(filter(None, names))
