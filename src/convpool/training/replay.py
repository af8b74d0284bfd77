"""Replaying a step's forward and backward passes as a CUDA graph.

A small network's kernels take less time to run than Python takes to start them. A graph starts
them all with one call.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Takes the numbers of a batch's examples; gives its scores and each parameter's gradient.
Passes = Callable[[Tensor], Sequence[Tensor]]

# Compiling, and cuDNN's search for an algorithm, cannot be recorded, and happen in these.
WARM_UP_STEPS = 3


class Replay:
    """`passes`, for batches of one size. What it returns is overwritten by the next call."""

    def __init__(self, passes: Passes, batch_size: int, device: torch.device) -> None:
        self.passes, self.device, self.calls = passes, device, 0
        self.batch = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self.results: Sequence[Tensor] = ()

    def __call__(self, batch: Tensor) -> Sequence[Tensor]:
        self.calls += 1
        self.batch.copy_(batch)  # a graph reads and writes the same addresses every time
        with torch.cuda.device_of(self.batch):
            if self.calls <= WARM_UP_STEPS:
                return self._warm_up()
            if not self.results:
                with torch.cuda.graph(self.graph, stream=self.stream):  # records, and runs nothing
                    self.results = self.passes(self.batch)
            self.graph.replay()
        return self.results

    def _warm_up(self) -> Sequence[Tensor]:
        """A real step, on the stream that will be recorded, since libraries prepare for each."""
        usual = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            results = self.passes(self.batch)
        usual.wait_stream(self.stream)
        return results
