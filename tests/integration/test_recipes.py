"""The recipes in docs/experiments.md run in bash, and do what the page says."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.test_product import RECIPES_PAGE, blocks
from tests.support.jobs import command, read_metrics

# In place of the program, which would start a new Python each time: asks the test to fork it, and waits for its status.
STAND_IN = """torchtitan() { printf '%s\\0' "$@" > .arguments; echo "(run it)"; read -r status; return "$status"; }\n"""


def run_in_bash(script, folder):
    """What the script and its commands printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen(["bash", "-ec", STAND_IN + script], cwd=folder, env={"PATH": path}, **pipes) as shell:
        for line in shell.stdout:
            if line == "(run it)\n":
                result = command(*(folder / ".arguments").read_text().split("\0")[:-1], cwd=folder)
                print(result.returncode, file=shell.stdin, flush=True)
                line = result.stdout + result.stderr
            output += line
    assert shell.returncode == 0, output
    return output


def test_the_recipes_do_what_they_say(tmp_path):
    output = run_in_bash("".join(blocks(RECIPES_PAGE, "bash")), tmp_path)
    runs = tmp_path / "runs"

    def column(run, key):
        return {line["step"]: line[key] for line in read_metrics(runs / run, key)}

    with (tmp_path / "scaling.csv").open() as file:
        ranking = {Path(row["run"]).name: row for row in csv.DictReader(file)}
    assert list(ranking)[:3] == ["cool", "wide", "lr-1e-2"] and "may not be comparable" not in output
    cool, wide, narrow = list(ranking.values())[:3]
    assert int(cool["flops_seen"]) == 1.25 * int(wide["flops_seen"]) > 10 * int(narrow["flops_seen"])
    assert float(cool["validation_loss"]) < float(wide["validation_loss_ema"]) < float(wide["validation_loss"])
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG") and "batch_schedule=0:4,5120:8" in output
    assert "muP: dim 256 is 4 × base_dim 64" in output
    assert column("wide", "global_batch_size") == {1: 4, 10: 4, 20: 4, 30: 8}
    assert column("wide", "lr")[30] == 0.01 and column("cool", "lr")[35] == pytest.approx(0.01 / 5)

    assert "builtin resumes after 160 sequences, with 75% of the rows" in output
    assert column("long", "loss")[1] < column("lr-1e-2", "loss")[1] - 1

    exports = (tmp_path / "my_model", runs / "continued/checkpoint/step-20")
    for folder in exports:
        scaling = json.loads((folder / "config.json").read_text())["rope_scaling"]
        assert (scaling["rope_type"], scaling["factor"], scaling["original_max_position_embeddings"]) == ("yarn", 4, 64)
    assert "Loaded the weights of my_model" in output
    assert re.search(r"^It is \d+\.$", output, re.MULTILINE)

    assert "spike at step 76 " in output and "step 76, row 0: garbage.txt" in output
    before, after = column("spike/checkpoint/set-aside/branch-1", "loss"), column("spike", "loss")
    assert [step for step in before if before[step] != after[step]] == [76, 77, 78, 79, 80] and after[76] is None
