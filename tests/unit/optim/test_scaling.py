"""A step's count of operations is the same at any world size. One process plays a rank, as only calls are counted."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.jobs import SMALL
from torchtitan._compat.process_groups import start_fake_group
from torchtitan.batch import Batch
from torchtitan.build import build_executor, build_model, build_parts, materialize
from torchtitan.config.manager import load_config
from torchtitan.distributed.world import World
from torchtitan.optim.container import OptimizerContainer
from torchtitan.plan import make_plan
from torchtitan.run import Run

LAYERS = 2
SETTINGS = SMALL | {"model.n_layers": LAYERS, "model.ffn_hidden_dim": 64, "model.vocab_size": 256}
SETTINGS |= {"training.global_batch_size": -1, "training.local_batch_size": 1, "optimizer.clip_warmup": 1}
SETTINGS |= {"optimizer.early_step_in_backward": True, "parallelism.tensor_parallel_degree": 2}


class Counting(TorchDispatchMode):
    """Also sees the tensors in a call's lists, each of which costs a copy."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.distributed.tensor.DTensor in types:
            return NotImplemented  # it comes back as operations on the local tensors
        self.counts[str(operation)] += 1
        if operation.namespace == "c10d":
            self.counts["tensors in collectives"] += sum(map(torch.is_tensor, torch.utils._pytree.tree_leaves(args)))
        return operation(*args, **(kwargs or {}))


class WorldWithZeroNorm(World):
    def read(self, values):
        return [0.0] * len(values)  # fake peers send no real values


def count_a_step(route, world_size):
    config = load_config(overrides=SETTINGS | {"optimizer.early_step_clipping": route})
    shape, cpu = Run(config).shape, torch.device("cpu")
    plan = make_plan(config, shape, world_size, "cpu")
    start_fake_group(0, world_size)
    try:
        world = WorldWithZeroNorm(plan.layout, cpu, config.comm)
        parts = build_parts(config, plan, build_model(config, shape, cpu), world)
        materialize(parts, config, cpu, seed=0)
        executor = build_executor(config, plan, parts, world)
        optimizers = OptimizerContainer(parts, plan.groups, config.training, plan.clipping, world)
        tokens = torch.zeros(1, 24, dtype=torch.long)
        for _ in range(2):  # the first step warms up
            with Counting() as counting:
                optimizers.step(lambda on_final: executor.forward_backward(Batch(tokens, tokens), on_final))
        return counting.counts
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("route", ["exact", "deferred", "value", "running", "median", "adaptive", "off"])
def test_operations_and_collectives_do_not_grow_with_the_world_size(route):
    few, many = count_a_step(route, 4), count_a_step(route, 32)
    assert few == many and few["tensors in collectives"]
    if route == "value":
        gathers = "c10d._allgather_base_.default"
        assert few[gathers] - count_a_step("deferred", 4)[gathers] == LAYERS + 3, "one for each block and each end"
