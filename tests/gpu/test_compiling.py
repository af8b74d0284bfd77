import json
from pathlib import Path

from ops.oracle import run_python


def test_every_kernel_compiles_for_an_h100(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    output = run_python(str(Path(__file__).with_name("compile_for_h100.py")))
    kernels = list(map(json.loads, output.splitlines()))
    names = {"convolve", "weight_sums", "add_shares", "pool", "pool_grad", "block", "block_grad"}
    assert {each["kernel"] for each in kernels} == names
    assert not [each for each in kernels if each["inexact"] or each["spilled"]]
