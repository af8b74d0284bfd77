"""Whatever Python a forward holds, it means what it did."""

import copy
import dataclasses
import functools
import random
import types
import typing
from collections import OrderedDict

import numpy as np
import pytest
import torch
from accelerated import Net, agree, assert_same, conv, fused_layers, image
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import convpool

SCALE = 1.0
SEEN = []


def block():
    # A bias before batch norm has a gradient of zero, of which float32 gives only the rounding.
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Config(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def counts(s, x):
    s.calls += 1
    return s.a(x) * s.calls


def appends(s, x):
    s.history.append(1)
    return s.a(x) * len(s.history)


def writes_a_dict(s, x):
    s.notes["n"] = s.notes.get("n", 0) + 1
    return s.a(x) * s.notes["n"]


def stops_gradients(s, x):
    with torch.no_grad():
        y = s.a(x)
    return y * x.sum()


def hooks_a_tensor(s, x):
    y = s.a(x)
    y.register_hook(lambda gradient: gradient * 2)
    return y.tanh()


def reshapes_in_place(s, x):
    y = s.a(x) * 1
    y.unsqueeze_(0)
    return y * y.dim()


@pytest.mark.parametrize(
    "forward",
    [
        *(counts, appends, writes_a_dict, stops_gradients, hooks_a_tensor, reshapes_in_place),
        lambda s, x: s.a(x) * random.random(),
        lambda s, x: s.a(x) * random.uniform(1, 2),
        lambda s, x: s.a(x) * s.generator.random(),
        lambda s, x: s.a(x) * next(s.ticks),
        lambda s, x: s.a(x) if x.sum() > 0 else -s.a(x),
        lambda s, x: s.a(x) * float(x.detach().max()),
        lambda s, x: s.a(x) * x.max().item(),
        lambda s, x: s.a(x) * (2 if isinstance(x, torch.Tensor) else 3),
        lambda s, x: s.a(x) * (2 if x.requires_grad and torch.is_grad_enabled() else 3),
        lambda s, x: s.a(x) * (2 if x.grad_fn is None else 3),
        lambda s, x: s.a(x) * (2 if x.device.type == "cpu" else 3),
        lambda s, x: s.a(x) * (2 if x.device.type in {"cpu", "mps"} else 3),
        lambda s, x: s.a(x) * (2 if x.contiguous() is x else 3),
        lambda s, x: s.a(x) * (2 if hasattr(x, "_version") else 3),
        lambda s, x: s.a(x) * (2 if isinstance(s.a[0].weight, nn.Parameter) else 3),
        lambda s, x: s.a(x) * (5 if torch.is_grad_enabled() is True else 1),
        lambda s, x: s.a(x) * (5 if isinstance(s.ordered, OrderedDict) else 1),
        lambda s, x: s.a(x) * (5 if isinstance(s.notes, OrderedDict) else 1),
        lambda s, x: s.a(x) * getattr(s.config, "scale", 1) + getattr(s.config, "shift", 2),
        lambda s, x: s.a(x) * (-1) ** torch.arange(8),
        lambda s, x: s.a(x) * (-2.0) ** (torch.arange(8) % 3),
        lambda s, x: s.a(x) / x[x > 0].shape[0],
        lambda s, x: s.a(x.to(next(s.parameters()).device)),
        lambda s, x: s.a[1:](s.a[0](x)),
        lambda s, x: Reverse.apply(s.a(x)),
        lambda s, x: checkpoint(s.a, x, use_reentrant=False),
    ],
)
def test_a_forward_keeps_its_meaning_and_its_block_is_fused(forward):
    state = {"calls": 0, "history": [], "notes": {}, "ticks": iter(range(1, 9))}
    state |= {"ordered": OrderedDict(a=1), "config": Config(scale=5)}
    model = Net(forward, a=block(), generator=np.random.default_rng(0), **state)
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    for x in (image() + 1, image() - 1, image()):
        assert_same(fast, plain, x)
    assert fused_layers(fast) == [2]


def test_side_effects_happen_once_a_call_with_real_tensors(capsys):
    def stashes(s, x):
        s.features = s.a(x)
        return s.features

    def prints(s, x):
        print("called")
        return s.a(x)

    def records(s, x):
        SEEN.append(x)
        return s.a(x)

    inner = Net(stashes, a=block())
    fast = convpool.accelerate(Net(prints, a=Net(records, a=inner)))
    for calls in (1, 2):
        assert fast(image()) is inner.features
        assert capsys.readouterr().out == "called\n"
        assert [type(x) for x in SEEN] == [torch.Tensor] * calls


def test_what_a_forward_reads_may_change_between_calls(monkeypatch):
    offset = 0.0

    def forward(s, x):
        y = s.act(s.a(x)) * s.scale * SCALE + offset + s.config.shift + sum(s.terms) + s.mask
        return y * 2 if s.training or hasattr(s, "boost") else y

    def shift(_):
        nonlocal offset
        offset += 1

    state = {"scale": 1, "config": types.SimpleNamespace(shift=0), "terms": [1], "mask": 0}
    model = Net(forward, a=block(), act=F.relu, **state)
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    changes = [
        lambda m: None,
        lambda m: setattr(m, "scale", np.float32(3)),
        lambda m: setattr(m, "act", functools.partial(F.hardtanh, min_val=0.5)),
        lambda m: setattr(m, "mask", torch.ones(8)),
        lambda m: setattr(m, "mask", torch.arange(8.0)),
        lambda m: setattr(m.config, "shift", 2),
        lambda m: m.terms.append(5),
        lambda m: monkeypatch.setitem(globals(), "SCALE", 7.0),
        shift,
        lambda m: m.eval(),
        lambda m: setattr(m, "boost", None),
        lambda m: m.a[1].train(),
        lambda m: setattr(m.a[1], "momentum", 0.5),
        lambda m: setattr(m.a[0], "padding", (0, 1)),
    ]
    for change in changes:
        change(model), change(plain)
        assert_same(fast, plain, image())
        assert fused_layers(fast) == [2]


def test_an_attribute_that_changes_at_every_step_leaves_the_blocks_fused():
    model = Net(lambda s, x: s.a(x) * s.alpha, a=block().eval())
    fast, x = convpool.accelerate(model), image()
    for step in range(25):
        model.alpha = step / 25
        torch.testing.assert_close(fast(x), model(x))
    assert "keep changing" in convpool.describe(fast)
    assert fused_layers(fast) == [2]


class Pair(typing.NamedTuple):
    first: torch.Tensor
    second: int


@dataclasses.dataclass
class Record:
    value: torch.Tensor


def test_arguments_and_results_of_any_kind():
    def forward(s, x, scale=2, *, mask=None, wrap=False):
        y = s.a(x) * scale
        y = y if mask is None else y * mask
        return Pair(y, scale) if wrap else {"y": [y], "scale": scale}

    model = Net(forward, a=block())
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    for args, kwargs in [((), {}), ((3,), {}), ((), {"mask": torch.rand(8)}), ((), {"wrap": True})]:
        assert_same(fast, plain, image(), *args, **kwargs)
        assert fused_layers(fast) == [2]
    assert type(fast(image(), wrap=True)) is Pair
    assert type(fast(image(), 2.0)["scale"]) is float
    assert type(convpool.accelerate(Net(lambda s, x: Record(s.a(x)), a=block()))(image())) is Record


def test_a_list_that_a_child_fills_reaches_its_parent():
    def fills(s, x, found):
        s.calls = 1
        found.append(s.a(x))

    def forward(s, x):
        found = []
        s.a(x, found)
        return found

    assert fused_layers(agree(Net(forward, a=Net(fills, a=block())), image())) == [2]


def test_state_that_a_child_sets_is_read_after_it():
    def child(s, x):
        s.penalty = x.abs().mean()
        return None if s.quiet else x

    def forward(s, x):
        s.child(x)
        return s.a(x) + s.child.penalty

    agree(Net(forward, a=block(), child=Net(child, penalty=0, quiet=False)), image())
    optional = Net(lambda s, x: x if s.child(x) is None else -x, child=Net(child, quiet=True))
    agree(optional, image())


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


class Noisy(nn.Conv2d):
    @property
    def noise(self):
        return random.random()

    def forward(self, x):
        return super().forward(x) + self.noise


class Shifted(nn.Tanh):
    def __call__(self, x):
        return super().__call__(x) + 1


def test_subclasses_run_their_own_code():
    layers = Standardised(3, 4, 3), Doubled(), Noisy(4, 4, 3), Shifted()
    fast = agree(nn.Sequential(*layers), image())
    assert type(fast[2]) is Noisy


@pytest.mark.parametrize("on_twin", [False, True])
@pytest.mark.parametrize("name", ["", "0", "2"])
def test_a_forward_may_be_replaced_on_the_object(name, on_twin):
    model = block()
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    assert_same(fast, plain, image())
    for net in (fast if on_twin else model, plain):
        module = net.get_submodule(name)
        module.forward = lambda x, old=module.forward: old(x) * 2 + 1
    assert_same(fast, plain, image())


def test_layers_are_swapped_where_nothing_is_captured():
    def forward(s, x):
        return s.pool(s.a(x)) if x.sum() > 0 else x

    fast = agree(Net(forward, a=conv(), pool=nn.MaxPool2d(2)), image() + 1)
    ours = convpool.max_pool2d(image().requires_grad_(), 2).grad_fn
    assert type(fast(image() + 1).grad_fn) is type(ours)
    assert convpool.describe(fast).splitlines() == [
        "Net: not captured, because it branches on the values in a tensor",
        "  a (Conv2d): convpool's layer",
        "  pool (MaxPool2d): convpool's layer",
    ]


def test_code_that_is_replaced_as_autoreload_does_takes_effect():
    def scaled(x, factor=2, *, shift=0):
        return x * factor + shift

    class Inner(nn.Module):
        def forward(self, x, factor=1):
            return self.method(x) * factor

        def method(self, x):
            return x

    model = Net(lambda s, x: scaled(s.inner(s.a(x))), a=block(), inner=Inner())
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    changes = [
        (scaled, "__defaults__", (2,)),
        (scaled, "__defaults__", (3,)),
        (scaled, "__kwdefaults__", {"shift": 1}),
        (scaled, "__code__", (lambda x, factor, *, shift: x - factor).__code__),
        (Inner.forward, "__defaults__", (4,)),
        (Inner.method, "__code__", (lambda self, x: x + 5).__code__),
        (Inner, "method", lambda self, x: x - 6),
        (Inner.forward, "__code__", (lambda self, x, factor: -x).__code__),
        (Inner, "forward", lambda self, x: x * x),
    ]
    for change in changes:
        setattr(*change)
        assert_same(fast, plain, image())
        assert fused_layers(fast) == [2]


def test_a_forward_that_cannot_be_captured_is_tried_once_and_quietly(captured, capfd, recwarn):
    fast = convpool.accelerate(Net(lambda s, x: s.a(x) if x.sum() > 0 else x, a=block()))
    for _ in range(3):
        fast(image() + 1)
    assert [type(module) for module in captured] == [Net, nn.Sequential]
    assert capfd.readouterr() == ("", "") and not recwarn.list
