"""The CUDA branches give the CPU's results: on a GPU if there is one, and otherwise on the mock device."""

import json
import math
import sys
import threading

import pytest
import torch

from tests.integration.test_experts import SPARSE
from tests.support import mock_cuda
from tests.support.jobs import as_flags, call_on_mock, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import TOLERANCES, assert_same_training, full, run_scenario, settings_of
from torchtitan.models.layers import Linear

# One step is clipped after most weights have stepped, and one is skipped.
SPIKES = (Spike(3, "tok_embeddings.weight", 100), Spike(5, "layers.0.attention.wo.weight", math.nan))
SHORT = {"model.n_layers": 2, "training.steps": 6, "training.max_norm": 2}
EARLY, MUON = {"optimizer.early_step_in_backward": True}, {"optimizer.name": "Muon"}
BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
FEATURES = {
    "ordinary": {},
    **{route: EARLY | {"optimizer.early_step_clipping": route} for route in ("exact", "deferred", "value", "running")},
    **{route: EARLY | {"optimizer.early_step_clipping": route} for route in ("median", "off")},
    "adaptive": EARLY | {"optimizer.early_step_clipping": "adaptive", "optimizer.clip_warmup": 2},
    "offload": EARLY | {"training.enable_cpu_offload": True},
    "muon": EARLY | MUON,
    "bfloat16": EARLY | BFLOAT16 | {"optimizer.state_dtype": "bfloat16"},
    "bfloat16 weights": BFLOAT16 | {"training.dtype": "bfloat16"},
    "experts": EARLY | SPARSE | {"activation_checkpoint.mode": "full"},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_training_resuming_scoring_and_generating_match_the_cpu(cpu_jobs, cuda_jobs, feature):
    validation = {"validation.dataset_path": cpu_jobs.tokens, "validation.steps": 1}
    settings = SHORT | FEATURES[feature] | validation | {"validation.enable": True, "lr_scheduler.total_steps": 6}
    expected = cpu_jobs.run(settings, spikes=SPIKES)
    job = cuda_jobs.run(settings | {"checkpoint.enable": True}, spikes=SPIKES, legs=({"training.steps": 2}, {}))
    assert "on CPU" in expected.output and "on CPU" not in job.output and "step-2" in job.output

    loss, norm, _, drift = TOLERANCES["bf16" if "bfloat16" in feature else "float32"]
    assert job.column("loss") == pytest.approx(expected.column("loss"), rel=0, abs=loss)
    assert job.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=norm, nan_ok=True)
    assert job.column("skipped") == [False] * 4 + [True, False]
    initial, ours, theirs = (
        torch.cat([tensor.float().flatten() for tensor in run.whole(key).values()])
        for run, key in ((expected, "initial"), (job, "weights"), (expected, "weights"))
    )
    assert (ours - theirs).norm() < drift * (theirs - initial).norm()

    step = job.dump / "checkpoint/step-6"
    same = {key: job.values[key] for key in ("training.global_batch_size", "training.mixed_precision_param")}
    plugin = {key: value for key, value in settings.items() if key == "experimental.custom_import"}
    scored = cuda_jobs.command("eval", step, "--json", *as_flags(validation | same | plugin))
    assert scored.returncode == 0, scored.stderr
    (validated,) = read_metrics(expected.dump, "validation_loss")
    assert json.loads(scored.stdout)["loss"] == pytest.approx(validated["validation_loss"], rel=0, abs=loss)

    line = ["generate", step, "--prompt", "a", "--temperature", 0, "--max_new_tokens", 8, "--dtype", "float32"]
    line += ["--custom_import", *plugin.values()] if plugin else []
    on_cuda, on_cpu = (jobs.command(*line) for jobs in (cuda_jobs, cpu_jobs))
    assert on_cuda.returncode == 0 and on_cuda.stdout == on_cpu.stdout, on_cuda.stderr


@pytest.mark.parametrize(
    "scenario",
    ["fsdp=2 early bf16", *full("pp=2 ZBVZeroBubble early", "tp=2 inductor ac-op", "cp=2 masked", "ddp=2 early")],
)
def test_several_ranks_follow_the_reference(cpu_jobs, cuda_jobs, scenario):
    changes, ranks = settings_of(scenario)
    job = cuda_jobs.run(changes | {"training.steps": 4, "training.dataset_path": cpu_jobs.tokens}, ranks)
    assert_same_training(cpu_jobs, job)


def refuse_other_threads_and_forced_kernels():
    forward, order = Linear.forward, torch._C._get_sdp_priority_order()

    def on_gradient(gradient):
        assert threading.current_thread() is threading.main_thread()

    def checked_forward(self, x):
        assert x.is_cuda and torch._C._get_sdp_priority_order() == order
        x.register_hook(on_gradient)
        return forward(self, x)

    Linear.forward = checked_forward


def test_backward_stays_on_the_calling_thread_and_pytorch_chooses_the_attention_kernel(cuda_jobs):
    job = run_scenario(cuda_jobs, "fastest", {"training.steps": 1}, prepare=refuse_other_threads_and_forced_kernels)
    assert len(job.column("loss")) == 1


def cuda_was_used_before_the_fork():
    return sys.modules[f"{mock_cuda.__name__}.device"].initialized_in is not None


def test_the_fork_server_never_touches_cuda():
    assert not call_on_mock(cuda_was_used_before_the_fork)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_experts_without_a_grouped_gemm_get_a_warning(cuda_jobs, dtype):
    output = cuda_jobs.run(SPARSE | {"training.steps": 1, "training.mixed_precision_param": dtype}).output
    has_kernel = dtype == "bfloat16" and any(card in output for card in ("H100", "H200", "B200"))
    assert ("no grouped GEMM" in output) != has_kernel


def test_too_many_experts_for_the_grouped_gemm_are_refused(cuda_jobs):
    settings = BFLOAT16 | {"model.name": "mixtral", "model.n_experts": 1024}
    assert "at most 1,023 experts" in cuda_jobs.run(settings, status=2).output


WATCHED_GENERATION = """
import torch.nn.functional as F

def attention(queries, keys, values, mask, **options):
    print(queries.dtype, queries.shape[2], mask)
    if queries.shape[2] == 1:
        raise RuntimeError("CUDA out of memory.")
    return plain(queries, keys, values, mask, **options)

plain, F.scaled_dot_product_attention = F.scaled_dot_product_attention, attention
"""


def test_a_gpu_decodes_in_bfloat16_without_a_mask_and_explains_running_out_of_memory(cuda_jobs, tmp_path):
    job = cuda_jobs.run({"model.n_layers": 1, "training.steps": 1, "checkpoint.enable": True})
    (tmp_path / "watch.py").write_text(WATCHED_GENERATION)
    flags = "--prompt", "a", "--temperature", 0, "--custom_import", tmp_path / "watch.py"
    result = cuda_jobs.command("generate", job.dump / "checkpoint/step-1", *flags)
    assert "torch.bfloat16 1 None" in result.stdout
    assert result.returncode == 1 and "Out of memory" in result.stderr and "torchtitan export" in result.stderr
