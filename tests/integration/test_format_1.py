"""Format 1 checkpoints resume as they did in the release that wrote them. fixtures/format_1/make.py made them."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import SMALL
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.data.mix_history import rows_of_step
from torchtitan.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
RUNS = json.loads((FIXTURES / "expected.json").read_text())
SAVED_STEP = 3


def located(table):
    return {key: str(FIXTURES / value) if key == "dataset_path" else value for key, value in table.items()}


def resume(jobs, folder, name, ranks=1):
    with tarfile.open(FIXTURES / "checkpoints.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    values = dict.fromkeys([*SMALL, "training.dataset_path"])
    for section, table in RUNS[name]["settings"].items():
        values |= {f"{section}.{key}": value for key, value in located(table).items()}
    if "training.sources" in values:
        values["training.sources"] = [located(source) for source in values["training.sources"]]
    values["training.local_batch_size"] //= ranks
    job = jobs.run(values | {"job.dump_folder": folder / name}, ranks)
    return job, [inputs.tolist() for inputs, _ in job.batches]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("local", 1), ("stream", 1), ("even_mix", 1), pytest.param("stream", 3, marks=pytest.mark.full)],
)
def test_the_rows_and_losses_are_those_of_the_release_that_saved(jobs, tmp_path, name, ranks):
    job, rows = resume(jobs, tmp_path, name, ranks)
    assert rows == RUNS[name]["rows"][SAVED_STEP:]
    assert job.column("loss") == pytest.approx(RUNS[name]["losses"][SAVED_STEP:], rel=1e-5)
    assert "format 1" not in job.output and "The mix changes" not in job.output
    flops_per_token = np.divide(job.column("flops_seen"), job.column("tokens_seen"))
    assert len(set(flops_per_token)) == 1 and flops_per_token[0] > 0

    history = Manifest.read(job.dump / "checkpoint/step-9").run.history
    if name == "local":  # its batch size changed at step 2, which format 1 did not record
        with pytest.raises(UserError, match="does not record what step 3"):
            rows_of_step(history, SAVED_STEP)
        is_text = [source["name"].endswith("text.txt") for source, _ in rows_of_step(history, 4)]
        assert is_text == [min(row) < 128 for row in rows[0]]
    else:
        first = rows_of_step(history, 1)
        assert [source["name"] == "data/text.txt" for source, _ in first] == [
            ord("w") in row for row in RUNS[name]["rows"][0]
        ]


def test_a_stream_that_was_read_unevenly_resumes_evenly_from_each_lanes_position(jobs, tmp_path):
    job, rows = resume(jobs, tmp_path, "uneven_mix")
    assert "the lanes now advance evenly" in job.output
    old = RUNS["uneven_mix"]["rows"][SAVED_STEP:]
    assert [step[2] for step in rows] == [step[2] for step in old]  # the local source's row

    def lane(steps, letter):
        """Each lane has one file, and each file one letter."""
        return [row for step in steps for row in step if ord(letter) in row]

    assert not lane(old, "c") and len(lane(rows, "c")) in (4, 5)
    for letter in "abd":
        assert lane(rows, letter) in (lane(old, letter)[:4], lane(old, letter)[:5])
