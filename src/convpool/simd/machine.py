"""The processor, as the few numbers that tile sizes follow from."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
import torch


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int
    registers: int
    triple: str  # these three tell LLVM which instructions it may use
    cpu: str
    features: str
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, dtype: np.dtype) -> int:
        """How many numbers of this type fill one vector register."""
        return self.vector_bytes // dtype.itemsize


AVX512 = Machine("avx512", 64, 32, "x86_64-unknown-linux-gnu", "x86-64-v4", "")
AVX2 = Machine("avx2", 32, 16, "x86_64-unknown-linux-gnu", "x86-64-v3", "")
NEON = Machine("neon", 16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon")
BASELINE = Machine("baseline", 16, 16, "x86_64-unknown-linux-gnu", "x86-64", "")


@functools.cache
def host() -> Machine:
    """This computer, or the narrower one that the variable CONVPOOL_ISA names."""
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    runs = {
        AVX512: all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")),
        AVX2: features.get("avx2") and features.get("fma"),
        NEON: triple.startswith(("aarch64", "arm64")),
        BASELINE: True,
    }
    choices = {machine.name: machine for machine, works in runs.items() if works}
    widest = next(iter(choices))
    name = os.environ.get("CONVPOOL_ISA", "").strip().lower() or widest
    if name not in choices:
        raise ValueError(f"CONVPOOL_ISA is {name!r}, but this processor runs {', '.join(choices)}")

    machine = choices[name]
    if name == widest or not triple.startswith("x86_64"):
        machine = replace(machine, cpu=llvm.get_host_cpu_name(), features=features.flatten())
    caches: dict = getattr(torch.cpu, "get_capabilities", dict)()  # not in older PyTorch
    return replace(
        machine,
        triple=triple,
        l1_bytes=caches.get("l1d_cache_size") or machine.l1_bytes,
        # A larger second-level cache is one that several cores share.
        l2_bytes=min(caches.get("l2_cache_size") or machine.l2_bytes, 2 << 20),
    )
