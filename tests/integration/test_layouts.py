"""One seed, one run: every layout matches one process and the reference loop."""

import pytest

from tests.support.scenarios import assert_same_training, run_scenario

ALONE = ["single", "fsdp=2", "tp=2", "pp=2", "pp=2 GPipe", "pp=2 Interleaved1F1B", "pp=2 fsdp=2 tp=2"]
ALONE += ["adam", "foreach", "for-loop", "tied", "unclipped", "pp=2 inf-norm", "fsdp=2 1-norm", "tp=2 3-norm"]


@pytest.mark.parametrize("scenario", ALONE)
def test_matches_the_reference(jobs, scenario):
    job = run_scenario(jobs, scenario)
    assert_same_training(jobs, job)
    assert set(job.column("clipped")) == ({False} if "unclipped" in scenario else {True, False})
