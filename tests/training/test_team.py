"""Several processes on the loopback interface, against one."""

import json
import os
import socket
import subprocess
import sys

import pytest
from idx_files import write_dataset
from safetensors.torch import load_file
from torch.testing import assert_close

from convpool.cli import main

# The last batch holds one image, so that some process has no share of it.
TRAIN = ["train", "--data=data", "--batch-size=23", "--device=cpu"]

# Runs commands in turn, because starting processes costs more than these runs do. The command
# that writes to "broken" meets a Ctrl-C in its second epoch.
SCRIPT = """
import json, os, sys
from torch import distributed
from convpool.cli import main
from convpool.training.job import Job
from convpool.training.trainer import Trainer

distributed.init_process_group("gloo")
distributed.init_process_group = distributed.destroy_process_group = lambda *_: None
Job.draw_curves = Job.draw_mistakes = lambda job: None
run_epoch = Trainer.run_epoch
def run_or_stop(trainer, on_batch):
    if trainer.history and "--out=broken" in command:
        raise KeyboardInterrupt
    return run_epoch(trainer, on_batch)
Trainer.run_epoch = run_or_stop
for command, status in json.loads(sys.argv[1]):
    assert main(command) == status, command
"""

# As `python -m convpool`. A thread of gloo's that is left at the end may abort the process.
WATCHED = """
import pathlib, runpy
try:
    runpy.run_module("convpool", run_name="__main__")
finally:
    threads = [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), threads
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", size=(16, 16))


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    result = subprocess.run(
        [*launch, *address, *arguments],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


def test_two_processes_train_as_one_does(capsys, tmp_path):
    (tmp_path / "watched.py").write_text(WATCHED)
    options = [*TRAIN, "--model=lenet", "--epochs=2", "--json"]
    lines = torchrun(2, "watched.py", *options, "--out=two").stdout.splitlines()
    assert sum(line.startswith("Epoch") for line in lines) == 2
    assert main([*options, "--out=one"]) == 0
    one, two = json.loads(capsys.readouterr().out.splitlines()[-1]), json.loads(lines[-1])
    for key in ("train_loss", "train_acc", "test_acc"):
        assert two[key] == pytest.approx(one[key], rel=1e-5)
    assert_close(load_file("two/model.safetensors"), load_file("one/model.safetensors"))


def test_three_processes_resume_exactly_and_fail_with_one_line(tmp_path):
    """With three, the order in which gradients are added shows in the last bits."""
    (tmp_path / "commands.py").write_text(SCRIPT)
    fast = [*TRAIN, "--model=fast", "--epochs=2"]
    commands = [
        ([*fast, "--out=whole"], 0),
        ([*fast, "--out=broken"], 130),
        (["train", "--device=cpu", "--resume", "broken"], 0),
        ([*fast, "--out=whole"], 1),
        ([*TRAIN, "--lr=1e38"], 1),
    ]
    result = torchrun(3, "commands.py", json.dumps(commands))
    resumed, whole = (load_file(f"{run}/resume.safetensors") for run in ("broken", "whole"))
    assert_close(resumed, whole, rtol=0, atol=0)
    refusal, divergence = (line for line in result.stderr.splitlines() if "convpool: " in line)
    assert "already holds a run" in refusal
    assert "try a learning rate" in divergence
