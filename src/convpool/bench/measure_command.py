"""Time `convpool train` on our backend and on PyTorch's."""

import json
import os
import re
import subprocess
import sys
from tempfile import TemporaryDirectory

import torch

from convpool.bench.outcomes import Outcome, checked
from convpool.bench.workloads import Workload

COMMAND_EPOCHS = 3
LOSS_TOLERANCE = 5e-2


def measure_command(workload: Workload) -> Outcome:
    """The times are those of one batch, averaged over the run, compiling included."""
    batch = workload.input_shape[0]
    ours = _train(workload, "triton" if workload.device == "cuda" else "convpool")
    peer = _train(workload, "torch", *workload.peer_options)
    error = abs(ours["train_loss"] / peer["train_loss"] - 1)
    error = checked("training loss", error, LOSS_TOLERANCE)
    peers = {"torch": batch / peer["examples_per_s"]}
    return Outcome(workload, batch / ours["examples_per_s"], peers, error=error)


def _train(workload: Workload, backend: str, *others: str) -> dict[str, float]:
    options = (
        f"--backend {backend} --batch-size {workload.input_shape[0]} --epochs {COMMAND_EPOCHS}"
    )
    command = [sys.executable, "-m", "convpool", "train", *options.split(), *others, "--json"]
    command += ["--device", workload.device]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with TemporaryDirectory() as folder:
        command += ["--out", os.path.join(folder, "run")]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        last_words = run.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"`convpool train --backend {backend}` failed: {last_words}")
    results = json.loads(run.stdout.splitlines()[-1])
    if workload.device == "cuda":  # a whole run is shorter than its start, so take the last epoch
        last_rate = re.findall(r"(?m)^Epoch .* ([\d,]+) examples/s$", run.stdout)[-1]
        results["examples_per_s"] = int(last_rate.replace(",", ""))
    return results
