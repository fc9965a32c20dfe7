"""The examples gemma3, lora and speedrun: against independent references on one rank, and then in other layouts."""

import itertools
import json
import math
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integration.test_hugging_face import start_from, their_loss
from tests.support import reference, tokenizers
from tests.support.jobs import as_flags, read_metrics
from tests.support.scenarios import full, full_rows, settings_of
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.tokenizers.tiktoken import byte_tokenizer

# The examples are imported only in other processes, because they add to the registry of models.
EXAMPLES = "examples.gemma3,examples.speedrun,examples.lora"
STEPS, LEARNING_RATE, MAX_NORM = 12, 1e-3, 0.5
TRAINING = {
    "experimental.custom_import": EXAMPLES,
    "training.steps": STEPS,
    "training.max_norm": MAX_NORM,
    "training.global_batch_size": 4,
    "training.local_batch_size": 4,
    "optimizer.lr": LEARNING_RATE,
    "lr_scheduler.warmup_steps": 0,
    "lr_scheduler.min_lr_factor": 1.0,
    "lr_scheduler.total_steps": STEPS,
    "checkpoint.enable": True,
    "checkpoint.interval": 4,
}
SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"intermediate_size": 67, "vocab_size": 259, "initializer_range": 0.1}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 5, "query_pre_attn_scalar": 24}
BASES = {
    "gemma3": GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "final_logit_softcapping": 2.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "gemma3-in-old-keys": GEMMA,
    "llama3": {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3"},
}
# The keys of Google's folders, which transformers 4 wrote.
OLD_GEMMA_KEYS = {"sliding_window_pattern": 2, "rope_theta": 3000.0, "rope_local_base_freq": 50.0, "rope_scaling": None}
LORA_RANK, LORA_ALPHA = 3, 12
LORA = {"model.lora_rank": LORA_RANK, "model.lora_alpha": LORA_ALPHA, "checkpoint.initialize_missing": ["*.lora_*"]}
PROJECTIONS = {f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"}
PROJECTIONS |= {
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
LOGIT_CAP = 0.2  # low enough to matter within a few steps
SPEEDRUN = {"model.name": "speedrun", "model.dim": 64, "model.n_layers": 3, "model.n_heads": 4, "model.n_kv_heads": 2}
SPEEDRUN |= {"model.ffn_hidden_dim": 67, "model.vocab_size": 259, "model.logit_cap": LOGIT_CAP}
NO_SIZES = {key: None for key, value in start_from("").items() if value is None}
MODELS = ("gemma3", "qwen2_lora", "speedrun")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A function that returns the folder of a tiny model that transformers made."""

    @cache
    def folder_of(name):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | BASES[name]))
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases
                weight.detach().add_(0.3 * torch.randn_like(weight))
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        for file, content in byte_tokenizer().hugging_face_files().items():
            (folder / file).write_bytes(content)
        if name == "gemma3-in-old-keys":
            config = json.loads((folder / "config.json").read_text())
            del config["rope_parameters"], config["layer_types"]
            (folder / "config.json").write_text(json.dumps(config | OLD_GEMMA_KEYS))
        return folder

    return folder_of


def settings_for(base, model):
    if model == "speedrun":
        return SPEEDRUN
    loading = {key: value for key, value in start_from(base(model.removesuffix("_lora"))).items() if value is not None}
    return loading | {"model.name": model.partition("-")[0]} | (LORA if model.endswith("_lora") else {})


@pytest.fixture(scope="module")
def on_one_rank(cpu_jobs, base):
    @cache
    def job_of(model):
        export = {"checkpoint.last_save_in_hf": model != "speedrun"}
        return cpu_jobs.run(NO_SIZES | TRAINING | settings_for(base, model) | export)

    return job_of


def assert_follows_a_plain_loop(job, logits_of, weights):
    """Trains `weights` in place, on the job's batches. Returns the optimizer."""
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    losses, norms = [], []
    for inputs, labels in job.batches:
        loss = F.cross_entropy(logits_of(inputs).flatten(0, 1), labels.flatten())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    print(
        f"the losses differ by at most {max(abs(a - b) for a, b in zip(losses, job.column('loss'), strict=True)):.1e}"
    )
    assert len(losses) == STEPS and any(job.column("clipped"))
    assert job.column("loss") == pytest.approx(losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    return optimizer


def assert_exports_as(job, theirs):
    exported, report = AutoModelForCausalLM.from_pretrained(job.dump / "checkpoint/step-12", output_loading_info=True)
    assert type(exported) is type(theirs) and not any(report.values())
    tokens = job.batches[0][0]
    print(f"the logits differ by at most {(exported(tokens).logits - theirs(tokens).logits).abs().max():.1e}")
    torch.testing.assert_close(exported(tokens).logits, theirs(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", *full("gemma3-in-old-keys")])
def test_gemma3_trains_and_exports_as_in_transformers(on_one_rank, base, name):
    job, theirs = on_one_rank(name), AutoModelForCausalLM.from_pretrained(base(name))
    assert_follows_a_plain_loop(job, lambda tokens: theirs(tokens).logits, list(theirs.parameters()))
    assert_exports_as(job, theirs)


@pytest.mark.full
@pytest.mark.parametrize("window", [6, 0])
def test_gemma3_from_scratch_exports(jobs, window):
    settings = TRAINING | {"model.name": "gemma3", "model.sliding_window": window, "model.full_attention_layers": ["1"]}
    settings |= {"optimizer.lr": 0.02, "checkpoint.last_save_in_hf": True}
    first = jobs.run(settings | {"training.steps": 5})
    following = jobs.run(settings | {"training.steps": 6, "job.dump_folder": first.dump})
    loss = their_loss(AutoModelForCausalLM.from_pretrained(first.dump / "checkpoint/step-5"), following.batches[0])
    assert following.column("loss") == pytest.approx([loss], rel=0, abs=1e-5)


class LowRankUpdate(torch.nn.Module):
    def __init__(self, a, rows):
        super().__init__()
        self.a = torch.nn.Parameter(a.clone())
        self.b = torch.nn.Parameter(torch.zeros(rows, LORA_RANK))

    def forward(self, weight):
        return weight + LORA_ALPHA / LORA_RANK * self.b @ self.a


@pytest.mark.parametrize("family", ["qwen2", *full("llama3", "mistral", "qwen3", "gemma3")])
def test_lora_trains_only_adapters_and_exports_them_merged(on_one_rank, base, family):
    job, theirs = on_one_rank(f"{family}_lora"), AutoModelForCausalLM.from_pretrained(base(family))
    theirs.requires_grad_(False)
    initial, adapters = job.whole("initial"), set()
    for layer, (name, hf_name) in itertools.product(range(3), PROJECTIONS.items()):
        linear = theirs.get_submodule(f"model.layers.{layer}.{hf_name}")
        update = LowRankUpdate(initial[f"layers.{layer}.{name}.lora_a"], linear.out_features)
        parametrize.register_parametrization(linear, "weight", update)
        adapters |= {f"layers.{layer}.{name}.lora_{factor}" for factor in "ab"}
    assert job.whole("exp_avg").keys() == adapters

    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    assert_follows_a_plain_loop(job, lambda tokens: theirs(tokens).logits, trained)
    assert_exports_as(job, theirs)


@pytest.mark.full
def test_lora_starts_from_a_checkpoint_of_its_base_family_with_chosen_targets(jobs):
    settings = TRAINING | {"training.steps": 2}
    pretrained = jobs.run(settings)
    settings |= {"checkpoint.initial_load_path": pretrained.dump / "checkpoint/step-2"}
    lora = settings | LORA | {"model.name": "llama3_lora"}
    plain, adapted = jobs.run(settings), jobs.run(lora | {"model.lora_targets": ["wq", "w2"]})
    assert adapted.column("loss")[0] == pytest.approx(plain.column("loss")[0], rel=0, abs=1e-6)
    assert {name.split(".")[-2] for name in adapted.whole("exp_avg")} == {"wq", "w2"}
    refused = jobs.run(lora | {"model.lora_targets": ["q_proj"]}, status=2)
    assert "model.lora_targets takes w1, w2, w3, wk, wo, wq, wv, not 'q_proj'" in refused.output


@pytest.mark.full
def test_lora_on_smollm2(jobs, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    (tmp_path / "text.txt").write_text(tokenizers.TEXT[:6000].upper())
    settings = start_from(name) | TRAINING | LORA | {"model.name": "llama3_lora", "model.lora_rank": 8}
    settings |= {"training.dataset_path": tmp_path / "text.txt", "training.seq_len": 32, "training.steps": 5}
    job = jobs.run(settings | {"checkpoint.interval": 4})
    exported = jobs.command("export", job.dump / "checkpoint/step-4", tmp_path / "out", "--custom_import", EXAMPLES)
    assert exported.returncode == 0, exported.stderr

    theirs, merged = (AutoModelForCausalLM.from_pretrained(at, dtype=torch.float32) for at in (name, tmp_path / "out"))
    first, *_, last = job.column("loss")
    expected = their_loss(theirs, job.batches[0]), their_loss(merged, job.batches[-1])
    untrained = their_loss(theirs, job.batches[-1])
    print(f"first and last loss {first:.6f}, {last:.6f}; transformers {expected}, and without adapters {untrained}")
    assert (first, last) == pytest.approx(expected, rel=0, abs=1e-4)
    assert last < untrained - 0.05
    moments = saved_moments(job.dump, 4)
    assert len(moments) == 30 * 7 * 2 and all(".lora_" in key for key in moments)


def speedrun_logits(weights, tokens):
    def norm(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    def by_head(x):  # [batch, 4, seq, 16], in which two heads share each of the keys and values
        x = x.unflatten(-1, (-1, 16)).transpose(1, 2)
        return x.repeat_interleave(4 // x.shape[1], dim=1)

    def rotate(x):
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], dim=-1)

    length = tokens.shape[1]
    angles = reference.rope_angles(length, 16, theta=10_000, scaling=1)
    x = embedded = norm(weights["tok_embeddings.weight"][tokens])
    for layer in range(3):
        own = {name.split(".")[-2]: weight for name, weight in weights.items() if name.startswith(f"layers.{layer}.")}
        x = own["residual_scale"] * x + own["shortcut_scale"] * embedded
        gate = 2 * torch.sigmoid(norm(x) @ own["value_gate"].T).repeat_interleave(16, dim=-1)
        values = by_head(norm(x) @ own["wv"].T + gate * own["value_embeddings"][tokens])
        queries, keys = (rotate(norm(by_head(norm(x) @ own[name].T))) for name in ("wq", "wk"))
        scores = 2 * queries @ keys.mT / 16**0.5 + torch.full((length, length), -math.inf).triu(1)
        x = x + (scores.softmax(-1) @ values).transpose(1, 2).flatten(2) @ own["wo"].T
        x = x + (norm(x) @ own["up"].T).clamp(min=0).square() @ own["down"].T
    return LOGIT_CAP * torch.tanh((norm(x) * weights["norm.weight"]) @ weights["output.weight"].T / LOGIT_CAP)


def test_speedrun_follows_its_formulas(on_one_rank):
    job = on_one_rank("speedrun")
    weights = {name: weight.clone().requires_grad_() for name, weight in job.whole("initial").items()}
    optimizer = assert_follows_a_plain_loop(job, partial(speedrun_logits, weights), list(weights.values()))
    # Most of the first gradients are zero, and the loss hardly depends on the scale of the later ones.
    moments = {name: optimizer.state[weight]["exp_avg"] for name, weight in weights.items()}
    assert_close_by_norm(job.whole("exp_avg"), moments, 1e-3)


def saved_moments(dump, step):
    """AdamW's first moments, which are averages of the clipped gradients."""
    saved = CheckpointReader(dump / f"checkpoint/step-{step}")
    return saved.read({key: saved.empty_like(key) for key in saved.entries if key.endswith(".exp_avg")})


def assert_close_by_norm(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() < tolerance * tensor.norm(), name


def run_each_model(jobs, base, scenarios):
    """Trains each model for 4 steps, which it divides between the scenarios. All of that takes one launch."""
    dumps, legs = {model: jobs.new_folder("dump") for model in MODELS}, []
    for model, (number, scenario) in itertools.product(MODELS, enumerate(scenarios, 1)):
        layout, ranks = settings_of(scenario)
        layout["training.local_batch_size"] = 2 if "fsdp=2" in scenario else 4
        if "pp=2" in scenario:
            layout["parallelism.pipeline_parallel_microbatch_size"] = layout["training.local_batch_size"] // 2
        place = {"job.dump_folder": dumps[model], "training.steps": 4 * number // len(scenarios)}
        legs.append(settings_for(base, model) | layout | place)
    jobs.run(NO_SIZES | TRAINING, ranks, legs=legs)
    return dumps


def assert_same_run(dump, single, loss_tolerance, tolerance):
    lines = read_metrics(dump)
    assert [line["loss"] for line in lines] == pytest.approx(single.column("loss")[:4], rel=0, abs=loss_tolerance)
    assert [line["grad_norm"] for line in lines] == pytest.approx(single.column("grad_norm")[:4], rel=tolerance)
    assert_close_by_norm(saved_moments(dump, 4), saved_moments(single.dump, 4), tolerance)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("pp=2 ZBVZeroBubble", "tp=2 early"),
        *full_rows(
            ("fsdp=2 tp=2", "pp=2 ZBVZeroBubble cp=2 early"),
            ("cp=2 tp=2 ac", "pp=2 ZBVZeroBubble fsdp=2 early"),
            ("early", "compile"),
        ),
    ],
)
def test_each_example_gives_the_same_run_through_a_resume_in_another_layout(jobs, base, on_one_rank, before, after):
    for model, dump in run_each_model(jobs, base, [before, after]).items():
        assert_same_run(dump, on_one_rank(model), 1e-5, 1e-3)


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS)
def test_each_example_generates_and_is_estimated(cpu_jobs, on_one_rank, model):
    job = on_one_rank(model)
    prompt = ("--prompt", "Once upon a time", "--max_new_tokens", 8)
    generated = cpu_jobs.command("generate", job.dump / "checkpoint/step-4", *prompt, "--custom_import", EXAMPLES)
    assert generated.returncode == 0 and generated.stdout.startswith("Once upon a time"), generated.stderr
    estimated = cpu_jobs.command("estimate", *as_flags(job.values))
    assert estimated.returncode == 0, estimated.stderr
    assert ("Frozen" in estimated.stdout) == model.endswith("_lora")


@pytest.mark.full
def test_each_example_trains_on_a_gpu(cuda_jobs, base, on_one_rank):
    for model, dump in run_each_model(cuda_jobs, base, ["single", "early"]).items():
        assert_same_run(dump, on_one_rank(model), 1e-5, 1e-3)
    for model, dump in run_each_model(cuda_jobs, base, ["bf16 early"]).items():
        losses = [line["loss"] for line in read_metrics(dump)]
        assert losses == pytest.approx(on_one_rank(model).column("loss")[:4], rel=0, abs=2.4e-2)
