import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts/train.slurm"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "24 600"),
        ({"NGPU": "gpu"}, "24 600"),
        ({"NGPU": "200"}, "1 600"),
        ({"OMP_NUM_THREADS": "3", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}, "3 7"),
    ],
)
def test_ranks_get_their_share_of_the_cores_and_time_to_save(tmp_path, given, expected):
    for name, body in {
        "scontrol": "echo node",
        "srun": "echo $OMP_NUM_THREADS $TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node", "NNODES": "1", "JOB_ID": "1", "CPUS_ON_NODE": "96", "GPUS_ON_NODE": "4"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | given
    environment["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.check_output([SCRIPT], env=environment, text=True).strip() == expected
