from pathlib import Path

from ops.oracle import CALLS, run_python


def test_pytorchs_own_samples_and_error_inputs():
    output = run_python(Path(__file__).with_name("op_db.py"), "23")
    counts = {name: int(samples) for name, samples, _ in map(str.split, output.splitlines())}
    assert counts.keys() == CALLS.keys()
    assert min(counts.values()) >= 7
