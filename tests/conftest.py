"""Every run of the tests draws the same numbers, and some pretend to be on other machines."""

import importlib
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

from convpool.cpu import plans
from convpool.simd import host

# Bytes in a vector, registers, and caches so small that small tensors need many tiles.
MACHINES = {"avx512": (64, 32, 64 << 10), "avx2": (32, 16, 8 << 10), "neon": (16, 32, 512 << 10)}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    """Plan for another machine. LLVM splits or narrows its vectors, so that they run here."""
    vector_bytes, registers, cache = MACHINES[request.param]
    sizes = {"l1_bytes": cache // 16, "l2_bytes": cache}
    pretended = replace(host(), vector_bytes=vector_bytes, registers=registers, **sizes)
    monkeypatch.setattr(
        importlib.import_module("convpool.simd.recorder"), "host", lambda: pretended
    )
    monkeypatch.setattr(plans, "LEAST_WORK", 100)
    threads = torch.get_num_threads()
    torch.set_num_threads({"avx512": 2, "avx2": 3, "neon": 1}[request.param])
    yield pretended
    torch.set_num_threads(threads)


settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
