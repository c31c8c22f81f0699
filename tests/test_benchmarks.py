"""The accelerator benchmark must work when a card turns up, so a small size of it runs here."""

import subprocess
import sys
from pathlib import Path


def test_gpu_benchmark_reaches_both_accuracies():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "tall", "--scale", "0.0005"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| tall")]
    assert [row[1] for row in rows] == ["statistical", "1e-6"]
    assert "missed" not in table
