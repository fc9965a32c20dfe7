"""What only a GPU can show: its kernels, NCCL and its memory. `scripts/gpu_report.sh --quick` runs this file.

The most informative tests come first, since the report gives the file only so much time.
"""

import math
import pickle

import pytest
import torch

from tests.integration.test_experts import SPARSE
from tests.integration.test_gpu_features import FLOAT8, assert_rounded_to_float8
from tests.support.probe import Spike
from tests.support.scenarios import assert_same_training, run_scenario
from torchtitan.models.attention import attention, attention_mask
from torchtitan.parallel.context import shard_positions

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHORT = {"training.steps": 4}
SPIKES = (Spike(2, "tok_embeddings.weight", 100), Spike(3, "layers.0.attention.wo.weight", math.nan))
ALIGNED_EXPERTS = SPARSE | SHORT | {"model.expert_hidden_dim": 24}


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [
        ("bf16 fastest early", SHORT),
        ("bf16 fastest early ac", ALIGNED_EXPERTS),
        ("bf16 fastest early fsdp=2 ep=2", SPARSE | SHORT),
        ("bf16 fastest early ac inductor", ALIGNED_EXPERTS | {"compile.components": ["model", "loss", "optimizer"]}),
        ("bf16 fastest masked", SHORT),
    ],
    ids=["attention and AdamW", "grouped GEMM", "NCCL and idle experts", "Triton", "FlexAttention"],
)
def test_kernels_follow_the_reference_through_a_replay(cpu_jobs, jobs, scenario, settings):
    job = run_scenario(jobs, scenario, settings | {"training.dataset_path": cpu_jobs.tokens}, spikes=SPIKES)
    assert_same_training(cpu_jobs, job, SPIKES)


@pytest.mark.not_on_mock("it counts no memory")
def test_memory_snapshots(jobs):
    job = jobs.run({"profiling.enable_memory_snapshot": True, "profiling.save_memory_snapshot_folder": "m"})
    assert pickle.loads((job.dump / "m/iteration_10/rank0_memory_snapshot.pickle").read_bytes())["segments"]


@pytest.mark.not_on_mock("it counts no memory")
def test_context_parallel_attention_takes_linear_memory():
    def peak(length):
        positions = shard_positions(length, 2, "headtail").cuda()
        torch.cuda.reset_peak_memory_stats()
        q, k, v = (
            torch.randn(1, size, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for size in (length // 2, length, length)
        )
        attention(q, k, v, attention_mask(positions[0], positions.flatten(), None)).sum().backward()
        return torch.cuda.max_memory_allocated()

    assert peak(65536) < 5 * peak(16384)


@pytest.mark.not_on_mock("it has no float8 GEMM")
def test_float8_gemms(jobs):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs an H100")
    pytest.importorskip("torchao")
    job = run_scenario(jobs, "bf16 inductor", FLOAT8 | {"quantize.linear.float8.recipe_name": "rowwise"})
    assert_rounded_to_float8(jobs, job)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_async_tensor_parallelism(jobs):
    assert_same_training(jobs, run_scenario(jobs, "tp=2 inductor async-tp"))
