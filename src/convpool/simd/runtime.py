"""Replays a recorded program on PyTorch's threads, in a single native call.

A program is a tape of 64-bit words:

    tape     private bytes per worker, number of stages, then (workers, first, end) for each stage
    step     kernel's address, next step, step to take if the kernel returns true,
             number of operands, the operands, the kernel's sizes and strides
    operand  region, offset in bytes, number of terms, then (counter, bytes) for each term

Every worker walks all the steps of a stage. Loops are steps too: small kernels that advance
the counters and return whether to jump back.
"""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from convpool.simd.arrays import Array
from convpool.simd.compiler import Code, call
from convpool.simd.control import Variable, as_long_as, loop, when
from convpool.simd.machine import host
from convpool.simd.values import INT, Value, constant, select

ABSOLUTE, SCRATCH, FIRST_ARGUMENT = range(3)  # the regions that an operand can lie in
MOST_COUNTERS = 64  # they open each worker's scratch
ALARM = MOST_COUNTERS - 1  # the first worker's last counter, which all may set
MOST_OPERANDS = 16
PAGE = 4096
LARGEST_KEPT_SCRATCH = 1 << 30


def _work(first_worker: Value, end_worker: Value, job_address: Value) -> None:
    """What one thread does in one stage."""
    job = Array.at_address(job_address, INT)
    tape, regions = Array.at_address(job[0], INT), Array.at_address(job[1], INT)
    pointers = Array.on_stack(MOST_OPERANDS, INT)
    with loop(end_worker, start=first_worker) as worker:
        counters = Array.at_address(regions[SCRATCH] + worker * tape[0], INT)
        counters[0] = worker
        place = Variable(job[2])
        with as_long_as(lambda: place.value < job[3]):
            step = tape.shift(place.value)
            word = Variable(4)
            with loop(step[3]) as i:
                operand = step.shift(word.value)
                pointers[i] = _address(operand, regions, counters)
                word.value += 3 + 2 * operand[2]
            jump = call(step[0], [pointers.address, step.shift(word.value).address])
            place.value = select(jump, step[2], step[1])


def _address(operand: Array, regions: Array, counters: Array) -> Value:
    address = Variable(regions[operand[0]] + operand[1])
    with loop(operand[2]) as term:
        address.value += counters[operand[3 + 2 * term]] * operand[4 + 2 * term]
    return address.value


def _launch(work: Code, tape_address: Value, regions_address: Value) -> Value:
    """Run the stages in turn, each until all of its workers are done. Returns the alarm."""
    counters = Array.at_address(Array.at_address(regions_address, INT)[SCRATCH], INT)
    counters[ALARM] = 0
    tape, job = Array.at_address(tape_address, INT), Array.on_stack(4, INT)
    job[0], job[1] = tape_address, regions_address
    zero, one, function = constant(0), constant(1), constant(work.address)
    with loop(tape[1]) as stage:
        workers, job[2], job[3] = (tape[2 + 3 * stage + i] for i in range(3))
        with when(workers > 1):
            call(constant(_torch_parallel_for()), [zero, workers, one, function, job.address])
        with when(workers <= 1):
            call(function, [zero, one, job.address])
    return counters[ALARM] > 0


def _torch_parallel_for() -> int:
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    library = Path(torch.__file__).parent / "lib" / names.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0


@functools.cache
def _launcher() -> tuple[Callable[[int, bytes], bool], list[Code]]:
    work = Code(_work, 3, host())
    launch = Code(functools.partial(_launch, work), 2, host())
    # ctypes lets go of the GIL for the length of the call.
    return ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)(launch.address), [
        work,
        launch,
    ]


class _Scratch(threading.local):
    """Each Python thread keeps its scratch memory, because fresh pages cost more than a kernel."""

    held: tuple[int, int, np.ndarray | None] = 0, 0, None


def _allocate(size: int) -> tuple[int, int, np.ndarray]:
    """The size, an address on a page's edge, and the array that owns the memory."""
    memory = np.empty(size + PAGE, np.uint8)
    return size, -(-memory.ctypes.data // PAGE) * PAGE, memory


_scratch = _Scratch()


class Program:
    """Call it with the address of each argument. Any number of threads may do so at once."""

    description = ""  # which kernels it runs, and why
    fallback: Callable[[], "Program"]  # what to run afterwards if a kernel sets the alarm
    kept_bytes = 0  # the size of a buffer that it fills for a later program

    def __init__(self, tape: list[int], arguments: int, scratch_bytes: int, needs: list) -> None:
        self.scratch_bytes = scratch_bytes
        self._tape = np.array(tape, np.int64)
        self._tape_address = self._tape.ctypes.data
        self._regions = struct.Struct(f"{FIRST_ARGUMENT + arguments}Q").pack
        self._launch, launcher_code = _launcher()
        # The tape holds bare addresses of code and tables: they must live as long as it does.
        self.needs = needs + launcher_code

    def __call__(self, *addresses: int) -> None:
        size, address, _ = _scratch.held
        if size < self.scratch_bytes:
            size, address, _ = held = _allocate(self.scratch_bytes)
            if size <= LARGEST_KEPT_SCRATCH:
                _scratch.held = held
        if self._launch(self._tape_address, self._regions(0, address, *addresses)):
            self.fallback()(*addresses)
