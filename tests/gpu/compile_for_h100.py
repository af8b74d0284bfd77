"""Compile every kernel for sm_90, with the arguments that real calls give it. Needs no GPU.

Prints a line of JSON for each, with the registers and the spills that NVIDIA's assembler reports.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import convpool
from convpool.gpu import launching


class AbsentH100:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, programs, *arguments):
    code = kernel.warmup(*arguments, grid=(programs,), enable_fp_fusion=True).asm
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cubin").write_bytes(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", Path(folder, "k.cubin")]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    inexact = bool(re.search(r"tf32|mma|atom\.|red\.global", code["ptx"]))
    found = {
        "kernel": kernel.__name__,
        "registers": registers,
        "spilled": stack,
        "inexact": inexact,
    }
    print(json.dumps(found), flush=True)


def there_and_back(layers, shape, layout=torch.contiguous_format, dtype=torch.float32):
    model = convpool.accelerate(nn.Sequential(*layers).to(dtype), algorithm="triton")
    x = torch.zeros(shape, dtype=dtype).to(memory_format=layout).requires_grad_()
    y = model(x)
    y.backward(torch.zeros_like(y))


def pretend():
    triton.runtime.driver.set_active(AbsentH100())
    launching.start, launching.can_run_on = compile_only, lambda device: True


if __name__ == "__main__":
    pretend()
    there_and_back([nn.Conv2d(6, 16, 5), nn.Sigmoid(), nn.AvgPool2d(2)], (256, 6, 14, 14))
    there_and_back([nn.Conv2d(1, 1, 3), nn.MaxPool2d(3, 2, 1)], (1, 1, 1024, 1024))
    depthwise = [
        nn.Conv2d(96, 96, 7, 2, 3, groups=96),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    ]
    there_and_back(depthwise, (8, 96, 56, 56), torch.channels_last)
    for activation in nn.ReLU(), nn.ReLU6(), nn.Tanh(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"):
        with torch.no_grad():
            layers = nn.Sequential(nn.Conv2d(1, 2, 1), activation, nn.MaxPool2d(2))
            convpool.accelerate(layers, algorithm="triton")(torch.zeros(1, 1, 2, 2))
    launching.LONGEST_NARROW = 0
    there_and_back([nn.Conv2d(1, 2, 1), nn.ReLU(), nn.MaxPool2d(2)], (1, 1, 2, 2))
    pools = [nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(2), nn.AvgPool2d(1, divisor_override=3)]
    there_and_back([nn.ConvTranspose2d(2, 2, 1), *pools], (1, 2, 5, 1), dtype=torch.float64)
    convpool.max_pool2d(torch.zeros(1, 1, 4, 4), 2, return_indices=True, algorithm="triton")
