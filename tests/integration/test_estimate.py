"""Predictions: the estimate against tracked memory and measured peaks, and the dry run."""

import json
import math
import re
import weakref

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.jobs import ROOT, as_flags, command
from tests.support.scenarios import full, full_rows, settings_of
from torchtitan.cli import estimate as estimate_command
from torchtitan.trainer import Trainer

SHIPPED = {"llama3_1b_1gpu": 1, "llama3_1b": 8, "llama3_8b": 8, "llama3_70b": 64, "llama3_405b": 512}
SHIPPED |= {"llama3_8b_1gpu": 1, "qwen3_30b_a3b": 16, "deepseek_v3_16b_a3b": 8}


@pytest.fixture
def estimate(capsys):
    def estimate(*flags):
        capsys.readouterr()
        estimate_command.main(["--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return estimate


class LiveTensors(TorchDispatchMode):
    """The peak of all live storages, sampled after every operation. FSDP resizes some, so sizes are re-read."""

    def __init__(self, existing):
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0
        self.add(existing)

    def add(self, tensors):
        for tensor in tensors:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on local tensors
        result = operation(*args, **(kwargs or {}))
        self.add(tree_leaves((args, result)))
        return result


def track_the_second_step():
    def run(trainer):
        # The probe's copies of gradients are not the trainer's.
        trainer.executor.forward_backward = type(trainer.executor).forward_backward.__get__(trainer.executor)
        steps = trainer.steps()
        next(steps)
        with torch.no_grad():
            weights = trainer.optimizers.weights.values()
            state = [tensor for weight in weights for tensor in (weight.values.data, *weight.local_state.values())]
        with LiveTensors(state) as live:
            list(steps)
        print(f"tracked {live.peak}")

    Trainer.run = run


SMALL_RUN = {
    **{"model.dim": 256, "model.n_layers": 4, "model.ffn_hidden_dim": 768, "model.vocab_size": 4000},
    **{"training.steps": 2, "training.seq_len": 32, "training.loss_chunk_tokens": 256},
}
FEW_TOKENS = {"training.seq_len": 4}
DRY_RUN_SCENARIOS = ("fsdp=2 ac early", "cp=2", "pp=2", "pp=2 GPipe", "pp=2 Interleaved1F1B fsdp=2")


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the tracker sees only one thread, and CUDA's backward has its own"
)
@pytest.mark.parametrize(
    ("scenario", "sizes"),
    [
        *((scenario, FEW_TOKENS) for scenario in ("early", "tied")),
        *((scenario, {}) for scenario in ("single", "tp=2")),
        *full_rows(("single", FEW_TOKENS), ("fsdp=2 ac early", {})),
        *full_rows(("ac", {}), ("ac-nth accumulate", {}), ("fsdp=2", {})),
        *full_rows(("cp=2", {}), ("pp=2 LoopedBFS", {}), ("pp=2", {}), ("pp=2 GPipe", {})),
        *full_rows(("pp=2 Interleaved1F1B fsdp=2", {})),
    ],
    ids=lambda value: value if isinstance(value, str) else "few tokens" * bool(value),
)
def test_the_estimate_is_within_a_tenth_of_tracked_memory(jobs, estimate, scenario, sizes):
    changes, ranks = settings_of(scenario)
    job = jobs.run(SMALL_RUN | changes | sizes, ranks, prepare=track_the_second_step)
    tracked = max(map(int, re.findall(r"tracked (\d+)", job.output))) / 2**30
    figures = estimate("--world_size", ranks, "--device", "cpu", *as_flags(job.values))
    print(f"estimated over tracked: {figures['peak_memory_gib'] / tracked:.3f}")
    assert figures["peak_memory_gib"] == pytest.approx(tracked, rel=0.1)
    assert figures["parameters"] == sum(weight.numel() for weight in job.whole("weights").values())
    if scenario in DRY_RUN_SCENARIOS:
        peaks = [dry_run(as_flags(job.values), ranks, rank)[1] for rank in range(ranks if "pp" in scenario else 1)]
        print(f"dry run over tracked: {max(peaks) / tracked:.3f}")
        assert max(peaks) == pytest.approx(tracked, rel=0.05)


PARALLEL_GPT = {"experimental.custom_import": ROOT / "examples/parallel_gpt.py", "model.name": "parallel_gpt"}
SIGNUM = {"experimental.custom_import": ROOT / "examples/signum.py", "optimizer.name": "Signum"}
MUON = {"optimizer.name": "Muon"}
QWEN3 = {"model.name": "qwen3", "model.head_dim": 128}
EXPERTS = {"model.name": "mixtral", "model.n_experts": 8, "model.ffn_hidden_dim": 384}
FROZEN = {"model.frozen": ["tok_embeddings.*", "layers.0.*", "layers.1.*", "layers.2.feed_forward.*"]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="as above")
@pytest.mark.parametrize(
    ("scenario", "changes"),
    [
        ("single", PARALLEL_GPT),
        ("early", EXPERTS),
        *full_rows(*((scenario, EXPERTS) for scenario in ("single", "ac", "fsdp=2 ep=2", "fsdp=2", "tp=2 ep=2"))),
        *full_rows(("single", EXPERTS | FEW_TOKENS), ("early", EXPERTS | FEW_TOKENS), ("pp=2 fsdp=2 ep=2", EXPERTS)),
        *full_rows(("single", FROZEN), ("tp=2", QWEN3), ("single", QWEN3)),
        *full_rows(("ac-op", PARALLEL_GPT), ("fsdp=2", FROZEN), ("single", SIGNUM | FEW_TOKENS)),
        *full_rows(*((scenario, MUON | FEW_TOKENS) for scenario in ("single", "early", "fsdp=2 early"))),
    ],
)
def test_other_blocks_rules_and_frozen_weights_are_within_a_tenth_of_tracked_memory(jobs, scenario, changes):
    layout, ranks = settings_of(scenario)
    job = jobs.run(SMALL_RUN | layout | changes, ranks, prepare=track_the_second_step)
    tracked = max(map(int, re.findall(r"tracked (\d+)", job.output))) / 2**30
    result = command("estimate", "--json", "--world_size", ranks, "--device", "cpu", *as_flags(job.values))
    assert result.returncode == 0, result.stderr
    peak = json.loads(result.stdout)["peak_memory_gib"]
    print(f"estimated over tracked: {peak / tracked:.3f}")
    assert peak == pytest.approx(tracked, rel=0.1)


@pytest.mark.parametrize(
    ("name", "flavor", "published"),
    [("qwen3", "0.6B", 596_049_920), ("qwen3", "8B", 8_190_735_360), ("mistral", "7B", 7_241_732_096)],
)
def test_a_family_has_its_published_parameters_and_the_flops_that_its_log_counts(estimate, name, flavor, published):
    run = ["--training.seq_len", 16_384, "--training.local_batch_size", 1, "--model.sliding_window", 4096]
    figures = estimate("--model.name", name, "--model.flavor", flavor, *run)
    assert figures["parameters"] == published
    in_the_model = figures["step_seconds_by_part"]["compute"] / figures["step_seconds"]
    assert figures["mfu"] / in_the_model == pytest.approx(0.6 / (1 + 256 / 16_384), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "flavor", "published", "active"),
    [("qwen3_moe", "30B-A3B", 30_532_122_624, 3_353_032_704), ("mixtral", "8x7B", 46_702_792_704, 12_879_925_248)],
)
def test_mfu_counts_the_active_parameters(estimate, name, flavor, published, active):
    run = ["--training.seq_len", 8192, "--training.local_batch_size", 512]  # so that no matmul is small
    figures = estimate("--model.name", name, "--model.flavor", flavor, *run)
    assert (figures["parameters"], figures["active_parameters"]) == (published, active)
    in_the_model = figures["step_seconds_by_part"]["compute"] / figures["step_seconds"]
    assert figures["mfu"] / in_the_model == pytest.approx(0.6, rel=1e-3)


def test_the_traffic_of_experts_by_hand_and_their_degree_in_the_search(estimate):
    job = ["--job.config_file", "qwen3_30b_a3b", "--world_size", 16]
    in_experts = 48 * 128 * 3 * 2048 * 768
    rows = 4 * 8192 * 8 * (1 - math.comb(112, 8) / math.comb(128, 8))  # a token goes to each rank that it needs, once
    weights = (2 + 2 + 4) * ((30_532_122_624 - in_experts) * 15 / 16 + in_experts / 8 / 2)
    tokens = 48 * 5 * rows * 2048 * 2 * 7 / 8  # dispatch and combine in both passes; dispatch in recomputation
    assert estimate(*job)["traffic_gib_per_step"] == pytest.approx({"fsdp": weights / 2**30, "experts": tokens / 2**30})
    small = ["--model.name", "mixtral", "--model.n_heads", 2, "--training.local_batch_size", 1, "--world_size", 2]
    flags = [layout["flags"] for layout in estimate(*small, "--memory_gib", 80)["layouts"]]
    assert {re.search(r"expert_parallel_degree (\d)", each)[1] for each in flags} == {"1", "2"}


def test_frozen_weights_have_no_gradient_state_or_reduction_by_hand(estimate):
    job = ["--model.flavor", "8B", "--world_size", 8, "--training.seq_len", 8192, "--training.local_batch_size", 1]
    whole, frozen = estimate(*job), estimate(*job, "--model.frozen", "tok_embeddings.*,layers.?.*")
    count, head, block = 8_030_261_248, 128_256 * 4096, 218_112_000
    trained = count - head - 10 * block
    assert (frozen["parameters"], frozen["trained_parameters"]) == (count, trained)
    assert frozen["memory_gib"]["optimizer"] == pytest.approx(8 * trained / 8 / 2**30)
    assert frozen["checkpoint_gib"] == pytest.approx((4 * count + 8 * trained) / 2**30)
    assert frozen["traffic_gib_per_step"] == pytest.approx({"fsdp": 7 / 8 * (4 * count + 4 * trained) / 2**30})
    forward = 2 * block + 4 * 4096 * 8192  # of a block; the first ten have no backward
    share = frozen["step_seconds_by_part"]["compute"] / whole["step_seconds_by_part"]["compute"]
    assert share == pytest.approx(1 - 20 * forward / (96 * forward + 6 * head), rel=1e-4)


PLUGIN = """
from torchtitan import register_model
from torchtitan.models.layers import Linear
from torchtitan.models.transformer import Llama


class Widening(Llama):
    def __init__(self, shape):
        super().__init__(shape)
        wide = self.layers["1"].feed_forward
        wide.w1, wide.w3, wide.w2 = Linear(64, 1000), Linear(64, 1000), Linear(1000, 64)


class Reading(Llama):
    def __init__(self, shape):
        super().__init__(shape)
        self.layers["0"].register_forward_pre_hook(lambda block, inputs: print(inputs[0].sum().item()))


for name, kind in {"widening": Widening, "reading": Reading}.items():
    register_model(name, kind, {"debugmodel": {"dim": 64, "n_layers": 3, "n_heads": 4, "ffn_hidden_dim": 100}})
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return ["--experimental.custom_import", tmp_path / "plugin.py", "--model.vocab_size", 300]


def test_a_subclass_whose_blocks_differ_is_counted_layer_by_layer(estimate, plugin):
    run = ["--training.seq_len", 1024, "--training.local_batch_size", 64, "--training.mixed_precision_param", "float32"]
    sizes = "--model.dim 64 --model.n_layers 3 --model.n_heads 4 --model.ffn_hidden_dim 100 --model.vocab_size 300"
    plain = estimate(*run, *sizes.split())
    wider = json.loads(command("estimate", "--json", *run, *plugin, "--model.name", "widening").stdout)
    assert wider["parameters"] - plain["parameters"] == 3 * 64 * 900
    # One block keeps two wider tensors, and its backward works on four more.
    growth = wider["memory_gib"]["activations"] - plain["memory_gib"]["activations"]
    assert growth == pytest.approx(6 * 900 * 4 * 64 * 1024 / 2**30, rel=0.05)


@pytest.mark.parametrize("start", [["estimate"], *full(["launch", "--comm.mode", "fake_backend"])])
def test_a_block_that_reads_values_is_refused_with_the_reason(plugin, start):
    result = command(*start, *plugin, "--model.name", "reading", environment={"NGPU": "1"})
    assert result.returncode == 2 and "no values" in result.stderr and "Traceback" not in result.stderr


def test_the_dry_run_steps_a_users_rule_and_a_torch_optimizer(jobs):
    groups = [{"pattern": "layers.0.*", "name": "RMSprop"}]
    values = jobs.values(SIGNUM | {"optimizer.param_groups": groups, "model.n_layers": 1})
    assert dry_run(as_flags(values), 1)[0] == 1


def test_the_dry_run_sends_tokens_to_experts(jobs):
    values = jobs.values(settings_of("fsdp=4 ep=2 early")[0] | EXPERTS | {"model.n_layers": 1})
    assert dry_run(as_flags(values), 4)[0] == pytest.approx(4, rel=0.01)


def test_the_estimate_is_within_a_tenth_of_an_earlier_prototypes_peaks(estimate):
    """The peaks are those of a prototype of this trainer, on an H200. This code has not been measured on a GPU."""
    flags = "--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1 --compile.enable"
    flags += " --training.loss_chunk_tokens 2048 --activation_checkpoint.mode full"
    ordinary, early = estimate(*flags.split()), estimate(*flags.split(), "--optimizer.early_step_in_backward")
    assert ordinary["peak_memory_gib"] == pytest.approx(120.0, rel=0.1)
    assert early["peak_memory_gib"] == pytest.approx(96.1, rel=0.1)
    assert ordinary["early_step_saving_gib"] == pytest.approx(ordinary["peak_memory_gib"] - early["peak_memory_gib"])


def test_bubble_traffic_checkpoint_and_duration_by_hand(estimate):
    flags = "--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 12 --mfu 0.5 --peak_tflops 1000"
    pipelined = estimate(*flags.split(), "--world_size", 4, "--parallelism.pipeline_parallel_degree", 4)
    assert pipelined["pipeline_bubble"] == pytest.approx(3 / 15)
    sharded, count = estimate(*flags.split(), "--world_size", 8), 8_030_261_248
    assert sharded["traffic_gib_per_step"] == pytest.approx({"fsdp": count * 7 / 8 * (2 + 2 + 4) / 2**30})
    assert sharded["checkpoint_gib"] == pytest.approx(12 * count / 2**30)
    flops = (6 * (count - 128_256 * 4096) + 12 * 32 * 4096 * 8192) * 12 * 8192
    in_norms = 6 * 65 * 4096 * 12 * 8192  # the log's convention counts their weights, though they are in no matmul
    compute = (flops - in_norms) / 500e12 * (1 + 256 / (12 * 8192))
    seconds = compute + count * 7 / 300e9 / 10  # 90% of FSDP's traffic overlaps with compute
    seconds += count / 8 * (3 * 4 + 2 * 8) / 2.5e12  # Adam reads the gradient, and reads and writes the rest
    assert sharded["run_hours"] == pytest.approx(100 * seconds / 3600)
    assert sharded["mfu"] == pytest.approx(flops / 1000e12 / seconds)
    parts = pipelined["step_seconds_by_part"]
    assert parts["bubble"] == pytest.approx((pipelined["step_seconds"] - parts["optimizer"]) * 3 / 15)


def test_a_replayed_step_takes_about_twice_as_long(estimate):
    figures = estimate("--job.config_file", "llama3_8b_1gpu")
    assert 1.9 < figures["replayed_step_seconds"] / figures["step_seconds"] < 2.1
    assert estimate("--job.config_file", "llama3_1b_1gpu")["replayed_step_seconds"] is None


def test_recomputation_that_stops_early_leaves_out_the_last_matmul(estimate):
    job = ["--job.config_file", "llama3_8b_1gpu", "--activation_checkpoint.early_stop"]
    early, whole = (estimate(*job, value)["step_seconds_by_part"]["recomputation"] for value in (True, False))
    forward = 2 * (218_112_000 - 2 * 4096) + 4 * 4096 * 8192
    assert early / whole == pytest.approx(1 - 2 * 4096 * 14_336 / forward)


def test_optimizer_state_is_counted_for_each_rule_and_muons_matmuls_take_time(estimate):
    job, count = ["--job.config_file", "llama3_8b_1gpu"], 8_030_261_248
    matrices, muon = count - 2 * 128_256 * 4096 - 65 * 4096, estimate(*job, "--optimizer.name", "Muon")
    assert estimate(*job)["memory_gib"]["optimizer"] == pytest.approx(4 * count / 2**30)
    assert muon["memory_gib"]["optimizer"] == pytest.approx((4 * count - 2 * matrices) / 2**30)
    assert muon["step_seconds_by_part"]["optimizer"] == pytest.approx(670e12 / (0.6 * 989e12), rel=0.1)


def test_state_that_is_not_weight_shaped_is_replicated_on_every_rank(estimate):
    job = ["--experimental.custom_import", ROOT / "examples/shampoo.py", "--optimizer.name", "Shampoo"]
    job += ["--model.dim", 64, "--model.n_layers", 1, "--model.n_heads", 4, "--model.ffn_hidden_dim", 64]
    alone, sharded = (
        json.loads(command("estimate", "--json", *job, "--world_size", ranks).stdout)["memory_gib"]["optimizer"] * 2**30
        for ranks in (1, 4)
    )
    factors = 7 * 2 * 64 * 64 * 4
    assert sharded == pytest.approx(factors + (alone - factors) / 4)


BFLOAT16_STATE_RULE = """
from torchtitan import register_optimizer
from torchtitan.optim.rules.muon import Muon


class Momentum(Muon):
    def update(self, weight, gradient, state, group):
        weight.sub_(state["momentum_buffer"].lerp_(gradient, 0.1), alpha=group["lr"])


register_optimizer("Momentum", Momentum)
"""


def test_a_custom_rule_with_bfloat16_state_is_estimated(tmp_path):
    (tmp_path / "rule.py").write_text(BFLOAT16_STATE_RULE)
    flags = ["--experimental.custom_import", tmp_path / "rule.py", "--optimizer.name", "Momentum"]
    result = command("estimate", *flags, "--optimizer.state_dtype", "bfloat16", "--model.n_layers", 1)
    assert result.returncode == 0, result.stderr


def test_the_search_tries_what_saves_memory_and_marks_what_changes_the_numbers(estimate):
    job = ["--job.config_file", "llama3_8b", "--training.global_batch_size", 1]
    best, offloaded = estimate(*job, "--memory_gib", 80)["layouts"]
    assert (
        "early_step_in_backward True --optimizer.state_dtype bfloat16" in best["flags"] and best["changes_the_numbers"]
    )
    assert "enable_cpu_offload True" in offloaded["flags"] and not offloaded["changes_the_numbers"]
    for layout in (best, offloaded):
        assert estimate(*job, *layout["flags"].split())["peak_memory_gib"] == layout["peak_memory_gib"]
    (roomy,) = estimate(*job[:3], 4, "--memory_gib", 125)["layouts"][-1:]
    assert "local_batch_size 4 " in roomy["flags"] and roomy["flags"].endswith("early_step_in_backward True")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("llama3_8b --world_size 8", "accumulation keeps every gradient. training.local_batch_size = 16 would"),
        ("llama3_1b_1gpu --training.global_batch_size 2", "--activation_checkpoint.mode full would change that"),
        ("llama3_8b_1gpu", None),
    ],
)
def test_where_stepping_in_backward_saves_nothing_the_estimate_says_why(estimate, flags, reason):
    said = estimate("--job.config_file", *flags.split())["early_step_saves_little_because"]
    assert reason in said if reason else said is None


def test_the_duration_and_the_ranking_give_a_layout_the_same_step_time(estimate):
    job = ["--world_size", 8, "--job.config_file", "llama3_8b", "--memory_gib", 80]
    tensor, offload = "--parallelism.tensor_parallel_degree=2", "--training.enable_cpu_offload"
    fastest_first = [[], [tensor], [tensor, offload, "--optimizer.early_step_in_backward"], [tensor, offload]]
    figures = [estimate(*job, *flags) for flags in fastest_first]
    seconds = [each["step_seconds"] for each in figures]
    assert seconds == sorted(set(seconds)) == [each["own_layout"]["modelled_step_seconds"] for each in figures]
    shard_bytes, passes = 4 * 8_030_261_248 / 8, 32
    assert figures[-1]["traffic_gib_per_step"]["offload"] == pytest.approx(3 * shard_bytes * passes / 2**30)
    assert figures[-1]["step_seconds_by_part"]["host"] == pytest.approx((3 * (passes - 1) + 8) * shard_bytes / 25e9)


@pytest.mark.parametrize(
    ("flags", "tokens_a_second"),
    [
        ("1B --model.tie_embeddings false --training.seq_len 4096 --training.local_batch_size 2", 57_012),
        ("8B --training.seq_len 8192 --training.local_batch_size 1 --activation_checkpoint.mode full", 7_749),
    ],
)
def test_the_default_mfu_gives_about_the_throughput_measured_on_an_h200(estimate, flags, tokens_a_second):
    seconds = estimate("--compile.enable", "--model.flavor", *flags.split())["step_seconds"]
    assert 8192 / seconds == pytest.approx(tokens_a_second, rel=0.15)


@pytest.mark.full
def test_listed_layouts_are_flags_that_fit(estimate):
    job = ["--world_size", 64, "--job.config_file", ROOT / "train_configs/llama3_70b.toml"]
    layouts = estimate(*job, "--memory_gib", 80)["layouts"]
    assert len(layouts) == 5 and layouts == sorted(layouts, key=lambda layout: layout["modelled_step_seconds"])
    for layout in layouts:
        figures = estimate(*job, *layout["flags"].split())
        assert figures["peak_memory_gib"] == layout["peak_memory_gib"] <= 72
        assert figures["step_seconds"] == layout["modelled_step_seconds"]
    own = layouts[-1]
    assert [layout["is_own"] for layout in layouts] == [False] * 4 + [True] and own["place"] > 5
    assert own["modelled_step_seconds"] == estimate(*job)["step_seconds"]
    best = estimate(*job, *layouts[0]["flags"].split(), "--memory_gib", 80)["layouts"][0]
    assert best["is_own"] and best["modelled_step_seconds"] == layouts[0]["modelled_step_seconds"]
    too_small = estimate(*job, "--memory_gib", 0.5)
    assert (too_small["layouts"], too_small["own_layout"]) == ([], own | {"place": None})
    text = command("estimate", *job, "--memory_gib", 80).stdout
    assert "The ranking is a model" in text and re.search(rf"  {own['place']}\. .* \(your layout\)", text)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_is_estimated_to_fit_80_gb(estimate, name):
    figures = estimate("--world_size", SHIPPED[name], "--job.config_file", ROOT / f"train_configs/{name}.toml")
    assert figures["peak_memory_gib"] < 0.9 * 80e9 / 2**30


def dry_run(flags, ranks, rank=0):
    """The model's size over the rank's share of it, and the rank's peak in GiB."""
    environment = {"NGPU": str(ranks), "RANK": str(rank)}
    result = command("launch", "--comm.mode", "fake_backend", *flags, environment=environment, timeout=800)
    assert (result.returncode, result.stderr) == (0, "")
    own, whole = re.search(r"passed: this rank stepped ([\d,]+) of ([\d,]+)", result.stdout).groups()
    peak = re.search(r"Peak memory: (\S+) GiB", result.stdout)[1]
    return int(whole.replace(",", "")) / int(own.replace(",", "")), float(peak)


@pytest.mark.parametrize("name", full(*SHIPPED))
def test_a_shipped_config_passes_the_dry_run(estimate, name):
    flags = ["--job.config_file", ROOT / f"train_configs/{name}.toml"]
    shares, peak = dry_run(flags, SHIPPED[name])
    estimated = estimate(*flags, "--world_size", SHIPPED[name], "--compile.enable", "false")["peak_memory_gib"]
    print(f"dry run {peak}, estimate {estimated:.2f}")
    assert shares == pytest.approx(SHIPPED[name], rel=0.01)
    assert peak == pytest.approx(estimated, rel=0.1)


@pytest.mark.parametrize(
    ("scenario", "rank"),
    [
        ("pp=2 fsdp=2 tp=2 cp=2 tied early masked", 13),
        *full_rows(("pp=2 ZBVZeroBubble offload early", 0)),
    ],
)
def test_the_dry_run_simulates_any_rank_of_any_layout(jobs, scenario, rank):
    changes, ranks = settings_of(scenario)
    values = jobs.values(changes)
    assert ranks / 2 < dry_run(as_flags(values), ranks, rank)[0] < ranks * 2
    assert not any(values["job.dump_folder"].iterdir())
