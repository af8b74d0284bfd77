"""From a model to a graph of PyTorch's operators that overwrites nothing, by `torch.export`."""

import logging
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from convpool.nn.convolution import Conv2d, ConvTranspose2d
from convpool.nn.freezing.graphs import example
from convpool.nn.freezing.in_place import remove_in_place
from convpool.nn.freezing.inputs import Dimension, Signature

# Pruning, weight_norm and LSTMs set their weights before each call, which is harmless here.
_COMPUTED_WEIGHTS = r"The tensor attributes? (\S*(weight|bias)\S* )+(was|were) assigned"


class CaptureError(RuntimeError):
    """The model runs, but cannot be turned into a fixed graph."""


class Capture(NamedTuple):
    module: fx.GraphModule  # takes the constants, then the call's tensors; returns a flat tuple
    result_nesting: Any
    inputs: list[Tensor]  # stand-ins, whose free sizes are symbols


class _Flat(nn.Module):
    """The model as a function of a call's tensors alone."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model, self.signature = model, signature

    def forward(self, tensors: Sequence[Tensor]) -> Any:
        arguments, keywords = self.signature.arguments(tensors)
        return self.model(*arguments, **keywords)


def capture(
    model: nn.Module,
    signature: Signature,
    free: Collection[Dimension],
    keep: Callable[[Tensor], Tensor],
) -> Capture:
    """The graph of such a call, for any sizes of the `free` dimensions that take the same path.

    `keep` is given each tensor that the model holds, and returns the one for the graph to use.
    """
    flat = _Flat(model, signature)
    with _quietly():
        exported = _export(flat, signature.blanks(), free)
    _drop_side_effects(exported)
    _note_algorithms(exported.graph, flat)
    held, inputs = exported.state_dict | exported.constants, []
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(example(node))
        elif isinstance(tensor := held.get(spec.target or ""), Tensor):
            node.meta["constant"] = keep(tensor)
        else:
            raise CaptureError(f"it needs {spec.target or spec.kind.name}, which is not a tensor")
    return Capture(exported.graph_module, exported.call_spec.out_spec, inputs)


@contextmanager
def _quietly() -> Iterator[None]:
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it logs each error, then raises it
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _COMPUTED_WEIGHTS)
            warnings.filterwarnings("ignore", category=FutureWarning)  # PyTorch's, about itself
            yield
    finally:
        log.disabled = was_disabled


def _export(flat: _Flat, tensors: tuple[Tensor, ...], free: Collection[Dimension]) -> Any:
    automatic = torch.export.Dim.AUTO
    shapes = tuple({j: automatic for k, j in free if k == i} for i in range(len(tensors)))
    exported = torch.export.export(
        flat, (tensors,), dynamic_shapes=(shapes,) if free else None, strict=False
    )
    if remove_in_place(exported.graph):
        return exported
    return exported.run_decompositions({})  # thorough, but slower than exporting was


def _drop_side_effects(exported: Any) -> None:
    """Keep only the results: a snapshot changes neither its inputs nor itself."""
    graph, signature = exported.graph, exported.graph_signature
    outputs = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
    results = tuple(node for node, spec in outputs if spec.kind is OutputKind.USER_OUTPUT)
    graph.output_node().args = (results,)
    graph.eliminate_dead_code()
    changed = {spec.target for _, spec in outputs if spec.kind is not OutputKind.USER_OUTPUT}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.target in changed and node.users and spec.kind is not InputKind.USER_INPUT:
            name = spec.target.removeprefix("model.")
            raise CaptureError(f"each call changes {name}, and a snapshot keeps no state")


def _note_algorithms(graph: fx.Graph, model: nn.Module) -> None:
    """Our layers are exported as PyTorch's operators, which have no `algorithm`."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for node in graph.nodes:
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            if isinstance(layer := layers.get(path), Conv2d | ConvTranspose2d):
                node.meta["algorithm"] = layer.algorithm


def explain(model: nn.Module, signature: Signature, error: Exception) -> CaptureError:
    """Why capturing failed. If the model itself refuses such inputs, this raises its own error."""
    _Flat(model, signature)(signature.blanks())
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if "register a pytree" in cause:
        cause = (
            cause.partition(". ")[0] + " (for a dataclass, call torch.export.register_dataclass)"
        )
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        cause = "what it does depends on the values in a tensor"
    shapes = ", ".join(str(tuple(layout.shape)) for layout in signature.layouts)
    return CaptureError(
        f"cannot freeze {type(model).__name__} for inputs {shapes}: {cause}{_place(error)}\n"
        "convpool.accelerate(model) speeds up models that cannot be captured."
    )


def _place(error: Exception) -> str:
    """The last line of the model's own code that ran."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.name != "contextlib.py" and not any(map(path.is_relative_to, libraries)):
            return f", at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""
