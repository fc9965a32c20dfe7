"""DeepSeek-V3 against that of transformers in a plain loop, which also updates the routing bias."""

import itertools
import math
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integration.test_families import SIZES, TRAINING, from_pretrained, load_with_ours, logits_by_document
from tests.integration.test_hugging_face import start_from
from tests.support.jobs import command, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import TOLERANCES, full, full_rows, run_scenario, settings_of
from torchtitan.models.generation import Sampling, generate
from torchtitan.tokenizers.tiktoken import byte_tokenizer

ATTENTION = {"kv_lora_rank": 13, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 16}
EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 18, "first_k_dense_replace": 1}
COMMON = SIZES | ATTENTION | EXPERTS | {"num_key_value_heads": 4, "rms_norm_eps": 1e-3}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 1}
MODELS = {
    "low-rank": {"q_lora_rank": 11, "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "rope_scaling": YARN},
    "full-rank": {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_scaling": YARN},
    "plain": {"q_lora_rank": None, "n_group": 3, "topk_group": 1, "n_shared_experts": 0, "rope_interleave": False},
}
RATE = 0.01  # large enough that each step's update changes the next step's routing
# The full-rank model has gradients near the usual eps, where Adam turns a rounding error into a whole step.
# That shows in the logits, and later sends tokens to other experts.
LARGER_EPS = {"optimizer.eps": 1e-5}
STEPS = TRAINING["training.steps"]
# One step is replayed after the experts have stepped, and one is skipped.
SPIKES = (Spike(3, "tok_embeddings.weight", 100), Spike(5, "tok_embeddings.weight", math.nan))
FROM_SCRATCH = {"model.name": "deepseek_v3", "model.n_layers": 2, "model.n_kv_heads": None, "training.steps": 4}
FROM_SCRATCH |= {"model.expert_hidden_dim": 16, "model.q_lora_rank": 32, "model.n_group": 4, "model.topk_group": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def folder_of(name):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **COMMON | MODELS[name]))
        for key, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.add_((0.1 if "bias" in key else 0.3) * torch.randn_like(tensor))
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        for file, content in byte_tokenizer().hugging_face_files().items():
            (folder / file).write_bytes(content)
        return folder

    return folder_of


def settings_for(folder, scenario, rate=RATE):
    rows = 2 if "fsdp=2" in scenario or "ddp=2" in scenario or "accumulate" in scenario else 4
    batch = {"training.local_batch_size": rows, "parallelism.pipeline_parallel_microbatch_size": rows // 2}
    return start_from(folder) | TRAINING | batch | {"model.router_bias_rate": rate}


def their_training(folder, batches, values, spikes=()):
    model = from_pretrained(folder)
    run = SimpleNamespace(model=model, losses=[], norms=[], gradients=None)
    routers, choices = [layer.mlp.gate for layer in model.model.layers[1:]], defaultdict(list)
    for router in routers:
        router.register_forward_hook(lambda router, inputs, output: choices[router].append(output[2].flatten()))
    options = {"betas": (0.9, 0.95), "eps": values.get("optimizer.eps", 1e-8), "weight_decay": 0.1}
    optimizer = torch.optim.AdamW(model.parameters(), values["optimizer.lr"], **options)
    for step, (inputs, labels) in enumerate(batches, 1):
        choices.clear()
        model.zero_grad()
        logits = logits_by_document(model, inputs) if values.get("training.mask_documents") else model(inputs).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        run.gradients = run.gradients or sorted_gradients(model)
        model.model.embed_tokens.weight.grad *= math.prod(spike.factor for spike in spikes if spike.step == step)
        run.losses.append(loss.item())
        run.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), values["training.max_norm"]).item())
        if math.isfinite(run.norms[-1]):
            optimizer.step()
            for router in routers:
                counts = torch.cat(choices[router]).bincount(minlength=len(router.weight)).float()
                router.e_score_correction_bias += values["model.router_bias_rate"] * (counts.mean() - counts).sign()
    return run


def sorted_gradients(model):
    """Sorted, a gradient can be compared without our own mapping of names and channels."""
    unfused = (w.grad.chunk(1 + ("gate_up" in name), dim=w.ndim - 2) for name, w in model.named_parameters())
    return in_order(gradient for gradient in itertools.chain(*unfused) if gradient.numel())


def in_order(gradients):
    return sorted((gradient.flatten().sort().values for gradient in gradients), key=torch.norm)


def biases(state):
    return torch.stack([state[name] for name in sorted(state) if name.endswith("_bias")])


def assert_follows_transformers(job, folder, spikes=()):
    theirs = their_training(folder, job.batches, job.values, spikes)
    assert len(theirs.losses) == STEPS and any(job.column("clipped"))
    assert job.column("loss") == pytest.approx(theirs.losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(theirs.norms, rel=1e-3, nan_ok=True)
    torch.testing.assert_close(in_order(job.whole("gradients").values()), theirs.gradients, rtol=0, atol=2e-6)
    step = job.dump / f"checkpoint/step-{STEPS}"
    exported = biases(load_file(step / "model.safetensors"))
    torch.testing.assert_close(exported, biases(theirs.model.state_dict()), rtol=0, atol=1e-6)
    return step, theirs.model


@pytest.mark.parametrize("name", ["full-rank", *full("low-rank", "plain")])
def test_it_trains_exports_and_generates_as_in_transformers(jobs, base, name):
    job = run_scenario(jobs, "", settings_for(base(name), "", rate=0) | LARGER_EPS)
    step, theirs = assert_follows_transformers(job, base(name))
    tokens, exported, ours = job.batches[0][0], from_pretrained(step), load_with_ours(step)
    torch.testing.assert_close(exported(tokens).logits, ours(tokens), rtol=0, atol=1e-4)
    torch.testing.assert_close(exported(tokens).logits, theirs(tokens).logits, rtol=0, atol=1e-4)
    expected = exported.generate(
        tokens[:1, :5], min_new_tokens=0, max_new_tokens=20, do_sample=False, eos_token_id=None
    )
    stream = generate(ours, tokens[0, :5].tolist(), Sampling(temperature=0))
    assert list(itertools.islice(stream, 20)) == expected[0, 5:].tolist()


LAYOUTS = ("single", "fsdp=2", "tp=2", "cp=2", "pp=2 ZBVZeroBubble")
SLOW = [
    *(("low-rank", layout + mode) for layout in LAYOUTS for mode in ("", " early")),
    *(("full-rank", scenario) for scenario in ("tp=2 ac early", "cp=2 alltoall ep=2 masked", "fsdp=2 tp=2 ep=4 ac-op")),
    *(("low-rank", scenario) for scenario in ("tp=2 compile ac early", "cp=2 flex masked", "fsdp=2 offload early")),
    *(("low-rank", scenario) for scenario in ("pp=2 ZBVZeroBubble tp=2 ep=2 early", "ddp=2", "accumulate early")),
    ("plain", "tp=2"),
]


@pytest.mark.parametrize(("name", "scenario"), [("low-rank", "tp=2 ep=2"), *full_rows(*SLOW)])
def test_every_layout_follows_transformers_with_bias_updates(jobs, base, name, scenario):
    settings = settings_for(base(name), scenario) | (LARGER_EPS if name == "full-rank" else {})
    job = run_scenario(jobs, scenario, settings, spikes=SPIKES)
    assert job.column("skipped")[4]
    assert_follows_transformers(job, base(name), SPIKES)


@pytest.mark.full
def test_a_run_resumes_in_other_layouts_with_its_bias_which_validation_leaves_alone(jobs, base):
    shared = {"job.dump_folder": jobs.new_folder("dump"), "validation.enable": True, "validation.freq": 1}
    shared |= {"validation.dataset_path": jobs.tokens, "validation.steps": 1, "lr_scheduler.total_steps": STEPS}
    losses, batches = [], []
    for leg, scenario in enumerate(("fsdp=2 ep=2 early", "pp=2 ZBVZeroBubble", "tp=2", "cp=2 early"), 1):
        settings = settings_for(base("low-rank"), scenario) | shared | {"training.steps": 3 * leg}
        job = run_scenario(jobs, scenario, settings)
        losses += job.column("loss")
        batches += job.batches
    theirs = their_training(base("low-rank"), batches, job.values)
    assert len(losses) == STEPS and losses == pytest.approx(theirs.losses, rel=0, abs=1e-4)
    exported = biases(load_file(job.dump / f"checkpoint/step-{STEPS}/model.safetensors"))
    torch.testing.assert_close(exported, biases(theirs.model.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("scenario", full("fsdp=2 tp=2 ep=4 early", "pp=2 ZBVZeroBubble"))
def test_muon_and_the_balancing_loss_give_the_same_run_in_another_layout(jobs, scenario):
    settings = FROM_SCRATCH | {"optimizer.name": "Muon", "model.balance_loss": 0.05, "model.router_bias_rate": RATE}
    alone, divided = (run_scenario(jobs, words, settings) for words in ("single", scenario))
    assert divided.column("loss") == pytest.approx(alone.column("loss"), rel=0, abs=1e-4)
    torch.testing.assert_close(divided.whole("gradients"), alone.whole("gradients"), rtol=0, atol=1e-6)
    torch.testing.assert_close(divided.whole("weights"), alone.whole("weights"), rtol=0, atol=1e-4)
    adam_weights = {name for name in divided.whole("exp_avg") if name.startswith("layers.") and "norm" not in name}
    assert adam_weights == {"layers.1.moe.router.weight"}


def test_the_bias_stays_in_float32_in_training_and_in_the_export(jobs):
    settings = FROM_SCRATCH | {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True, "training.steps": 2}
    job = run_scenario(jobs, "bf16-weights", settings | {"checkpoint.export_dtype": "bfloat16"})
    step = job.dump / "checkpoint/step-2"
    bias = biases(load_file(step / "model.safetensors"))
    assert bias.any() and torch.isin(bias.abs(), torch.tensor([0, 0.001, 0.002])).all()
    tokens, theirs = job.batches[0][0], AutoModelForCausalLM.from_pretrained(step, dtype=torch.float32)
    (step / "manifest.json").unlink()  # so that we read the exported files too
    torch.testing.assert_close(theirs(tokens).logits, load_with_ours(step)(tokens), rtol=0, atol=1e-4)


def test_fused_experts_load_and_the_multi_token_prediction_layer_is_left_out(base, tmp_path, logged):
    from_pretrained(base("low-rank")).save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("gate_up_proj" in name for name in tensors)
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(48, 96)}, tmp_path / "model.safetensors")
    fused, separate = (load_with_ours(path).state_dict() for path in (tmp_path, base("low-rank")))
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)
    assert "model.layers.3.eh_proj.weight" in logged()


@pytest.mark.parametrize("scenario", ["single", *full("bf16 ac early", "masked", "offload early")])
def test_the_gpu_path_matches_the_cpu(cpu_jobs, cuda_jobs, scenario):
    settings = settings_of(scenario)[0] | FROM_SCRATCH | {"checkpoint.enable": True, "lr_scheduler.total_steps": 4}
    expected, job = cpu_jobs.run(settings), cuda_jobs.run(settings, legs=({"training.steps": 2}, {}))
    assert "on CPU" not in job.output and "step-2" in job.output
    tolerance = TOLERANCES["bf16" if "bf16" in scenario else "float32"][0]
    assert job.column("loss") == pytest.approx(expected.column("loss"), rel=0, abs=tolerance)
    result = cuda_jobs.command("generate", job.dump / "checkpoint/step-4", "--prompt", "a", "--max_new_tokens", 3)
    assert result.returncode == 0, result.stderr


@pytest.mark.full
def test_the_bias_alone_balances_the_shipped_cpu_config(tmp_path):
    """A short run on the built-in text, at a higher rate. docs/benchmarks.md has the whole run, on Shakespeare."""

    def imbalance(rate):
        flags = ["--job.config_file=shakespeare_deepseek", "--training.dataset=builtin", "--training.dataset_path=None"]
        flags += ["--training.steps=200", "--model.n_layers=2", "--metrics.log_freq=10", "--validation.no-enable"]
        flags += [f"--model.router_bias_rate={rate}"]
        result = command("train", *flags, f"--job.dump_folder={tmp_path / str(rate)}")
        assert result.returncode == 0, result.stderr
        return sum(line["expert_imbalance"] for line in read_metrics(tmp_path / str(rate))[-5:]) / 5

    assert imbalance(0.01) < min(1.5, imbalance(0))
