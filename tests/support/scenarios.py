"""A scenario is a line of words, such as "pp=2 1F1B fsdp=2 early", and passes by matching the reference."""

import math
from functools import partial

import pytest
import torch

from tests.support import gpu_paths
from tests.support.jobs import ROOT, SMALL

DEGREES = {
    "pp": "pipeline_parallel_degree",
    "ddp": "data_parallel_replicate_degree",
    "fsdp": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
}
SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")
WORDS = {
    **{name: {"parallelism.pipeline_parallel_schedule": name} for name in SCHEDULES},
    "early": {"optimizer.early_step_in_backward": True},
    # At the usual learning rate this model is chaotic: moving its initial weights by one ulp moves the norm by 0.05%.
    "tied": {"model.tie_embeddings": True, "optimizer.lr": 5e-4, "training.max_norm": 3},
    "offload": {"training.enable_cpu_offload": True},
    "bf16": {"training.mixed_precision_param": "bfloat16"},
    "bf16-weights": {"training.mixed_precision_param": "bfloat16", "training.dtype": "bfloat16"},
    "masked": {"training.mask_documents": True},
    "ac": {"activation_checkpoint.mode": "full"},
    "ac-nth": {"activation_checkpoint.mode": "selective"},
    "ac-op": {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"},
    "ac-budget": {"activation_checkpoint.mode": "memory_budget"},
    "compile": {"compile.enable": True},
    "inductor": {"compile.enable": True},
    "always": {"parallelism.fsdp_reshard_after_forward": "always"},
    "never": {"parallelism.fsdp_reshard_after_forward": "never"},
    "alltoall": {"parallelism.context_parallel_rotate_method": "alltoall"},
    "ptrr": {"parallelism.context_parallel_load_balancer": "ptrr"},
    "unbalanced": {"parallelism.context_parallel_load_balancer": "none"},
    "whole-logits": {"parallelism.disable_loss_parallel": True},
    "per-stage": {"parallelism.pipeline_parallel_layers_per_stage": 1, "model.n_layers": 4},
    "csv": {"parallelism.pipeline_parallel_schedule_csv": ROOT / "tests/support/schedule.csv"},
    "points": {"parallelism.pipeline_parallel_split_points": ["layers.4"]},
    "lists": {
        "parallelism.module_fqns_per_model_part": [
            ["tok_embeddings"],
            [*(f"layers.{index}" for index in range(5)), "norm", "output"],
        ]
    },
    "adam": {"optimizer.name": "Adam"},
    "constants": {
        **{"optimizer.beta1": 0.8, "optimizer.beta2": 0.99, "optimizer.eps": 1e-4, "optimizer.weight_decay": 0.5},
        **{"model.norm_eps": 0.1, "model.rope_theta": 100, "model.rope_scaling": 1},
    },
    "foreach": {"optimizer.implementation": "foreach"},
    "for-loop": {"optimizer.implementation": "for-loop"},
    "groups": {
        "optimizer.param_groups": [
            {"pattern": "*norm.weight", "weight_decay": 0.0},
            {"pattern": "tok_embeddings.*", "lr": 0.01},
        ]
    },
    "inf-norm": {"training.norm_type": math.inf, "training.max_norm": 0.17},
    "1-norm": {"training.norm_type": 1, "training.max_norm": 80},
    "3-norm": {"training.norm_type": 3, "training.max_norm": 0.3},
    "unclipped": {"training.max_norm": 0},
    "fastest": {"debug.deterministic": False},  # a GPU then picks its usual kernels
    "async-tp": {"parallelism.enable_async_tensor_parallel": True},
    "workers": {"training.dataloader.num_workers": 2},
    "tensorboard": {"metrics.enable_tensorboard": True},
}
# Words that send CPU ranks down a GPU's path. A GPU takes that path by default.
GPU_PATHS = {
    "flex": gpu_paths.use_flex_attention,
    "default-collectives": gpu_paths.use_default_collectives,
    "async-tp": gpu_paths.use_async_tensor_parallel,
}
WORDS = {word: {} for word in GPU_PATHS} | WORDS
# Loss; relative gradient norm; first gradients, which in bfloat16 is a share of their largest element;
# the last weights, as a share of how far they moved. Adam's first steps follow a gradient's sign, which may flip.
# A bfloat16 rounding is 4e-3 of a value, which on a loss of 6 is 2.4e-2. bfloat16 weights also drop small updates.
TOLERANCES = {
    "float32": (1e-4, 1e-3, 1e-6, 1e-2),
    "bf16": (2.4e-2, 2e-2, 2e-2, 0.1),
    "bf16-weights": (1e-1, 1e-1, 2e-2, 0.3),
}


def full(*scenarios):
    return full_rows(*([scenario] for scenario in scenarios))


def full_rows(*rows):
    return [pytest.param(*row, marks=pytest.mark.full) for row in rows]


def settings_of(scenario):
    """The changes to the small job, and the number of ranks. "accumulate" halves the local batch."""
    words = scenario.split()
    degrees = {name: int(value) for name, _, value in (word.partition("=") for word in words) if value}
    changes = {f"parallelism.{DEGREES[name]}": degree for name, degree in degrees.items()}
    for word in words:
        if "=" not in word and word not in ("accumulate", "single"):
            changes |= WORDS[word]
    if "compile" in words and not torch.cuda.is_available():
        # Traces and partitions as inductor does, without the minute that generating code takes on a CPU.
        changes["compile.backend"] = "aot_eager"
    rows = SMALL["training.global_batch_size"] // (degrees.get("ddp", 1) * degrees.get("fsdp", 1))
    if "accumulate" in words and "DualPipeV" in words and rows < 8:
        changes["training.global_batch_size"] = 48  # half of fewer rows would not fill its four stages
    elif "accumulate" in words:
        rows //= 3 if rows % 2 else 2
    changes["training.local_batch_size"] = rows
    ranks = math.prod(degrees.values()) // degrees.get("ep", 1)
    if "pp" in degrees:
        least = degrees["pp"] * (2 if "DualPipeV" in words else 1)
        counts = (3, 4, 6, 2, 8) if ranks >= 8 else (4, 6, 3, 2, 8)  # each one costs every rank the same time
        microbatches = next((count for count in counts if count >= least and rows % count == 0), rows)
        changes["parallelism.pipeline_parallel_microbatch_size"] = rows // microbatches
    return changes, ranks


def run_scenario(jobs, scenario, extra=None, prepare=None, **options):
    changes, ranks = settings_of(scenario)
    paths = [] if torch.cuda.is_available() else [GPU_PATHS.get(word) for word in scenario.split()]
    return jobs.run(changes | (extra or {}), ranks, prepare=partial(_call_each, *paths, prepare), **options)


def _call_each(*functions):
    for function in filter(None, functions):
        function()


def assert_same_training(jobs, job, spikes=()):
    single, oracle = jobs.baseline(job.values, spikes)
    low_weights = job.values.get("training.dtype") == "bfloat16"
    low_compute = job.values["training.mixed_precision_param"] == "bfloat16"
    loss, norm, gradient, drift = TOLERANCES["bf16-weights" if low_weights else "bf16" if low_compute else "float32"]
    if low_compute:
        gradient *= max(tensor.abs().max().item() for tensor in oracle.gradients.values())

    initial = job.whole("initial")
    expected = {name: weight.to(initial[name].dtype) for name, weight in single.whole("initial").items()}
    torch.testing.assert_close(initial, expected, rtol=0, atol=0)
    torch.testing.assert_close(job.batches, single.batches, rtol=0, atol=0)
    torch.testing.assert_close(job.whole("gradients"), oracle.gradients, rtol=0, atol=gradient, check_dtype=False)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=loss)
    assert job.column("grad_norm") == pytest.approx(oracle.norms, rel=norm, nan_ok=True)
    assert job.column("skipped") == [not math.isfinite(norm) for norm in oracle.norms]

    # Assembling also checks that replicas are bit-identical.
    counts = {count.item() for count in job.whole("step").values()}
    assert counts == {job.column("skipped").count(False)}
    assert all(moment.isfinite().all() for key in ("exp_avg", "exp_avg_sq") for moment in job.whole(key).values())
    weights = job.whole("weights")
    moved = torch.cat([(oracle.weights[name] - initial[name]).flatten() for name in weights]).norm()
    error = torch.cat([(oracle.weights[name] - weights[name]).flatten() for name in weights]).norm()
    print(f"the weights' error is {error / moved:.4f} of how far they moved")
    assert error < drift * moved
