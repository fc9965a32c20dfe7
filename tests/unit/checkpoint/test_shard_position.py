"""Loading fails loudly if torch's DCP no longer asks a tensor for its shard's position."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import planner_helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from torchtitan._compat.checkpoint import with_shard_position
from torchtitan._compat.process_groups import start_fake_group
from torchtitan.errors import UserError


@pytest.fixture
def sharded():
    start_fake_group(0, 2)
    yield DTensor.from_local(torch.zeros(3), init_device_mesh("cpu", (2,)), [Shard(0)])
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("owner", "name"), [(DTensor, "__create_chunk_list__"), (planner_helpers, "_create_chunk_list")]
)
def test_a_missing_hook_is_named(sharded, monkeypatch, owner, name):
    with_shard_position(sharded, [range(3)])
    monkeypatch.delattr(owner, name)
    with pytest.raises(UserError, match=f"has no .*{name}"):
        with_shard_position(sharded, [range(3)])


def test_a_loader_that_ignores_the_hook_is_refused(sharded, monkeypatch):
    monkeypatch.setattr(planner_helpers, "_create_chunk_list", DTensor.__create_chunk_list__)
    with pytest.raises(RuntimeError, match="no longer asks"):
        with_shard_position(sharded, [range(3)])
