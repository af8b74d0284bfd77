"""torch.compile, torch.export, ONNX, torch.fx and TorchScript, on a model with every layer."""

import io
import pickle
import shutil

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from ops.oracle import channels_last, leaves
from torch.testing import assert_close

import convpool
from convpool import nn
from convpool.ops import choose

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def every_layer():
    return torch.nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2, 2, bias=False),
        nn.AvgPool2d(2),
        nn.AdaptiveMaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    )


def every_extra():
    return torch.nn.Sequential(
        nn.Conv2d(2, 3, 4, 2, "same", padding_mode="symmetric"),
        nn.ConvTranspose2d(3, 2, 3, 2, "same"),
        nn.MaxPool2d(3, 2, "same"),
        nn.AvgPool2d(2, 1, ((0, 1), (2, 0)), count_include_pad=False, dilation=2),
    )


models = pytest.mark.parametrize("build", [every_layer, every_extra])


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def assert_trains_alike(traced, model, x):
    tensors = [x.requires_grad_(), *model.parameters()]
    y, expected = traced(x), model(x)
    assert_close(y, expected, check_stride=True)
    upstream = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(out, tensors, upstream) for out in (y, expected)))


@models
def test_compile_keeps_our_kernels_in_one_graph(build):
    model = build()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_trains_alike(compiled, model, torch.randn(2, 2, 8, 8))
    with torch.profiler.profile() as profile:
        compiled(*leaves([torch.randn(2, 2, 8, 8)])).sum().backward()
    called = {event.name for event in profile.events()}
    assert {"convpool::conv_forward", "convpool::conv_weight_grad", "convpool::pool_grad"} <= called
    assert "aten::convolution" not in called


def test_one_graph_serves_every_size():
    model = every_layer()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_alike(compiled, model, torch.randn(3, 2, 12, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(compiled, model, torch.randn(5, 2, 16, 13))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor():
    model = every_layer()
    compiled = torch.compile(model, fullgraph=True)
    assert_trains_alike(compiled, model, channels_last(torch.randn(2, 2, 8, 8)))


def test_compile_with_autocast_textbook_forms_and_transforms():
    def compute(x, w):
        with torch.autocast("cpu"):
            rounded = convpool.conv2d(x[0], w)
        grad = torch.func.grad(lambda w: convpool.conv2d(x, w).sin().sum())(w)
        pooled = convpool.pool2d(convpool.corr2d(x, [[1, -1]], 2), 2, "min")
        return rounded, grad, pooled, convpool.max_pool2d(x, 2, return_indices=True)

    x, w = torch.randn(2, 2, 6, 6), torch.randn(3, 2, 3, 3)
    compiled = torch.compile(compute, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, w), compute(x, w))


def test_opcheck():
    x, w, bias = leaves([torch.randn(2, 2, 5, 5), torch.randn(4, 2, 3, 3), torch.randn(4)])
    conv = choose.conv2d(x, w, bias, 2, 1, 1, 1, "zeros", "auto")
    maximum = choose.max_pool2d(x, 2, 2, 0, 1, False, True, "auto")
    average = choose.adaptive_avg_pool2d(x, 2, "auto")
    dy, pooled = leaves([torch.randn(2, 4, 3, 3), torch.randn(2, 2, 2, 2)])
    indices = convpool.max_pool2d(x, 2, return_indices=True)[1]
    for step, tensors in [
        (conv, (x, w, bias)),
        (conv.input_grad, (dy, w, None)),
        (conv.weight_and_bias_grad, (x, dy)),
        (maximum, (x,)),
        (average, (x,)),
        (maximum.grad, (pooled, indices)),
    ]:
        operator = getattr(torch.ops.convpool, step.name).default
        results = torch.library.opcheck(operator, (*tensors, *step.flatten()))
        assert set(results.values()) == {"SUCCESS"}


@models
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_standard_operators(build, strict):
    model = build()
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(
        model, (torch.randn(2, 2, 8, 8),), dynamic_shapes=shapes, strict=strict
    )
    targets = {str(node.target) for node in program.graph.nodes}
    assert "aten.conv2d.default" in targets
    assert not any("convpool" in target for target in targets)
    x = torch.randn(5, 2, 8, 8)
    assert_close(program.module()(x), model(x))


@models
def test_onnx(build):
    model, x = build().eval(), torch.randn(2, 2, 8, 8)
    graph = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    (y,) = ReferenceEvaluator(graph).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


@models
def test_fx_records_our_functions(build):
    model = build()
    traced = torch.fx.symbolic_trace(model)
    assert convpool.conv2d in {node.target for node in traced.graph.nodes}
    x = torch.randn(2, 2, 8, 8)
    assert_trains_alike(traced, model, x)
    assert_close(pickle.loads(pickle.dumps(traced))(x), model(x))


def test_fx_records_the_textbook_forms():
    def edges(x):
        return convpool.pool2d(convpool.corr2d(x, [[1, -1]]), 2)

    x = torch.randn(5, 5)
    assert torch.equal(torch.fx.symbolic_trace(edges)(x), edges(x))


def test_compiled_autograd_takes_over_an_ordinary_forward_pass():
    model, x = every_layer(), torch.randn(2, 2, 8, 8)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    loss = model(x).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [torch.jit.trace, lambda model, x: torch.jit.script(model)])
def test_torchscript(convert):
    model, file = every_layer(), io.BytesIO()
    torch.jit.save(convert(model, torch.randn(2, 2, 8, 8)), file)
    file.seek(0)
    x = torch.randn(3, 2, 8, 8)
    assert_close(torch.jit.load(file)(x), model(x))
