"""Each family against transformers: training in several layouts, the export, and generation."""

import itertools
import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integration.test_hugging_face import CPU, start_from, their_loss
from tests.support.jobs import END_TOKEN
from tests.support.scenarios import full, run_scenario
from torchtitan.cli import export
from torchtitan.models.generation import Sampling, generate
from torchtitan.tokenizers.tiktoken import byte_tokenizer
from torchtitan.tools.saved_model import load_model, resolve_saved_model

SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 67, "vocab_size": 259, "initializer_range": 0.1}
SIZES |= {"bos_token_id": None, "eos_token_id": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
FAMILIES = {
    "llama3": {"model_type": "llama", "head_dim": 16},
    "mistral": {"model_type": "mistral", "head_dim": 16, "sliding_window": 7},
    "qwen2": {"model_type": "qwen2", "hidden_size": 64, "max_window_layers": 1, **WINDOW},
    "qwen3": {"model_type": "qwen3", "head_dim": 20, "tie_word_embeddings": True, **WINDOW}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "qwen3_yarn": {"model_type": "qwen3", "head_dim": 20}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3_moe": {"model_type": "qwen3_moe", "head_dim": 20, "mlp_only_layers": [1], **WINDOW}
    | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 18, "norm_topk_prob": False},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 12, "intermediate_size": 19, "sliding_window": 7}
    | {"head_dim": 16},
}
SPARSE = ("qwen3_moe", "mixtral")
OWN_MODELS = "tests.support.own_models"
STEPS, LEARNING_RATE, MAX_NORM = 12, 1e-3, 1.8
TRAINING = {"training.steps": STEPS, "optimizer.lr": LEARNING_RATE, "training.max_norm": MAX_NORM}
TRAINING |= {"lr_scheduler.warmup_steps": 0, "lr_scheduler.min_lr_factor": 1.0, "training.global_batch_size": 4}
TRAINING |= {"checkpoint.last_save_in_hf": True, "parallelism.pipeline_parallel_microbatch_size": 2}

DEFAULT = [
    ("llama3", "early"),
    ("mistral", "cp=2 masked"),
    ("qwen2", "early"),
    ("qwen3", "pp=2 tp=2 early"),
    ("qwen3_moe", "fsdp=2 ep=2 early"),
    ("mixtral", ""),
]
LAYOUTS = ("", "early", "pp=2 tp=2", "pp=2 tp=2 early", "cp=2", "cp=2 early")
FULL = [
    *itertools.product(("mistral", "qwen2", "qwen3"), LAYOUTS),
    ("llama3", "pp=2 tp=2"),
    ("llama3", "cp=2"),
    ("qwen2", "cp=2 alltoall early"),
    ("qwen2", "pp=2 ZBVZeroBubble"),
    ("qwen2", "fsdp=2 ac-op masked"),
    ("qwen3", "fsdp=2 tp=2 compile early"),
    ("qwen3_yarn", ""),
    ("qwen3_yarn", "cp=2 early"),
    ("qwen3_moe", ""),
    ("mixtral", "pp=2 tp=2 ep=2 early"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def folder_of(family):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | FAMILIES[family]))
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases
                weight.detach().add_(0.3 * torch.randn_like(weight))
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        for name, content in byte_tokenizer().hugging_face_files().items():
            (folder / name).write_bytes(content)
        return folder

    return folder_of


def from_pretrained(folder):
    """The grouped GEMMs of transformers do not accept the odd widths that these tests use."""
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def load_with_ours(folder):
    return load_model(resolve_saved_model(str(folder)), CPU, torch.float32)


def logits_by_document(model, rows):
    """Runs each document separately. RoPE depends only on distances, so the starting position does not matter."""
    documents = (row.tensor_split((row[:-1] == END_TOKEN).nonzero().flatten() + 1) for row in rows)
    return torch.stack([torch.cat([model(document[None]).logits[0] for document in row]) for row in documents])


def their_steps(model, job):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    for inputs, labels in job.batches:
        is_masked = job.values.get("training.mask_documents")
        logits = logits_by_document(model, inputs) if is_masked else model(inputs).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        unfused = (w.grad.chunk(1 + ("gate_up" in name), dim=w.ndim - 2) for name, w in model.named_parameters())
        gradients = [gradient.flatten().sort().values for gradient in itertools.chain(*unfused)]
        yield loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item(), gradients
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("family", "scenario"),
    [*DEFAULT, *(pytest.param(*case, marks=pytest.mark.full) for case in FULL if case not in DEFAULT)],
)
def test_a_family_trains_exports_and_generates_as_in_transformers(jobs, base, family, scenario):
    rows = 2 if "fsdp" in scenario else 4
    settings = start_from(base(family)) | TRAINING | {"training.local_batch_size": rows}
    job = run_scenario(jobs, scenario, settings | {"model.balance_loss": 0 if family in SPARSE else None})
    theirs = from_pretrained(base(family))
    losses, norms, gradients = zip(*their_steps(theirs, job), strict=True)
    assert len(losses) == STEPS and any(job.column("clipped"))
    assert job.column("loss") == pytest.approx(losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    # Sorted, a gradient can be compared without our own mapping of names and channels.
    first = [gradient.flatten().sort().values for gradient in job.whole("gradients").values()]
    torch.testing.assert_close(*(sorted(each, key=torch.norm) for each in (first, gradients[0])), rtol=0, atol=2e-6)

    step, tokens = job.dump / f"checkpoint/step-{STEPS}", job.batches[0][0]
    exported, ours = from_pretrained(step), load_with_ours(step)
    assert type(exported) is type(theirs)
    torch.testing.assert_close(exported(tokens).logits, ours(tokens), rtol=0, atol=1e-4)
    torch.testing.assert_close(exported(tokens).logits, theirs(tokens).logits, rtol=0, atol=1e-3)
    for prompt in (tokens[:1, :2], tokens[:1, :11]):  # shorter and longer than the window
        expected = exported.generate(prompt, min_new_tokens=0, max_new_tokens=20, do_sample=False, eos_token_id=None)
        stream = generate(ours, prompt[0].tolist(), Sampling(temperature=0))
        assert list(itertools.islice(stream, 20)) == expected[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("family", ["qwen3", *full("mistral", "qwen2", *SPARSE)])
def test_a_family_trained_from_scratch_resumes_and_exports(jobs, family):
    settings = {"model.name": family, "model.n_layers": 2, "model.sliding_window": 6, "optimizer.lr": 0.02}
    settings |= {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True, "lr_scheduler.total_steps": 20}
    first = jobs.run(settings | {"training.steps": 5})
    following = jobs.run(settings | {"training.steps": 6, "job.dump_folder": first.dump})
    step = first.dump / "checkpoint/step-5"
    loss = their_loss(from_pretrained(step), following.batches[0])
    assert following.column("loss") == pytest.approx([loss], rel=0, abs=1e-5)
    assert json.loads((step / "config.json").read_text())["rope_scaling"] is None
    assert ("AutoTokenizer loads the run's tokenizer as a Qwen2Tokenizer" in first.output) == (family == "qwen2")


@pytest.mark.parametrize("family", SPARSE)
def test_fused_experts_load_as_separate_ones_do(base, tmp_path, family):
    from_pretrained(base(family)).save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors"))
    fused, separate = (load_with_ours(path).state_dict() for path in (tmp_path, base(family)))
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)


def test_a_subclass_of_llama_exports_while_its_weights_map(jobs, tmp_path):
    settings = {"experimental.custom_import": OWN_MODELS, "model.name": "wider_start", "checkpoint.enable": True}
    job = jobs.run(settings | {"training.steps": 1, "optimizer.lr": 0})
    export.main([str(job.dump / "checkpoint/step-1"), str(tmp_path), "--custom_import", OWN_MODELS])
    loss = their_loss(AutoModelForCausalLM.from_pretrained(tmp_path), job.batches[0])
    assert job.column("loss") == pytest.approx([loss], rel=0, abs=1e-5)
