"""A model's buffers are initialized the same in every layout, and the persistent ones are in its checkpoints."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import own_models
from tests.support.scenarios import full, run_scenario
from torchtitan.tools.saved_model import load_model, resolve_saved_model


@pytest.mark.parametrize("layout", ["pp=2 fsdp=2", *full("tp=2 offload")])
def test_buffers_are_initialized_saved_and_resumed_in_another_layout(jobs, layout):
    settings = {"experimental.custom_import": own_models.__name__, "model.name": "buffered", "model.n_layers": 2}
    settings |= {"checkpoint.enable": True, "training.steps": 1}
    first = run_scenario(jobs, layout, settings)
    second = jobs.run(settings | {"training.steps": 2, "job.dump_folder": first.dump, "job.sample_tokens": 0})
    saved, later = (
        load_model(resolve_saved_model(str(first.dump / f"checkpoint/step-{step}")), torch.device("cpu"), torch.float32)
        for step in (1, 2)
    )
    assert all(1001 < saved.layers[at].calls == later.layers[at].calls - 1 for at in "01")
    fresh = own_models.Buffered(saved.shape)
    fresh.materialize(torch.device("cpu"), seed=0)
    assert saved.shape.offset_std == 0.5 and saved.layers["1"].offset.equal(fresh.layers["1"].offset)
    for model, job in ((fresh, first), (saved, second)):
        inputs, labels = job.batches[0]
        loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten()).item()
        assert job.column("loss") == pytest.approx([loss], rel=0, abs=1e-5)
