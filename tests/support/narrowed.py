"""Trains a shipped GPU config at a small width on the mock device, compiled for an H100, as rank 0 of its job."""

import os
from unittest.mock import patch

import torch
import torch.distributed as dist

from torchtitan import build_trainer, load_config
from torchtitan._compat.process_groups import start_fake_group

# The heads keep their size, on which the attention kernels depend, and tensor parallelism can divide them.
NARROW = {"model.dim": 512, "model.n_layers": 2, "model.n_heads": 16, "model.n_kv_heads": 8, "model.head_dim": 128}
NARROW |= {"model.ffn_hidden_dim": 512, "model.vocab_size": 512, "model.tokenizer_path": "", "training.seq_len": 64}
NARROW |= {"lr_scheduler.warmup_steps": 2, "training.dataloader.num_workers": 0, "metrics.log_freq": 1}
NARROW_EXPERTS = {"model.n_experts": 16, "model.expert_hidden_dim": 64, "model.ffn_hidden_dim": 64}
# Latent attention derives its head size, and has a KV head for each head.
_BY_FAMILY = {"qwen3": NARROW_EXPERTS, "deepseek": NARROW_EXPERTS | {"model.n_kv_heads": 16, "model.head_dim": 192}}


def _from_peers_like_this_rank(received, sent, *sizes, group):
    """A fake group fills the buffer with rows that do not match the sizes that were exchanged before."""
    received.copy_(sent)


def train(name, world_size, changes):
    """Each step's loss, the graphs compiled by its end, the reasons for graph breaks, and the kernels built."""
    from torch._dynamo.utils import counters

    from tests.support.mock_cuda import sm90

    config = load_config(["--job.config_file", name], NARROW | _BY_FAMILY.get(name.split("_")[0], {}) | changes)
    if config.training.global_batch_size > 0:  # two microbatches show accumulation as well as sixteen
        data_ranks = world_size // config.parallelism.tensor_parallel_degree
        config = config.with_values({"training.global_batch_size": 2 * config.training.local_batch_size * data_ranks})
    if world_size > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size))
        start_fake_group(0, world_size)
        config = config.with_values({"checkpoint.enable": False})  # the other ranks' shards do not exist
    losses, graphs = [], []
    with patch.object(dist, "all_to_all_single", _from_peers_like_this_rank), build_trainer(config) as trainer:
        assert trainer.world.device == torch.device("cuda", 0)
        for record in trainer.steps():
            losses.append(record.loss)
            graphs.append(len(sm90.sources))
    return {"losses": losses, "graphs": graphs, "breaks": list(counters["graph_break"]), "kernels": len(sm90.binaries)}
