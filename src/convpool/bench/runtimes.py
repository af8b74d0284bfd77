"""The other inference runtimes, on PyTorch's thread count.

Both report usage to their makers as soon as they are imported, so that is switched off first.
"""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from convpool.bench.steps import float_tensors

Predictor = Callable[[], list[Tensor]]
Export = Callable[[], bytes]

OPSET = 20  # the first in which GELU is one operator


def switch_off_telemetry() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO's own switch is a file in the user's home, which is not ours to write. It falls
    # back on a stub that sends nothing when this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def exporter(model: nn.Module, inputs: Sequence[Tensor]) -> Export:
    """Gives the model as ONNX. It is exported once, and only if a runtime is there to ask."""
    return cache(partial(_as_onnx, _FlatOutputs(model).eval(), tuple(inputs)))


class _FlatOutputs(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(float_tensors(self.model(*inputs)))


def _as_onnx(model: nn.Module, inputs: tuple[Tensor, ...]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:  # the older exporter is several times faster, and the newer one takes more models
            file = io.BytesIO()
            torch.onnx.export(model, inputs, file, opset_version=OPSET, dynamo=False)  # type: ignore[arg-type]
            return file.getvalue()
        except (RuntimeError, TypeError):
            program = torch.onnx.export(model, inputs, opset_version=OPSET, verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _onnx_runtime(export: Export, inputs: Sequence[Tensor]) -> Predictor:
    switch_off_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # some Windows builds ignore the variable
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(export(), options, ["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: list(map(torch.from_numpy, session.run(None, feed)))


def _openvino(export: Export, inputs: Sequence[Tensor], **precision: str) -> Predictor:
    switch_off_telemetry()
    import openvino

    settings = precision | {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # the calling thread is the other runtimes' too
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(export()), "CPU", settings).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: list(map(torch.from_numpy, request.infer(arrays, share_inputs=True).to_tuple()))


# Left to itself, OpenVINO takes bfloat16 or float16 where the machine has it.
INEXACT_RUNTIMES = {"openvino default": _openvino}
RUNTIMES: dict[str, Callable[[Export, Sequence[Tensor]], Predictor]] = {
    "onnxruntime": _onnx_runtime,
    "openvino": partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
    **INEXACT_RUNTIMES,
}
