"""Replays a recorded program on PyTorch's threads, in a single native call.

A program is a tape of 64-bit words:

    tape     private bytes per worker, number of stages, then (workers, first, end) for each stage
    step     kernel's address, next step, step to take if the kernel returns true,
             number of operands, the operands, the kernel's sizes and strides
    operand  region, offset in bytes, number of terms, then (counter, bytes) for each term

Every worker walks all the steps of a stage. Loops are steps too: small kernels that advance
the counters and return whether to jump back. A worker's private bytes begin with its counters,
and end with room for the addresses of a step's operands, however many those are.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

import numpy as np

from convpool.simd.arrays import Array
from convpool.simd.compiler import Code, call
from convpool.simd.control import Variable, as_long_as, loop, when
from convpool.simd.machine import host
from convpool.simd.scratch import scratch_for
from convpool.simd.threads import parallel_for_address
from convpool.simd.values import BOOL, INT, Value, constant, select

ABSOLUTE, SCRATCH, FIRST_ARGUMENT = range(3)  # the regions that an operand can lie in
MOST_COUNTERS = 64  # they open each worker's scratch
ALARM = MOST_COUNTERS - 1  # the first worker's last counter, which all may set


def _work(first_worker: Value, end_worker: Value, job_address: Value) -> None:
    """What one thread does in one stage."""
    job = Array.at_address(job_address, INT)
    tape, regions = Array.at_address(job[0], INT), Array.at_address(job[1], INT)
    with loop(end_worker, start=first_worker) as worker:
        counters = Array.at_address(regions[SCRATCH] + worker * tape[0], INT)
        counters[0] = worker
        private_end = Array.at_address(counters.address + tape[0], INT)
        place = Variable(job[2])
        with as_long_as(lambda: place.value < job[3]):
            step = tape.shift(place.value)
            word, pointers = Variable(4), private_end.shift(-step[3])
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
    parallel_for = parallel_for_address()
    with loop(tape[1]) as stage:
        workers, job[2], job[3] = (tape[2 + 3 * stage + i] for i in range(3))
        in_parallel = workers > 1 if parallel_for else constant(False, BOOL)
        with when(in_parallel):
            call(constant(parallel_for or 0), [zero, workers, one, function, job.address])
        with when(~in_parallel):
            call(function, [zero, workers, job.address])
    return counters[ALARM] > 0


@functools.cache
def _launcher() -> tuple[Callable[[int, bytes], bool], list[Code]]:
    work = Code(_work, 3, host())
    launch = Code(functools.partial(_launch, work), 2, host())
    # ctypes lets go of the GIL for the length of the call.
    return ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)(launch.address), [
        work,
        launch,
    ]


class Program:
    """Call it with the address of each argument. Any number of threads may do so at once."""

    description = ""  # which kernels it runs, and why
    fallback: Callable[[], "Program"]  # what to run afterwards if a kernel sets the alarm
    kept_bytes = 0  # the size of a buffer that it fills for a later program

    def __init__(self, tape: list[int], arguments: int, scratch_bytes: int, needs: list) -> None:
        self.scratch_bytes = scratch_bytes
        self._scratch = scratch_for(scratch_bytes)
        self._tape = np.array(tape, np.int64)
        self._tape_address = self._tape.ctypes.data
        self._regions = struct.Struct(f"{FIRST_ARGUMENT + arguments}Q").pack
        self._launch, launcher_code = _launcher()
        # The tape holds bare addresses of code and tables: they must live as long as it does.
        self.needs = needs + launcher_code

    @property
    def nbytes(self) -> int:
        """The memory of its tape and of its tables of offsets."""
        tables = [x for x in self.needs if isinstance(x, np.ndarray) and x.dtype.kind == "i"]
        return sum(array.nbytes for array in (self._tape, *tables))

    def __call__(self, *addresses: int) -> None:
        address, _owner = self._scratch.memory
        if self._launch(self._tape_address, self._regions(0, address, *addresses)):
            self.fallback()(*addresses)
