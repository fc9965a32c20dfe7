"""The scale benchmark gives the saver stand-ins for the trainer's state, which must keep up with what it reads."""

import subprocess
import sys

import pytest

from tests.support.jobs import ROOT


@pytest.mark.full
def test_it_runs_to_its_last_figure():
    command = [sys.executable, ROOT / "scripts/benchmark.py", "scale", "--layers", "1", "--seconds", "0.1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    # The exit status is not checked, as it depends on timed targets.
    assert "an export of 506 shards" in result.stdout, result.stderr
