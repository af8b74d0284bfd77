"""An accelerated model is still the user's module, to the user and to PyTorch's tools."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerated import Net, agree, assert_same, conv, fused_layers, image
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import convpool
from convpool.capture import captures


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
    assert fused_layers(fast) == [5]
    return model, fast, plain


def test_it_is_the_same_model(models):
    model, fast, _ = models
    assert isinstance(fast, Classifier) and repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert fast.features[0] is model.features[0] and len(fast.features[1:]) == 5
    assert convpool.accelerate(fast) is fast
    fast.embed(image())
    assert fused_layers(fast.features) == [4]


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
    assert fused_layers(fast)
    assert_same(model, plain, image())


def test_another_dtype(models):
    _, fast, plain = models
    assert_same(fast.double(), plain, image().double())


@pytest.mark.parametrize(
    ("wrap", "programs"),
    # Spectral norm's iteration runs in PyTorch, between the layers.
    [(parametrizations.spectral_norm, [1, 1]), (parametrizations.weight_norm, [2])],
)
def test_parametrised_layers_fuse(wrap, programs):
    model = nn.Sequential(wrap(conv()), nn.ReLU(), wrap(conv(4)))
    fast = agree(model, image())
    assert fused_layers(fast) == programs
    parametrize.remove_parametrizations(fast[0], "weight")
    torch.testing.assert_close(fast.eval()(x := image()), model(x))


def test_lazy_layers():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2)).eval()
    fast, x = convpool.accelerate(model), image()
    torch.testing.assert_close(fast(x), model(x))
    torch.testing.assert_close(fast(x), model(x))
    assert fused_layers(fast) == [2]


HOOKS = [
    lambda m: m.register_forward_hook(lambda m, inputs, output: output * 2),
    lambda m: m.register_forward_pre_hook(lambda m, inputs: inputs[0] + 1),
    lambda m: m.register_full_backward_hook(lambda m, into, out: (into[0] * 2,)),
    lambda m: m.register_full_backward_pre_hook(lambda m, out: (out[0] * 2,)),
]


@pytest.mark.parametrize(
    ("name", "on_twin"),
    [("", True), ("features", True), ("features.2", False), ("features.3", True)],
)
@pytest.mark.parametrize("register", HOOKS)
def test_hooks_come_and_go(models, register, name, on_twin):
    model, fast, plain = models
    handles = [register(net.get_submodule(name)) for net in (fast if on_twin else model, plain)]
    assert_same(fast, plain, image())
    assert fused_layers(fast)
    for handle in handles:
        handle.remove()
    assert_same(fast, plain, image())
    assert fused_layers(fast) == [5]


def test_batch_norm_after_a_hook_is_fused_and_still_checks_its_input():
    model = nn.Sequential(nn.Identity(), conv(), nn.BatchNorm2d(4), nn.ReLU())
    model[0].register_forward_hook(lambda *_: None)
    fast = agree(model, image())
    assert fused_layers(fast) == [2]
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
    assert fused_layers(other) == [5]


def test_an_accelerated_part_fuses_with_the_whole(models):
    _, fast, _ = models
    assert fused_layers(agree(nn.Sequential(fast, nn.Tanh()), image())) == [5]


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


def test_a_capture_keeps_no_input_and_goes_with_its_model():
    fast = convpool.accelerate(Classifier())
    fast(x := image(5))
    given, store = weakref.ref(x), weakref.ref(fast._runner.capturer.store)
    del x
    gc.collect()
    assert given() is None
    del fast
    gc.collect()
    assert store() is None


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
    assert fused_layers(fast) == [5]


def test_tools_that_walk_a_model_meet_the_users_own_objects(models):
    model, fast, _ = models
    assert list(map(id, fast.modules())) == list(map(id, model.modules()))
    assert list(map(id, fast.children())) == list(map(id, model.children()))
    assert type(fast.head) is nn.Linear and type(fast.get_submodule("features.0")) is nn.Conv2d


def fuse_block(net):
    return quantization.fuse_modules(net.eval(), ["features.0", "features.1", "features.2"])


def prepare_for_quantising(net):
    net.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
    return quantization.prepare_qat(net)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("convert", [fuse_block, prepare_for_quantising])
def test_quantisation_tools_do_as_on_the_plain_model(models, convert):
    model, fast, _ = models
    ours, theirs = convert(fast), convert(model)
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    assert type(ours.features[0]) is not nn.Conv2d
    for net in (ours, theirs):
        net.apply(quantization.disable_fake_quant)  # rounding to a step would magnify ours
    torch.testing.assert_close(ours(x := image()), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_algorithm_reaches_every_layer_of_the_result_and_none_of_the_original():
    def forward(s, x):
        seen.append([layer.algorithm for layer in (s.a, s.pool, s.ours)])
        return s.ours(s.pool(s.a(x)))

    seen, layers = [], {"a": conv(), "pool": nn.MaxPool2d(2), "ours": convpool.nn.AvgPool2d(2)}
    layers["ours"].algorithm = "triton"
    model = Net(forward, **layers)
    model.a.register_forward_hook(lambda *_: None)  # so that the forward stays in Python
    before = [dict(vars(layer)) for layer in layers.values()]
    convpool.accelerate(model, algorithm="triton")
    convpool.accelerate(model, algorithm="auto")(image())
    assert seen == [["auto"] * 3]
    assert [vars(layer) for layer in layers.values()] == before


def test_the_cpu_as_the_default_device_still_fuses():
    torch.set_default_device("cpu")
    try:
        assert fused_layers(agree(Classifier(), image())) == [5]
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("comes", [False, True])
def test_a_hook_may_come_or_go_before_a_checkpoint_recomputes(models, comes):
    _, fast, plain = models

    def gradients(net, x):
        def hook():
            return net.features[3].register_forward_hook(lambda *_: None)

        net.zero_grad()
        losses = [checkpoint(net, x, use_reentrant=False).sum()]
        handle = hook()
        losses.append(checkpoint(net, 2 * x, use_reentrant=False).sum())
        if not comes:
            handle.remove()
        for _ in range(2):
            sum(losses).backward(retain_graph=True)
        return net.head.weight.grad, net.features[3].weight.grad

    x = image()
    ours, theirs = gradients(fast, x), gradients(plain, x.double())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_neighbours_of_a_hooked_layer_still_fuse(models):
    _, fast, _ = models
    fast.features[2].register_forward_hook(lambda *_: None)
    fast(image())
    assert fused_layers(fast) == [2, 2]
    report = convpool.describe(fast)
    assert report.startswith("Classifier: not captured, because features.2 has a hook")
    assert "features.0:conv2d" in report and "features.3:conv2d" in report


def test_a_wrong_input_gets_pytorchs_error_and_is_soon_forgotten():
    fast = convpool.accelerate(Classifier())
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 5"):
        fast(torch.randn(3, 5, 8, 8))
    fast(image())
    assert fused_layers(fast) == [5]


def test_batches_and_images_of_many_sizes_take_few_captures(captured):
    model = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    for size in range(6, 11):
        assert_same(fast, plain, torch.randn(size - 4, 3, size, size + 3))
        assert fused_layers(fast) == [3]
    assert len(captured) == 2


def test_models_of_one_class_do_not_share_a_limit_or_touch_dynamos_state():
    settings = torch._dynamo.config.get_config_copy()
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        fast = convpool.accelerate(nn.Sequential(conv(), nn.ReLU(), conv(4)))
        fast(image())
        assert fused_layers(fast) == [2]
    assert torch._dynamo.config.get_config_copy() == settings and gc.isenabled()


@pytest.mark.parametrize("lack", ["version", "name"])
def test_a_pytorch_that_cannot_capture_costs_only_speed(monkeypatch, lack):
    if lack == "version":
        monkeypatch.setattr(captures, "OLDEST_PYTORCH", "99.0")
    else:
        captures.dynamo()
        monkeypatch.delitem(sys.modules, "convpool.capture.dynamo")
        monkeypatch.delattr(convpool.capture, "dynamo")
        monkeypatch.delattr(torch._dynamo.convert_frame, "compile_frame")
    model = Classifier()
    report = convpool.describe(agree(model, image()))
    assert "PyTorch" in report.splitlines()[0] and "features.0 (Conv2d): convpool's layer" in report
    torch.testing.assert_close(convpool.freeze(model, x := image())(x), model.eval()(x))
