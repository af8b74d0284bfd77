"""What holds for every program: portability, bounded scratch, few compiles, repeatable bits."""

import gc
import importlib
import os
import random
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from kernel_harness import (
    check_conv,
    check_pool,
    launch,
    random_3x3,
    random_conv,
    random_pool,
    run_conv,
)

from convpool import cpu
from convpool.geometry import Axis, Convolution
from convpool.simd import compiler, host, kernels, machine, runtime


def plan(conv, dtype=torch.float32):
    shapes = conv.input_shape, conv.weight_shape, conv.output_shape
    x, w, y = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return [
        cpu.plan_conv(conv, x, w, None, y),
        cpu.plan_conv_input_grad(conv, y, w, None, x),
        cpu.plan_conv_weight_grad(conv, x, y, w, None),
    ]


@pytest.mark.parametrize(
    ("target", "instruction"), [(machine.NEON, "fmla"), (machine.AVX512, "zmm")]
)
def test_every_kernel_compiles_for_other_processors(target, instruction, monkeypatch):
    pretended = replace(host(), vector_bytes=target.vector_bytes, registers=target.registers)
    monkeypatch.setattr(
        importlib.import_module("convpool.simd.recorder"), "host", lambda: pretended
    )
    compile_here, texts = kernels._compile, {}

    def note(body, *arguments):
        code = compile_here(body, *arguments)
        texts.setdefault(body.__name__, {})[code.text] = None
        return code

    monkeypatch.setattr(kernels, "_compile", note)
    for seed in range(12):
        check_conv(random_conv(seed), random.Random(seed))
        check_pool(random_pool(seed), random.Random(seed))
    check_conv(random_3x3(0), random.Random(0), algorithm="winograd", tolerance=2e-6)

    texts["runtime"] = {code.text: None for code in runtime._launcher()[1]}
    code = {
        name: [compiler.assembly(text, target) for text in found] for name, found in texts.items()
    }
    assert {"product", "stencil", "_transform", "_transpose", "choose", "average"} <= set(code)
    assert any(instruction in listing for listing in code["product"])


def test_a_narrower_instruction_set_can_be_asked_for():
    program = "from convpool.simd import host; print(host().name)"

    def run(name):
        environment = {**os.environ, "CONVPOOL_ISA": name}
        return subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True
        )

    assert run("Baseline").stdout.strip() == "baseline"
    assert "CONVPOOL_ISA is 'mmx', but this processor runs" in run("mmx").stderr


def test_scratch_is_bounded_by_tiles():
    for size in (512, 5120):
        axis = Axis(size, 65, low=32, high=32)
        for groups in (1, 3):
            programs = plan(Convolution(1, 3, 3, axis, axis, groups), torch.float64)
            assert (
                max(program.scratch_bytes for program in programs) < 4e6 * torch.get_num_threads()
            )


def test_new_batch_and_image_sizes_need_no_new_code():
    def plan_sizes(sizes):
        for batch, size in sizes:
            axis = Axis(size, 3, low=1, high=1)
            plan(Convolution(batch, 8, 16, axis, axis))
        return kernels._compile.cache_info().misses

    rng = random.Random(0)
    sizes = [(rng.randint(1, 64), rng.randint(32, 300)) for _ in range(120)]
    warmed_up = plan_sizes(sizes[:100])
    assert plan_sizes(sizes[100:]) <= warmed_up + 2


def test_a_program_outlives_the_eviction_of_its_code():
    conv = Convolution(1, 1, 1, Axis(4, 3), Axis(4, 3))
    x, w, y = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3), torch.empty(1, 1, 2, 2)
    program = cpu.plan_conv(conv, x, w, None, y)
    kernels._compile.cache_clear()
    gc.collect()
    launch(program, x, w, None, y)
    assert (y == 9).all()


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_the_same_call_gives_the_same_bits(algorithm):
    conv = Convolution(9, 16, 24, Axis(20, 3), Axis(20, 3))
    tensors = [
        torch.randn(s) for s in (conv.input_shape, conv.weight_shape, [24], conv.output_shape)
    ]
    first, second = (run_conv(conv, *tensors, "nchw", random.Random(0), algorithm) for _ in "12")
    assert all(map(torch.equal, first, second))


def test_a_plan_refuses_tensors_that_do_not_match_its_geometry():
    conv = Convolution(1, 1, 1, Axis(4, 3), Axis(4, 3))
    with pytest.raises(ValueError, match="shape"):
        cpu.plan_conv(
            conv, torch.ones(1, 1, 4, 3), torch.ones(1, 1, 3, 3), None, torch.ones(1, 1, 2, 2)
        )


@pytest.mark.parametrize(
    "axis",
    [
        Axis(64, 3, 1, 1024, 1024, 1024),
        Axis(64, 3, 2, 10**6 + 1, 10**6 + 1, 10**6 + 1),
        Axis(64, 3, 1024, 1024, 102400, 102400),
        Axis(64, 3, 10**4, 1, 10**5, 10**5),
    ],
)
def test_scratch_follows_the_real_cells(axis):
    programs = plan(Convolution(1, 64, 64, axis, axis))
    assert max(program.scratch_bytes for program in programs) < 4e6 * torch.get_num_threads()


def test_tiles_that_lie_wholly_in_the_padding_are_recorded_once():
    conv = Convolution(1, 16, 16, Axis(64, 3, low=10**5, high=10**5), Axis(64, 3))
    assert max(len(program._tape) for program in plan(conv)) < 50_000


def test_a_processor_without_fma_calls_no_library():
    conv = Convolution(2, 8, 16, Axis(9, 3), Axis(9, 3))
    texts = [code.text for p in plan(conv) for code in p.needs if isinstance(code, compiler.Code)]
    listings = [compiler.assembly(text, machine.BASELINE) for text in texts]
    assert any("mulps" in listing for listing in listings)
    assert not any("fmaf" in listing for listing in listings)


def test_scratch_goes_with_the_programs_that_need_it():
    large, small = (runtime.Program([4096, 0], 0, size, []) for size in (300 << 20, 4096))
    large(), small()
    memory = weakref.ref(large._scratch.memory[1])
    assert memory() is large._scratch.memory[1]
    del large
    assert memory() is None
