"""The other inference runtimes, if they are installed, in float32 and on PyTorch's thread count.

Both report usage to their makers as soon as they are imported, so that is switched off first.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

Predictor = Callable[[], Tensor]


def installed_runtimes(model: nn.Module, images: Tensor) -> dict[str, Predictor]:
    """For each runtime, by name, a function that runs `model` on `images`."""
    loaders = {"onnxruntime": _onnx_runtime, "openvino": _openvino}
    found = [name for name in loaders if find_spec(name)]
    if not found or not find_spec("onnxscript"):
        return {}
    _switch_off_telemetry()  # the exporter, too, may import a runtime
    exported = _as_onnx(model, images)
    return {name: loaders[name](exported, images) for name in found}


def _switch_off_telemetry() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO's own switch is a file in the user's home, which is not ours to write. It falls
    # back on a stub that sends nothing when this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def _as_onnx(model: nn.Module, images: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(model, (images,), input_names=["images"], verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _onnx_runtime(exported: bytes, images: Tensor) -> Predictor:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # some Windows builds ignore the variable
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    feed = {"images": images.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino(exported: bytes, images: Tensor) -> Predictor:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 where the machine has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # the calling thread is the other runtimes' too
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(exported), "CPU", settings).create_infer_request()
    array = images.numpy()
    return lambda: torch.from_numpy(request.infer(array, share_inputs=True)[0])
