"""Where calls on CUDA tensors go. Fake tensors stand in for them, so no GPU is needed."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import convpool
from convpool.cli import main
from convpool.gpu import families
from convpool.ops import dispatch


def route(inputs, outputs, groups=1, padding_mode="zeros", algorithm="auto"):
    x = torch.empty(1, inputs, 9, 9, device="meta")
    w = torch.empty(outputs, inputs // groups, 3, 3, device="meta")
    options = 1, 1, 1, groups, padding_mode, algorithm
    step = dispatch._choose(convpool.conv2d, (x, w, None), options, cuda=True)
    return step if isinstance(step, str) else step.algorithm


def test_pytorch_runs_until_ours_is_asked_for():
    assert "algorithm='triton' selects it" in route(1, 6)
    assert route(1, 6, algorithm="triton") == route(64, 64, 64, algorithm="triton") == "triton"
    assert "cuDNN" in route(64, 64, algorithm="triton")
    assert "only with zeros" in route(1, 6, padding_mode="reflect", algorithm="triton")


def test_a_proven_family_becomes_the_default(monkeypatch):
    monkeypatch.setattr(families, "PROVEN", frozenset({"depthwise"}))
    monkeypatch.setattr(families, "has_triton", lambda: True)
    assert route(64, 64, 64) == "triton"
    assert "not been shown faster" in route(1, 6)
    monkeypatch.setattr(families, "has_triton", lambda: False)
    assert route(64, 64, 64) != "triton"


def test_a_cuda_tensor_never_reaches_a_cpu_kernel():
    with FakeTensorMode():
        x, w = torch.empty(1, 1, 5, 5), torch.empty(1, 1, 3, 3, device="cuda")
    step = convpool.ops.choose.conv2d(x, w, None, 1, 0, 1, 1, "zeros", "auto")
    with pytest.raises(RuntimeError, match="only with algorithm='triton'"):
        convpool.ops.launch.launch(step, (x, w, None))


def test_triton_on_cpu_tensors_is_a_clear_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"needs CUDA tensors|needs Triton"):
        convpool.max_pool2d(torch.ones(1, 1, 4, 4), 2, algorithm="triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_benchmark_says_when_there_is_no_gpu(capsys):
    assert main(["bench", "--device", "cuda"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
