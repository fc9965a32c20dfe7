"""Import, export and generation, with transformers as the independent reference."""

import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support import tokenizers
from tests.support.jobs import SMALL, command
from tests.support.scenarios import run_scenario
from torchtitan.cli import export, generate
from torchtitan.errors import UserError
from torchtitan.models import generation
from torchtitan.models.registry import read_folder
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tools.saved_model import load_model, resolve_saved_model

CPU = torch.device("cpu")
LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def start_from(folder):
    unset = {name: None for name in SMALL if name.startswith("model.")}
    loading = {"model.flavor": "auto", "model.hf_assets_path": folder, "checkpoint.initial_load_in_hf": True}
    return unset | loading | {"checkpoint.enable": True}


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def their_loss(model, batch):
    with torch.no_grad():
        return F.cross_entropy(model(batch[0]).logits.flatten(0, 1), batch[1].flatten()).item()


@pytest.fixture(scope="module", params=["untied", "tied"])
def tiny(request, tmp_path_factory):
    """Large random weights, so that a wrong RoPE layout changes the logits. They are sharded over several files."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = LlamaConfig(
        **{"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"intermediate_size": 67, "vocab_size": 401, "bos_token_id": 0, "eos_token_id": 0},
        rope_parameters={"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, **LLAMA_3_ROPE},
        max_position_embeddings=65536,
        initializer_range=0.3,
        tie_word_embeddings=request.param == "tied",
    )
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder, max_shard_size="300KB")
    tokenizers.byte_level().save(str(folder / "tokenizer.json"))
    if request.param == "tied":  # some writers list a head that they do not store
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        index["weight_map"]["lm_head.weight"] = index["weight_map"]["model.embed_tokens.weight"]
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, model


def test_logits_and_greedy_generation_match(tiny):
    folder, theirs = tiny
    ours = load_model(resolve_saved_model(str(folder)), CPU, torch.float32)
    tokens = torch.randint(401, (2, 200), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-3)
    expected = theirs.generate(tokens[:1, :5], max_new_tokens=40, do_sample=False)[0, 5:].tolist()
    stream = generation.generate(ours, tokens[0, :5].tolist(), generation.Sampling(temperature=0))
    assert list(itertools.islice(stream, len(expected))) == expected and len(expected) > 10


@pytest.mark.parametrize("scenario", ["fsdp=3", "pp=2 ZBVZeroBubble tp=2"])
def test_import_in_any_layout_then_export_returns_the_same_tensors(jobs, tiny, tmp_path, scenario):
    folder, theirs = tiny
    job = run_scenario(jobs, scenario, start_from(folder) | {"optimizer.lr": 0, "training.steps": 1})
    assert job.column("loss") == pytest.approx([their_loss(theirs, job.batches[0])], rel=0, abs=1e-4)
    export.main([str(job.dump / "checkpoint/step-1"), str(tmp_path), "--shard_gb", "0.0003"])
    torch.testing.assert_close(stored_tensors(tmp_path), stored_tensors(folder), rtol=0, atol=0)
    listed = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert listed.keys() == stored_tensors(tmp_path).keys() and len(set(listed.values())) > 1
    tokens = job.batches[0][0]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, theirs(tokens).logits)
    with pytest.raises(UserError, match="not empty"):
        export.main([str(job.dump / "checkpoint/step-1"), str(tmp_path)])


def test_weights_are_not_paired_with_the_wrong_shape_or_tokenizer(jobs, tiny):
    folder = tiny[0]
    settings = {"checkpoint.initial_load_in_hf": True, "checkpoint.initial_load_path": folder}
    output = jobs.run(settings | {"training.dataset_path": None}, status=2).output
    assert "model.rope_theta is 500000.0, but 10000.0" in output and "has another tokenizer" in output


@pytest.mark.parametrize("kind", ["bytes", "ranks", "json"])
def test_a_model_trained_here_opens_in_transformers_and_gives_our_loss(jobs, tmp_path, capsys, kind):
    (tmp_path / "text.txt").write_text(tokenizers.TEXT[:50_000])
    tokenizers.byte_level().save(str(tmp_path / "tokenizer.json"))
    path = {"bytes": None, "ranks": tokenizers.write_rank_file(tmp_path / "ranks"), "json": tmp_path}[kind]
    settings = {"model.tokenizer_path": path, "model.vocab_size": None, "training.dataset_path": tmp_path / "text.txt"}
    settings |= {"checkpoint.enable": True, "lr_scheduler.total_steps": 20, "checkpoint.last_save_in_hf": True}
    job = run_scenario(jobs, "fsdp=2 tied", settings | {"training.steps": 10})
    step = job.dump / "checkpoint/step-10"
    following = run_scenario(jobs, "tied", settings | {"training.steps": 11, "job.dump_folder": job.dump})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(step), AutoTokenizer.from_pretrained(step)
    assert their_loss(model, following.batches[0]) == pytest.approx(following.column("loss")[0], rel=0, abs=1e-5)
    text, ours = tokenizers.TEXT[:20_000] + tokenizers.AWKWARD, find_tokenizer(str(step / "tokenizer"), "")
    assert tokenizer(text).input_ids == ours.encode_prompt(text)
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (ours.bos_id, ours.eos_id)

    prompt = tokenizer("The value", return_tensors="pt")
    expected = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=12, do_sample=False)[0], skip_special_tokens=True
    )
    export.main([str(step), str(tmp_path / "out")])
    capsys.readouterr()
    for folder in (step, tmp_path / "out"):
        generate.main([str(folder), "--prompt", "The value", "--max_new_tokens", "12", "--temperature", "0"])
        assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"head_dim": "32"}, "head_dim"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": []}, "layer_types"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "longrope", "factor": 2.0}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8, "high_freq_factor": 2}}, "high_freq_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size"),
    ],
)
def test_what_we_cannot_represent_is_refused_by_name(tmp_path, change, name):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 9, **sizes, **change}))
    with pytest.raises(UserError, match=name):
        read_folder(tmp_path)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (generation.Sampling(1), [0.1, 0.4, 0.2, 0.3]),
        (generation.Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (generation.Sampling(1, top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (generation.Sampling(1, top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (generation.Sampling(1e-300), [0, 1, 0, 0]),
    ],
)
def test_sampling(sampling, expected):
    assert sampling.probabilities(torch.tensor([0.1, 0.4, 0.2, 0.3]).log()).tolist() == pytest.approx(expected)


@pytest.mark.full
def test_smollm2(jobs, tmp_path):
    from huggingface_hub import snapshot_download

    name, text = "HuggingFaceTB/SmolLM2-135M", "The history of the printing press begins"
    theirs, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    run = resolve_saved_model(name)
    ours, our_tokenizer = load_model(run, CPU, torch.float32), run.configured_tokenizer
    tokens = tokenizer(tokenizers.TEXT[:1500], return_tensors="pt").input_ids
    assert tokens[0].tolist() == our_tokenizer.encode_prompt(tokenizers.TEXT[:1500])
    with torch.no_grad():
        difference = (ours(tokens) - theirs(tokens).logits).abs().max().item()
    assert difference < 1e-3
    expected = theirs.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=40, do_sample=False)
    result = command(
        "generate", name, "--prompt", text, "--max_new_tokens", 40, "--temperature", 0, "--dtype", "float32"
    )
    assert result.stdout == tokenizer.decode(expected[0]) + "\n"

    (tmp_path / "text.txt").write_text(tokenizers.TEXT[:6000].upper())
    settings = start_from(name) | {"training.dataset_path": tmp_path / "text.txt", "training.seq_len": 64}
    seed = jobs.run(settings | {"checkpoint.create_seed_checkpoint": True})
    export.main([str(seed.dump / "checkpoint/step-0"), str(tmp_path / "out"), "--dtype", "bfloat16"])
    original = load_file(f"{snapshot_download(name, allow_patterns='model.safetensors')}/model.safetensors")
    torch.testing.assert_close(stored_tensors(tmp_path / "out"), original, rtol=0, atol=0)

    settings |= {"training.global_batch_size": 4, "training.local_batch_size": 2, "training.steps": 6}
    job = jobs.run(settings | {"optimizer.lr": 1e-4, "checkpoint.last_save_in_hf": True}, ranks=2)
    unseen = tokenizer(tokenizers.TEXT[6000:7000].upper(), return_tensors="pt").input_ids
    trained = AutoModelForCausalLM.from_pretrained(job.dump / "checkpoint/step-6")
    before, after = (their_loss(model, (unseen[:, :-1], unseen[:, 1:])) for model in (theirs, trained))
    print(f"logits differ by {difference:.1e}; held-out loss {before:.3f} → {after:.3f}")
    assert after < before - 0.1
