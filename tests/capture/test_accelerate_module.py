"""An accelerated model is still the user's module, to the user and to PyTorch's tools."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerated import Net, agree, assert_same, conv, fused_steps, image
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import convpool


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layers = conv(), nn.BatchNorm2d(4), nn.ReLU(), conv(4), nn.Tanh(), nn.MaxPool2d(2)
        self.features, self.head = nn.Sequential(*layers), nn.Linear(64, 2)

    def forward(self, x):
        return self.head(self.features(x).flatten(1))

    def embed(self, x):
        return self.features(x)


@pytest.fixture
def models():
    """The user's model, its accelerated twin after a first call, and a plain copy."""
    model = Classifier()
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    assert_same(fast, plain, image())
    assert fused_steps(fast) == [8]
    return model, fast, plain


def test_it_is_the_same_model(models):
    model, fast, _ = models
    assert isinstance(fast, Classifier) and repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert isinstance(fast.features[0], convpool.nn.Conv2d) and len(fast.features[1:]) == 5
    assert convpool.accelerate(fast) is fast
    fast.embed(image())
    assert fused_steps(fast.features) == [6]


def test_the_original_stays_on_pytorch(models):
    model, fast, _ = models
    fast.eval().float().load_state_dict(model.state_dict())
    assert [type(m) for m in model.modules()] == [type(m) for m in Classifier().modules()]
    assert type(model(image()).grad_fn).__name__ == "AddmmBackward0"
    assert b"convpool" not in pickle.dumps(model)


def test_apply_sees_pytorchs_types(models):
    _, fast, _ = models
    fast.apply(lambda m: nn.init.zeros_(m.weight) if type(m) is nn.Conv2d else None)
    assert not fast.features[0].weight.any()


def seeded(make):
    torch.manual_seed(1)
    return make()


def assign(m):
    m.load_state_dict({name: value * 2 for name, value in m.state_dict().items()}, assign=True)


def descend(m):
    for parameter in m.parameters():
        parameter.data -= 0.01 * parameter.grad


def widen(m):
    dtype = m.head.weight.dtype
    m.head.weight = nn.Parameter(torch.ones(5, 64, dtype=dtype))
    m.head.bias = None


CHANGES = [
    *(assign, descend, widen),
    lambda m: m.eval(),
    lambda m: m.features[1].eval(),
    lambda m: m.features.requires_grad_(False),
    lambda m: m.to(memory_format=torch.channels_last),
    lambda m: setattr(m, "head", seeded(lambda: nn.Linear(64, 7)).to(m.head.weight.dtype)),
    lambda m: m.features.__setitem__(2, nn.Sigmoid()),
    lambda m: m.features.__delitem__(1),
    lambda m: m.features.insert(1, nn.SiLU()),
    lambda m: m.features.append(nn.Softplus()),
    lambda m: parametrizations.weight_norm(m.features[3]),
    lambda m: parametrize.register_parametrization(m.head, "weight", nn.Tanh()),
    lambda m: prune.l1_unstructured(m.features[3], "weight", 0.5),
]


@pytest.mark.parametrize("on_twin", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_either_object_may_be_changed_afterwards(models, change, on_twin):
    model, fast, plain = models
    change(fast if on_twin else model), change(plain)
    assert_same(fast, plain, image())
    assert fused_steps(fast)
    assert_same(model, plain, image())


def test_another_dtype(models):
    _, fast, plain = models
    assert_same(fast.double(), plain, image().double())


@pytest.mark.parametrize("wrap", [parametrizations.spectral_norm, parametrizations.weight_norm])
def test_parametrised_layers_fuse(wrap):
    model = nn.Sequential(wrap(conv()), nn.ReLU(), wrap(conv(4)))
    fast = agree(model, image())
    assert fused_steps(fast) == [3]
    parametrize.remove_parametrizations(fast[0], "weight")
    torch.testing.assert_close(fast.eval()(x := image()), model(x))


def test_lazy_layers():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2)).eval()
    fast, x = convpool.accelerate(model), image()
    torch.testing.assert_close(fast(x), model(x))
    torch.testing.assert_close(fast(x), model(x))
    assert fused_steps(fast) == [4]


HOOKS = [
    lambda m: m.register_forward_hook(lambda m, inputs, output: output * 2),
    lambda m: m.register_forward_pre_hook(lambda m, inputs: inputs[0] + 1),
    lambda m: m.register_full_backward_hook(lambda m, into, out: (into[0] * 2,)),
    lambda m: m.register_full_backward_pre_hook(lambda m, out: (out[0] * 2,)),
]


@pytest.mark.parametrize("on_twin", [False, True])
@pytest.mark.parametrize("name", ["", "features", "features.2", "features.3"])
@pytest.mark.parametrize("register", HOOKS)
def test_hooks_come_and_go(models, register, name, on_twin):
    model, fast, plain = models
    handles = [register(net.get_submodule(name)) for net in (fast if on_twin else model, plain)]
    assert_same(fast, plain, image())
    assert fused_steps(fast)
    for handle in handles:
        handle.remove()
    assert_same(fast, plain, image())
    assert fused_steps(fast) == [8]


def test_batch_norm_after_a_hook_is_fused_and_still_checks_its_input():
    model = nn.Sequential(nn.Identity(), conv(), nn.BatchNorm2d(4), nn.ReLU())
    model[0].register_forward_hook(lambda *_: None)
    fast = agree(model, image())
    assert fused_steps(fast) == [3]
    with pytest.raises(ValueError, match="expected 4D input"):
        fast(torch.randn(3, 4, 4))


def test_a_global_hook_sees_every_module(models):
    model, fast, _ = models
    names, seen = {module: name for name, module in model.named_modules()}, []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(names[m])):
        model(image()), fast(image())
    assert seen[:9] == seen[9:]


def test_a_forward_may_read_what_a_hook_stored():
    model = Net(lambda s, x: s.a(x).sum() + s.stored, a=conv(), stored=0)
    model.a.register_forward_hook(lambda m, inputs, output: setattr(model, "stored", output))
    fast = convpool.accelerate(model)
    for x in (image(), image()):
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_independent(models, duplicate):
    _, fast, plain = models
    other = duplicate(fast)
    nn.init.zeros_(fast.head.weight)
    assert_same(other, plain, image())
    assert fused_steps(other) == [8]


def test_an_accelerated_part_fuses_with_the_whole(models):
    _, fast, _ = models
    assert fused_steps(agree(nn.Sequential(fast, nn.Tanh()), image())) == [9]


def test_subclass_registers_are_left_alone():
    register = []

    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            register.append(cls)

    agree(Registered(conv(), nn.ReLU()), image())
    assert register == []


def test_a_dropped_model_is_freed():
    model = Classifier()
    convpool.accelerate(model)(image())
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_threads(models):
    model, fast, _ = models
    batches = [image(1 + index % 3) for index in range(12)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fast.eval(), batches))
    torch.testing.assert_close(results, [model(x) for x in batches])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True),
        lambda m, x: convpool.accelerate(torch.compile(m, backend="eager")),
        lambda m, x: torch.export.export(m, (x,)).module(),
        lambda m, x: torch.fx.symbolic_trace(m),
        lambda m, x: convpool.accelerate(torch.fx.symbolic_trace(m)),
        lambda m, x: torch.jit.trace(m, x),
        lambda m, x: torch.jit.script(m),
        lambda m, x: nn.DataParallel(m),
    ],
)
def test_pytorchs_tools(models, convert):
    model, fast, _ = models
    converted, x = convert(fast.eval(), image()), image()
    torch.testing.assert_close(converted(x), model(x))


def test_autocast_keeps_pytorchs_dtypes(models):
    model, fast, _ = models
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x := image()), model(x), rtol=0.05, atol=0.05)


def test_functional_gradients_for_each_example(models):
    model, fast, _ = models
    weights, x = {name: p.detach() * 2 for name, p in model.eval().named_parameters()}, image()

    def gradients(net):
        loss = torch.func.grad(lambda w, x: torch.func.functional_call(net, w, x[None]).sum())
        return torch.vmap(loss, (None, 0))(weights, x)

    torch.testing.assert_close(gradients(fast), gradients(model))


def test_distributed_data_parallel(models, monkeypatch):
    _, fast, plain = models
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast)
        for _ in range(2):
            assert_same(wrapped, Net(lambda s, x: s.module(x), module=plain), image())
    finally:
        torch.distributed.destroy_process_group()
    assert fused_steps(fast) == [8]
