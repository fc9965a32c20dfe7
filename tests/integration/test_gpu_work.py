"""How much a step asks of a GPU, counted on the mock device. Each count runs in a process of its own."""

import importlib.util
from collections import Counter

import pytest

from tests.support.jobs import as_flags, call_on_mock
from tests.support.mock_cuda.counting import counting
from tests.support.scenarios import full
from torchtitan import build_trainer, load_config

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def count_third_step(values):
    with build_trainer(load_config(as_flags(values))) as trainer:
        steps = trainer.steps()
        next(steps), next(steps)
        with counting() as counter:
            record = next(steps)
    assert not record.clipped
    return counter.work


@pytest.mark.parametrize(
    "changes", [{}, {"optimizer.early_step_in_backward": True}, {"training.local_batch_size": 12, "ema.decay": 0.9}]
)
def test_an_ordinary_dense_step_has_one_host_sync(jobs, changes):
    settings = {"metrics.log_freq": 10, "training.max_norm": 100, "training.mixed_precision_param": "bfloat16"}
    work = call_on_mock(count_third_step, jobs.values(settings | changes))
    assert [each.where.split(":")[0] for each in work if each.kind == "sync"] == ["optim/norm.py"]


def count_shipped(name, world_size, changes):
    """A step of two layers at full width, the collectives that compute waits for, and an undo."""
    from tests.support.mock_cuda import fake_step, streams

    config = load_config(["--job.config_file", name], {"model.n_layers": 2} | changes)
    options = {"change_model": fake_step.keep_only_experts} if "qwen" in name else {}
    with fake_step.fake_rank(config, world_size, **options) as rank:
        step = rank.count(rank.step)
        waits = list(streams.compute_waits)
        undo = rank.count(lambda: fake_step.undo(rank)) if config.optimizer.early_step_in_backward else []
        sizes = [weight.values.numel() for weight in rank.optimizers.weights.values()]
    return {"step": step, "waits": waits, "undo": undo, "sizes": sizes}


@pytest.fixture(scope="module")
def one_gpu_8b():
    return call_on_mock(count_shipped, "llama3_8b_1gpu", 1, {"compile.components": ["loss", "optimizer"]})


@pytest.fixture(scope="module", params=[False, *full(True)], ids=["eager", "compiled"])
def expert_layers(request):
    components = ["model"] if request.param else []
    return call_on_mock(count_shipped, "qwen3_30b_a3b", 16, {"compile.components": components})


@needs_triton
def test_the_compiled_loss_stores_no_float32_logits(one_gpu_8b):
    logits = 2048 * 128_256
    in_the_loss = [each for each in one_gpu_8b["step"] if each.where.startswith("models/head.py")]
    buffers = {(each.dtype, each.amount) for each in in_the_loss if each.kind == "allocation"}
    assert ("torch.bfloat16", 2 * logits) in buffers and ("torch.float32", 4 * logits) not in buffers
    # Each of the four chunks is read for its log-sum-exp, and read and written for its gradient.
    assert sum(each.amount for each in in_the_loss if each.name.startswith("triton")) < 4 * 3.01 * 2 * logits


@needs_triton
def test_bfloat16_state_takes_six_launches_a_weight_in_backward(one_gpu_8b):
    kernels = [each for each in one_gpu_8b["step"] if each.kind == "kernel"]
    in_optimizer = [each for each in kernels if each.where.startswith("optim/")]
    weights, calls = len(one_gpu_8b["sizes"]), Counter(each.where for each in in_optimizer)
    for_each_weight = sum(count for count in calls.values() if count >= weights)
    assert 0 < for_each_weight <= 6 * weights and len(in_optimizer) - for_each_weight <= 20  # the rest is once a step
    # The norm reads the gradient. The update reads it too, and reads and writes the weight and the moments.
    assert sum(each.amount for each in in_optimizer) == pytest.approx(24 * sum(one_gpu_8b["sizes"]), rel=1e-3)


@needs_triton
def test_the_undo_makes_one_pass_over_the_weights_and_one_over_the_state(one_gpu_8b):
    moved = sum(each.amount for each in one_gpu_8b["undo"] if each.kind == "kernel")
    assert moved == pytest.approx((12 + 12) * sum(one_gpu_8b["sizes"]), rel=1e-3)


@needs_triton
def test_a_recomputed_expert_layer_has_five_large_all_to_alls_and_eleven_grouped_gemms(expert_layers):
    step, layers = expert_layers["step"], 2
    large = [each for each in step if each.name.startswith("alltoall") and each.amount > 2**26]
    assert len(large) == 5 * layers and 10 * layers <= sum(each.name == "_grouped_mm" for each in step) <= 11 * layers
    # One for the sizes in forward and one in recomputation, and the step's own.
    assert sum(each.kind == "sync" for each in step) == 2 * layers + 1


@needs_triton
def test_the_steps_sums_are_all_reduced_so_their_size_does_not_multiply_with_the_ranks(expert_layers):
    (totals,) = [each for each in expert_layers["step"] if each.kind == "collective" and "world.py" in each.where]
    assert totals.name == "allreduce_"


@needs_triton
def test_compute_does_not_wait_for_a_reduce_scatter_that_has_just_started(expert_layers):
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(FSDPModule, "set_reduce_scatter_max_input_buffers"):
        pytest.skip("needs torch 2.13")
    step = expert_layers["step"]
    last_gemm = max(index for index, each in enumerate(step) if each.name == "_grouped_mm")
    waits = [(start, at) for start, at in expert_layers["waits"] if "reduce_scatter" in step[start].name]
    assert waits and all(any(each.kind == "gemm" for each in step[start:at]) for start, at in waits if at < last_gemm)


def compile_short_masked_attention():
    import torch

    from tests.support.mock_cuda import sm90
    from torchtitan.models.attention import attention, attention_mask

    positions = torch.arange(64, device="cuda")
    mask = attention_mask(positions, positions, None, window=8)
    attention(*(torch.zeros(1, 64, heads, 128, device="cuda", dtype=torch.bfloat16) for heads in (32, 8, 8)), mask)
    return [name for name, _ in sm90.binaries]


@pytest.mark.full
@needs_triton
def test_flex_attention_compiles_for_few_queries_and_grouped_heads():
    assert any("flex_attention" in name for name in call_on_mock(compile_short_masked_attention))
