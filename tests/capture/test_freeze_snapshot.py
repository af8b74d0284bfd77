"""A snapshot's life: its independence, other shapes, threads, and what it refuses."""

import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import make_dataclass
from functools import partial

import numpy as np
import pytest
import torch
from frozen_checks import Forward, assert_matches, steps, trained
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import convpool
from convpool import CaptureError, freeze
from convpool.capture import runner


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout()
    head = nn.AdaptiveAvgPool2d(2), Forward(lambda y: y.view(y.size(0), -1)), nn.Linear(32, 5)
    return trained(nn.Sequential(*layers, *head))


@pytest.fixture
def x():
    return torch.randn(2, 3, 12, 12)


def test_a_model_in_training_is_frozen_in_eval_mode_and_left_alone(model, x):
    before = deepcopy(model.train().state_dict())
    frozen = freeze(model, x).train()
    assert all(layer.training for layer in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_matches(frozen, model.eval(), x)
    assert not frozen(x.requires_grad_()).requires_grad


def test_later_changes_reach_neither_old_shapes_nor_new(model, x):
    offset = torch.ones(5)
    whole = Forward(lambda x, layer: layer(x).maximum(offset - 2) * offset, model)
    frozen, original = freeze(whole, x), deepcopy(model)
    for tensor in (*model.state_dict().values(), offset):
        tensor.data.zero_()
    for images in (x, torch.randn(3, 3, 9, 7)):
        assert_matches(frozen, Forward(lambda x, layer: layer(x).clamp(min=-1), original), images)


def test_results_belong_to_the_caller(model, x):
    whole = Forward(lambda x, net: (net(x), x, x[0], net[0].bias, net[0].bias[:2] * 2), model)
    frozen = freeze(whole, x)
    results = frozen(x)
    kept, original = deepcopy(results), x.clone()
    for result in frozen(x.normal_()):
        result.zero_()
    torch.testing.assert_close(results, kept, rtol=0, atol=0)
    torch.testing.assert_close(frozen(original), kept, rtol=0, atol=0)


def test_inputs_are_never_changed(model, x):
    whole, before = nn.Sequential(nn.ReLU(inplace=True), model), x.clone()
    result = freeze(whole, x)(x)
    assert torch.equal(x, before)
    torch.testing.assert_close(result, whole(x))


def test_an_input_that_is_overwritten_and_returned(x):
    def forward(x):
        x.relu_()
        return x

    before = x.clone()
    assert torch.equal(freeze(Forward(forward), x)(x), before.relu()) and torch.equal(x, before)


def test_arguments_of_every_kind(model, x):
    def forward(a, b, net, scale=1, extra=None):
        return net(a - 2 * b) * scale + (0 if extra is None else extra["shift"][0])

    whole, other = Forward(forward, model), torch.randn_like(x)
    frozen = freeze(whole, (x, x), scale=2)  # the same tensor twice must not tie the two together
    assert_matches(frozen, whole, x, other, scale=2)
    assert_matches(frozen, whole, x, other, scale=-0.5)
    assert_matches(frozen, whole, other, x, extra={"shift": [torch.randn(5)]})


def test_a_dict_that_is_not_keywords_is_one_argument(model, x):
    class TakesBatch(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch["image"])

    whole = TakesBatch(model)
    assert_matches(freeze(whole, {"image": x}), whole, {"image": x})


def programs(frozen, *arguments):
    """How each part of a call runs."""
    return [line.partition(":")[0] for line in steps(frozen, *arguments)]


def test_many_shapes_take_few_captures(captured, model, x):
    frozen = freeze(model, x)
    for size in range(5, 15):
        images = torch.randn(size - 3, 3, size, 2 * size + 1)
        assert_matches(frozen, model, images)
        assert programs(frozen, images) == ["fused"]
    assert len(captured) <= 3


class SamePadding(nn.Conv2d):
    """As TensorFlow pads, which holds the size several times in the next layer's."""

    def forward(self, x):
        rows, columns = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
        sides = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        return super().forward(F.pad(x, sides))


def test_padding_that_is_computed_from_sizes_takes_one_more_capture(captured):
    model = nn.Sequential(*(SamePadding(2, 2, 3, 2) for _ in range(6)))
    frozen = freeze(model, torch.randn(1, 2, 128, 128))
    for size in [(150, 161), (131, 200), (257, 129)]:
        assert_matches(frozen, model, torch.randn(1, 2, *size))
    assert len(captured) == 2


def test_a_branch_on_such_a_size_is_guarded():
    branch = Forward(lambda y: y + 1 if y.shape[2] > 5 else y * y.shape[3])
    model = nn.Sequential(SamePadding(2, 2, 3, 2), SamePadding(2, 2, 3, 2), branch)
    frozen = freeze(model, torch.randn(1, 2, 30, 30))
    for size in [(25, 17), (20, 17), (21, 31), (19, 22), (3, 4)]:
        assert_matches(frozen, model, torch.randn(1, 2, *size))


def test_a_recurrent_layer_is_not_captured_again_for_each_length(captured):
    def forward(x, conv, gru):
        return gru(conv(x).relu().mean(2).transpose(1, 2))[0]

    model = Forward(forward, nn.Conv2d(1, 8, 3), nn.GRU(8, 4, batch_first=True))
    frozen = freeze(model, torch.randn(2, 1, 6, 9))
    assert_matches(frozen, model, torch.randn(2, 1, 6, 10))
    before = len(captured)
    for length in range(11, 16):
        assert_matches(frozen, model, images := torch.randn(2, 1, 6, length))
    assert len(captured) == before and "fused" in frozen.describe(images)


def test_other_layouts_and_an_empty_batch(model, x):
    frozen = freeze(model[:4], x)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    for images in (channels_last, x[:, :, ::2, 1:], x[:1].expand(4, -1, -1, -1), x[:0]):
        assert_matches(frozen, model[:4], images)
    assert frozen(channels_last).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 3)),
        lambda x: F.pad(x, (0, int(x.shape[3]) % 2, 0, int(x.shape[2]) % 3)),
        lambda x: F.pad(x, (1, 2)) if x.shape[3] % 2 else -x,
        lambda x: F.avg_pool2d(x, x.shape[2] // 4) * len(x),
        lambda x: x + torch.arange(x.shape[3]) / x.shape[2],
    ],
)
def test_what_depends_on_the_size_stays_right(model, x, prepare):
    whole = nn.Sequential(Forward(prepare), model)
    frozen = freeze(whole, x)
    for shape in [(2, 3, 13, 11), (2, 3, 14, 10), (1, 3, 9, 15), (2, 3, 12, 12)]:
        assert_matches(frozen, whole, torch.randn(shape))


def test_only_so_many_captures_are_made(monkeypatch, captured):
    monkeypatch.setattr(runner, "MOST_CAPTURES", 2)
    frozen = freeze(Forward(torch.mul), (torch.ones(1), 0.0))
    assert [frozen(torch.ones(1), n / 2).item() for n in range(6)] == [n / 2 for n in range(6)]
    assert len(captured) == 2


def test_a_dropped_snapshot_is_freed(model, x):
    frozen = freeze(model, x)
    frozen(torch.randn(3, 3, 9, 9))
    weight = weakref.ref(frozen._copy.model[0].weight)
    del frozen
    gc.collect()
    assert weight() is None


def test_threads_share_a_snapshot_while_it_meets_new_shapes(model, x):
    whole = Forward(lambda x, net: net(x).softmax(1) * int(x.shape[3]), model)
    frozen = freeze(whole, x)
    inputs = [torch.randn(2, 3, 12, 12 + (i // 100 if i % 7 == 0 else 0)) for i in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    torch.testing.assert_close(results, [whole(images) for images in inputs])


def test_inference_mode_and_autocast_leave_no_trace(model, x):
    with torch.inference_mode(), torch.autocast("cpu"):
        frozen = freeze(model, x.clone())
    assert_matches(frozen, model, x)


def test_copying_and_pickling(model, x):
    frozen = freeze(model[:4], x)
    for copy in (deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(copy(x), frozen(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_weights_that_a_hook_computes(model, x, wrap):
    wrap(model[0])
    model[0].register_forward_hook(lambda layer, inputs, output: output + 1)
    frozen = freeze(model, x)
    torch.testing.assert_close(frozen(x), model(x))
    assert programs(frozen, x) == ["fused"]


def test_a_snapshot_inside_a_model_that_is_frozen(model, x):
    whole = nn.Sequential(freeze(model, x), nn.Linear(5, 2))
    torch.testing.assert_close(freeze(whole, x)(x), whole[1](model(x)))


class Counting(nn.Module):
    def __init__(self, uses_count):
        super().__init__()
        self.uses_count = uses_count
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * (self.calls if self.uses_count else 2)


def test_state_is_refused_only_if_results_depend_on_it(x):
    assert torch.equal(freeze(Counting(uses_count=False), x)(x), 2 * x)
    with pytest.raises(CaptureError, match="each call changes calls"):
        freeze(Counting(uses_count=True), x)


def test_a_branch_on_values_is_named(x):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(CaptureError, match=r"Branching.*depends on the values.*x.sum\(\) > 0"):
        freeze(Branching(), x)


def test_an_input_that_the_model_refuses_gets_the_models_error(model, x):
    frozen = freeze(model, x)
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 4"):
        frozen(torch.randn(2, 4, 12, 12))
    assert_matches(frozen, model, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.relu, torch.ones(1)), "takes a torch.nn.Module"),
        ((nn.ReLU(),), "needs an example"),
        ((nn.ReLU(), np.ones(3)), "but got ndarray"),
        ((nn.ReLU(), torch.eye(2).to_sparse()), "dense tensors"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        freeze(*arguments)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_models_that_cannot_be_captured_say_what_to_do(x):
    with pytest.raises(CaptureError, match="call the model first"):
        freeze(nn.LazyConv2d(2, 3), x)
    with pytest.raises(CaptureError, match="is TorchScript"):
        freeze(torch.jit.script(nn.ReLU()), x)


def test_a_result_may_be_a_dataclass(model, x):
    scores = make_dataclass("Scores", ["logits", "images"])
    result = freeze(Forward(lambda x, net: scores(net(x), x), model), x)(x)
    torch.testing.assert_close(result.logits, model(x))
    assert torch.equal(result.images, x) and result.images.data_ptr() != x.data_ptr()


def test_converting_a_snapshot(model, x):
    frozen = freeze(model, x).to("cpu").double()
    assert model[0].weight.dtype == torch.float32
    torch.testing.assert_close(frozen(x.double()), model.double()(x.double()))


def test_an_accelerated_model_in_training_is_frozen_like_any_other(model, x):
    original, accelerated = deepcopy(model), convpool.accelerate(model).train()
    frozen = freeze(accelerated, x)
    accelerated(x).sum().backward()
    torch.optim.SGD(accelerated.parameters(), lr=1).step()
    assert_matches(frozen, original, x)
    assert_matches(frozen, original, torch.randn(1, 3, 7, 9))


def replaces(self, x):
    self.calls = self.calls + 1
    return x * self.calls


def fills_a_view(self, x):
    self.calls.view(1)[0] = self.calls + 1
    return x * self.calls


def returns_it(self, x):
    self.calls.add_(x.sum())
    return self.calls


def branches_too(self, x):
    self.calls += 1
    return x * self.calls if x.sum() > -1e9 else x


@pytest.mark.parametrize("forward", [replaces, fills_a_view, returns_it, branches_too])
def test_every_way_of_keeping_state_is_refused(x, forward):
    kind = type("Stateful", (Counting,), {"forward": forward})
    with pytest.raises(CaptureError, match=r"each call changes 0\.calls"):
        freeze(nn.Sequential(kind(uses_count=True)), x)


def test_a_write_through_an_operator_that_returns_its_input_is_kept(x):
    def forward(x, conv):
        h = conv(x)
        F.dropout(h, 0.0).relu_()
        return h + 1

    whole = Forward(forward, nn.Conv2d(3, 4, 3))
    assert_matches(freeze(whole, x), whole, x)


def test_a_functional_convolution_keeps_its_algorithm():
    weight, x = torch.randn(64, 64, 3, 3), torch.randn(1, 64, 32, 32)
    for algorithm in ("direct", "winograd"):
        convolve = partial(convpool.conv2d, weight=weight, algorithm=algorithm)
        report = freeze(Forward(convolve), x).describe(x)
        assert ("Winograd" in report) == (algorithm == "winograd")


def test_the_parts_of_a_model_that_branches_are_frozen_quietly(model, x, capfd, recwarn):
    def detect(images, net):
        scores = net(torch.stack(images).relu_())
        images[0].zero_()
        return [{"kept": row[row > row.mean()], "bias": net[0].bias} for row in scores]

    whole, before = Forward(detect, model), x.clone()
    frozen = freeze(whole, [*x])
    for result in frozen([*x]):
        result["bias"].zero_()
    assert torch.equal(x, before)
    assert_matches(frozen, whole, [*x])
    assert "layers.0 (Sequential): captured" in frozen.describe([*x])
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_a_forward_in_python_may_tell_its_parts_something_new_at_each_call(x):
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * self.scale

    def forward(x, conv):
        conv.scale = x.max() if x.sum() > 0 else x.min()
        return conv(x)

    whole = Forward(forward, Scaled(3, 4, 3))
    frozen = freeze(whole, x + 1)
    for images in (x + 2, x - 2):
        assert_matches(frozen, whole, images)


def test_a_hook_on_the_model_itself_is_frozen_too(model, x):
    model.register_forward_hook(lambda _, inputs, output: output + 1)
    assert_matches(freeze(model, x), model, x)


def test_a_snapshot_shows_the_models_attributes_but_not_its_layers(model, x):
    class Described(nn.Sequential):
        num_classes, device = 5, property(lambda self: self[0][0].weight.device)

    whole = Described(model)
    whole.config = {"labels": "abcde"}
    frozen = freeze(whole, x)
    assert (frozen.config, frozen.num_classes, frozen.device) == (whole.config, 5, x.device)
    assert not hasattr(frozen, "0") and not hasattr(frozen, "missing") and not frozen.state_dict()
