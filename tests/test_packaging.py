"""The wheel holds the whole package, and trains away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

from idx_files import write_dataset

ROOT = Path(__file__).parents[1]


def files(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths if path.is_file()}


def test_the_installed_package_trains(tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, ROOT], check=True
    )
    assert files(site / "convpool") == files(ROOT / "src" / "convpool")

    write_dataset(tmp_path / "data")
    output = subprocess.check_output(
        [site / "bin" / "convpool", "train", "--data", "data", "--epochs", "1", "--json"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
    )
    assert json.loads(output.splitlines()[-1])["parameters"] == 61_706
