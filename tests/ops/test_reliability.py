"""Threads, worker processes and long runs."""

import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from ops.oracle import check, in_new_process, leaves, resident_megabytes
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import convpool
from convpool.ops import dispatch, launch
from convpool.simd.compiler import Code
from convpool.simd.machine import host


def network(f, x, w):
    return f.avg_pool2d(f.max_pool2d(f.conv2d(x, w, padding=1), 2), 2)


def value_and_gradients(f, x, w):
    tensors = leaves([x, w])
    y = network(f, *tensors)
    return y, *torch.autograd.grad(y.sin().sum(), tensors)


def forget_plans():
    dispatch._shortcut.cache_clear()
    launch.launcher.cache_clear()
    gc.collect(0)


def test_many_threads_at_once_while_plans_are_evicted():
    w = torch.randn(6, 3, 3, 3, dtype=torch.float64)
    images = [torch.randn(1 + i % 3, 3, 40, 36, dtype=torch.float64) for i in range(60)]

    def work(i):
        if i % 10 == 0:
            forget_plans()
        return value_and_gradients(convpool, images[i], w)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(len(images))))
    assert_close(results, [value_and_gradients(F, x, w) for x in images])


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(("forward", "backward"), [(1, 5), (3, 1)])
def test_the_thread_count_may_change_at_any_time(forward, backward):
    def changing(x, w):
        torch.set_num_threads(forward)
        y = network(convpool, x, w)
        torch.set_num_threads(backward)
        return y

    x, w = torch.randn(7, 3, 64, 48).double(), torch.randn(6, 3, 3, 3).double()
    check(changing, partial(network, F), x, w)


def test_the_same_input_gives_the_same_bits():
    x, w = torch.randn(16, 3, 32, 32), torch.randn(8, 3, 3, 3)
    first = value_and_gradients(convpool, x, w)
    forget_plans()
    assert_close(value_and_gradients(convpool, x, w), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "start", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_data_loader_workers(start):
    w = torch.randn(4, 3, 3, 3)
    images = [torch.randn(3, 64, 64 + i) for i in range(3)]
    convolve = partial(convpool.conv2d, weight=w)
    convolve(images[0])  # the parent has run kernels, on its threads, before it forks
    loader = DataLoader(
        images, None, collate_fn=convolve, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert_close(list(loader), [F.conv2d(x, w) for x in images], rtol=1e-4, atol=1e-4)


def everything_in_parallel(_=None):
    """Jobs large enough for several threads: a direct filter, an FFT and the operators."""
    torch.manual_seed(0)
    image, x, w = torch.rand(600, 600).numpy(), torch.randn(8, 3, 64, 64), torch.randn(8, 3, 3, 3)
    filtered = [convpool.filter2d(image, torch.rand(side, side).numpy()) for side in (3, 61)]
    return [*filtered, *(t.detach().numpy() for t in value_and_gradients(convpool, x, w))]


@pytest.mark.skipif(sys.platform != "linux", reason="only there is forking safe")
@pytest.mark.usefixtures("restore_threads")
def test_a_forked_pool_after_a_call_in_the_parent():
    torch.set_num_threads(2)
    before = everything_in_parallel()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_child = pool.apply_async(everything_in_parallel).get(timeout=60)
    assert_close([in_child, everything_in_parallel()], [before, before])


def print_growth_over_a_long_run():
    w = torch.randn(2, 2, 3, 3, requires_grad=True)

    def run(shapes, calls):
        for i in shapes:
            convpool.conv2d(torch.zeros(1 + i % 40, 2, 20 + i // 40, 24), w)
        x = torch.zeros(1, 2, 4, 4)
        for _ in range(calls // 2):
            convpool.max_pool2d(convpool.conv2d(x, w), 2)

    run(range(100), 100)
    before = resident_megabytes()
    run(range(100, 2100), 100_000)
    after = resident_megabytes()
    _leak = torch.ones(200 << 20, dtype=torch.uint8)
    print(after - before, resident_megabytes() - after)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_bounded_over_many_calls_and_shapes():
    growth, deliberate = map(float, in_new_process(print_growth_over_a_long_run).split())
    assert growth < 64
    assert deliberate > 190, "the measure is blind"


def print_megabytes_for_each_kernel():
    _first = Code(lambda _: None, 1, host())
    before = resident_megabytes()
    kernels = [Code(lambda _: None, 1, host()) for _ in range(100)]
    print((resident_megabytes() - before) / len(kernels))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_compiled_kernel_does_not_keep_its_compiler():
    """A network has hundreds of kernels, and a compiler holds 0.7 MB."""
    assert float(in_new_process(print_megabytes_for_each_kernel)) < 0.2
