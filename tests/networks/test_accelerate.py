"""An accelerated model against a plain float64 copy of itself: what is fused, and its results."""

import copy
import random

import pytest
import torch
from accelerated import Net, agree, conv, fused_layers, fused_steps, image
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import convpool


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Conv2d(before, after, 1, stride) if stride > 1 else None

    def forward(self, x):
        identity = x
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def resnet():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Identity(), nn.Linear(8, 5)
    return nn.Sequential(conv(), Block(4, 4, 1), Block(4, 8, 2), *head)


@pytest.mark.parametrize("backend", ["torch", "convpool"])
def test_lenet_is_one_program(backend):
    fast = agree(convpool.models.lenet(backend=backend), torch.randn(5, 1, 28, 28))
    assert fused_steps(fast) == [12]


@pytest.mark.parametrize("training", [True, False])
def test_a_residual_network_is_one_program(training):
    assert fused_steps(agree(resnet().train(training), image())) == [19]


@pytest.mark.parametrize(
    "flatten",
    [
        lambda x: x.view(x.size(0), -1),
        lambda x: x.view(-1, 256),
        lambda x: x.view(len(x), x.size()[1:].numel()),
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.contiguous().view(-1, x.shape[1] * x.shape[2] * x.shape[3]),
        lambda x: torch.reshape(x, (-1, 256)),
        lambda x: torch.flatten(x, 1),
        lambda x: x.flatten(start_dim=-3),
        lambda x: x.mean((2, 3)),
        lambda x: torch.mean(x, dim=[-1, -2], keepdim=True).flatten(1),
        lambda x: F.avg_pool2d(x, x.size()[3]).squeeze(),
        lambda x: F.adaptive_max_pool2d(x, 1).squeeze(-1).squeeze(-1),
    ],
)
def test_ways_to_flatten(flatten):
    features = flatten(torch.zeros(3, 4, 8, 8)).shape[1]
    model = Net(lambda s, x: s.b(flatten(s.a(x))), a=conv(), b=nn.Linear(features, 2))
    fast = agree(model, image())
    assert len(fused_steps(fast)) == 1
    assert "PyTorch" not in convpool.describe(fast)


def test_a_view_that_changes_the_batch_is_no_flatten():
    agree(Net(lambda s, x: s.b(s.a(x).view(-1, 128)), a=conv(), b=nn.Linear(128, 2)), image())


@pytest.mark.parametrize(
    "layer",
    [
        *(
            nn.ReLU(),
            nn.ReLU6(True),
            nn.Sigmoid(),
            nn.Tanh(),
            nn.SiLU(True),
            nn.Hardtanh(-0.2, 0.3),
        ),
        *(nn.GELU(), nn.GELU("tanh"), F.relu, F.relu6, F.silu, F.gelu, torch.relu_, torch.sigmoid),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        nn.AdaptiveAvgPool2d((None, 3)),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2),
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 4, 3, 2, 1)),
        nn.Sequential(nn.Dropout(), nn.ReLU()).eval(),
        *(nn.LeakyReLU(0.1, True), nn.PReLU(4), nn.Dropout(), nn.Dropout2d(), nn.GroupNorm(2, 4)),
        *(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 4, 2, 2), nn.Linear(8, 8)),
        lambda x: torch.add(x, x, alpha=2) + x.mean(0) + 1,
        lambda x: F.pad(x, (1, 1, 1, 1), value=2.0),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: x.tanh(),
        lambda x: F.max_pool2d(input=x, kernel_size=[2, 2]),
        lambda x: torch.max_pool2d(x, 2),
    ],
)
def test_layers_that_fuse(layer):
    model = Net(lambda s, x: s.c(s.b(s.a(x))), a=conv(), b=layer, c=conv(4))
    fast = agree(model, image())
    assert len(fused_steps(fast)) == 1
    assert "PyTorch" not in convpool.describe(fast)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.BatchNorm2d(4, momentum=None), nn.InstanceNorm2d(4, track_running_stats=True)),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        lambda x: x + torch.randint(5, x.shape),
    ],
)
def test_other_operators_split_the_program(layer):
    before, after = nn.Sequential(conv(), nn.Tanh()), nn.Sequential(conv(4), nn.Tanh())
    model = Net(lambda s, x: s.c(s.b(s.a(x) * 2)), a=before, b=layer, c=after)
    assert fused_layers(agree(model, image())) == [1, 1]


def changes_its_input(s, x):
    return s.a(F.relu(x, inplace=True))


def changes_an_alias(s, x):
    y = s.a(x)
    view = y[:, :2]
    return s.b(y.relu_()), view


def reads_before_and_after(s, x):
    y = s.a(x)
    before = s.b(y * 1).sum() + (y + y)
    alias = y
    y += s.b(y * 2)
    return before.tanh(), alias


def changes_the_base_of_a_flatten(s, x):
    y = s.a(x)
    flat = y.flatten(1)
    y.mul_(2)
    flat += 1
    return y, flat


def changes_between_pad_and_convolution(s, x):
    y = s.a(x)
    padded = F.pad(y, (1, 1, 1, 1))
    y[:, 0] = 0
    return s.b(padded), y


def reads_statistics(s, x):
    y = s.bn(s.a(x))
    mean = s.bn.running_mean.clone()
    return s.bn(s.b(y)), mean, s.bn.num_batches_tracked * 1.0


def shares_batch_norm(s, x):
    first, second = s.bn(s.a(x)), s.bn(s.a(x + 1))
    return second.relu(), first.relu()


@pytest.mark.parametrize(
    "forward",
    [
        changes_its_input,
        changes_an_alias,
        reads_before_and_after,
        changes_the_base_of_a_flatten,
        changes_between_pad_and_convolution,
        reads_statistics,
        shares_batch_norm,
    ],
)
def test_mutation_is_seen_by_the_same_readers(forward):
    fast = agree(Net(forward, a=conv(), b=conv(4), bn=nn.BatchNorm2d(4)), image())
    assert convpool.describe(fast).startswith("Net: captured")


STEPS = [
    lambda s, x, y: s.b(x),
    lambda s, x, y: s.bn(x),
    lambda s, x, y: x.tanh(),
    lambda s, x, y: x.tanh_(),
    lambda s, x, y: x + y,
    lambda s, x, y: x.add_(y),
    lambda s, x, y: x.mul_(0.5),
    lambda s, x, y: x[:],
    lambda s, x, y: x.flatten(1).view(x.shape),
]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_random_programs_that_alias_and_mutate(seed):
    draw = random.Random(seed)
    program = [(draw.choice(STEPS), draw.randint(0, i), draw.randint(0, i)) for i in range(7)]
    returned = draw.sample(range(8), 2)

    def forward(s, x):
        values = [s.a(x)]
        for step, first, second in program:
            values.append(step(s, values[first], values[second]))
        return [values[index] for index in returned]

    with torch.no_grad():  # autograd forbids many of these programs
        fast = agree(Net(forward, a=conv(), b=conv(4), bn=nn.BatchNorm2d(4)), image())
    assert convpool.describe(fast).startswith("Net: captured")


def test_a_returned_activation_stays_in_the_autograd_graph():
    def forward(s, x):
        features = s.a(x).relu()
        return {"features": features, "used": s.b(features).relu(), "unused": s.c(features).relu()}

    model = Net(forward, a=conv(), b=conv(4), c=conv(4))
    x, gradients = image(), []
    for net in (copy.deepcopy(model), convpool.accelerate(model)):
        out = net(x)
        out["features"].retain_grad()
        out["used"].sum().backward()
        gradients.append(out["features"].grad)
        assert net.c.weight.grad is None
    torch.testing.assert_close(*gradients)


def test_frozen_and_shared_weights():
    shared, tied = conv(4), conv(4)
    tied.weight = shared.weight
    model = nn.Sequential(conv().requires_grad_(False), shared, nn.Tanh(), shared, tied)
    fast = agree(model, image())
    assert fused_steps(fast) == [5]
    assert model[0].weight.grad is None
    assert fast[1] is fast[3]


def test_two_forwards_and_a_smaller_batch_before_one_backward():
    model = resnet()
    plain, batches = copy.deepcopy(model).double(), (image(6), image(6), image(2))
    sum(convpool.accelerate(model)(x).square().sum() for x in batches).backward()
    sum(plain(x.double()).square().sum() for x in batches).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("x", [image()[0], image(0), image().to(memory_format=torch.channels_last)])
def test_other_inputs(x):
    agree(nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2)), x)


@pytest.mark.parametrize("x", [torch.zeros(2, 5, 8, 8), image()[0], image().double(), [1.0]])
def test_a_wrong_input_raises_as_in_pytorch(x):
    model = resnet()
    with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
        model(x)
    with pytest.raises(theirs.type):
        convpool.accelerate(model)(x)


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match="not function"):
        convpool.accelerate(resnet)


@pytest.mark.parametrize("name", ["ResNet", "MobileNetV2"])
def test_the_blocks_of_transformers_models_are_fused(name):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "MobileNetV2": {"depth_multiplier": 0.1, "finegrained_output": False},
    }
    config = getattr(transformers, f"{name}Config")(**sizes[name])
    model = getattr(transformers, f"{name}ForImageClassification")(config).eval()
    fast, x = convpool.accelerate(model), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        ours, theirs = fast(x, output_hidden_states=True), model(x, output_hidden_states=True)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.to_tuple(), theirs.to_tuple())
    report = convpool.describe(fast)
    assert report.count(":conv2d") == sum(isinstance(m, nn.Conv2d) for m in model.modules())
    assert len(fused_steps(fast)) >= 1 and "convpool" not in report
