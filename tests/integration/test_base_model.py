"""A Hugging Face model's files are kept in the run's checkpoints. transformers is the independent reference."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaConfig

from tests.integration.test_hugging_face import CPU, LLAMA_3_ROPE, start_from, their_loss
from tests.support import tokenizers as made
from tests.support.tokenizers import added_token, write_folder
from torchtitan import summary
from torchtitan.cli import export, generate
from torchtitan.errors import JobError, UserError
from torchtitan.hf import exporting
from torchtitan.models.families.llama import FLAVORS, LlamaFormat
from torchtitan.models.registry import read_folder
from torchtitan.models.shape import Shape
from torchtitan.tools.saved_model import load_model, resolve_saved_model

SPECIAL = ("<s>", "</s>", "<pad>", "<turn>")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"vocab_size": 320, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": [1, 3], "pad_token_id": 2}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "model_max_length": 32}
LISTED = {str(index): added_token(text, special=True) for index, text in enumerate(SPECIAL)}
SAMPLING = {"bos_token_id": 0, "eos_token_id": [1, 3], "do_sample": True, "temperature": 0.6, "suppress_tokens": [2]}
ONE_STEP = {"training.steps": 1, "optimizer.lr": 0, "lr_scheduler.warmup_steps": 0}
SCALED = {"rope_type": "llama3", "factor": 32.0, **LLAMA_3_ROPE}

# Keys of config.json, and the other files, as each version writes them.
FOLDERS = {
    "version 4": (
        {"torch_dtype": "float32", "rope_theta": 5e5, "rope_scaling": SCALED, "max_position_embeddings": 131072}
        | {"pretraining_tp": 1, "use_cache": False, "transformers_version": "4.43.0", "a_key_of_its_own": [1]},
        {
            "tokenizer_config.json": SETTINGS
            | {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left", "extra_special_tokens": {}}
            | {"added_tokens_decoder": LISTED | {"300": added_token("<formula>")}}
            | {"chat_template": [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "r"}]},
            "special_tokens_map.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"},
            "generation_config.json": SAMPLING,
        },
    ),
    "version 5": (
        {"dtype": "float32", "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}, "head_dim": 16}
        | {"max_position_embeddings": 32, "tie_word_embeddings": True, "transformers_version": "5.0.0"},
        {
            "tokenizer_config.json": SETTINGS | {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers"},
            "chat_template.jinja": TEMPLATE,
            "additional_chat_templates/tool_use.jinja": "t",
            "generation_config.json": SAMPLING,
            "LICENSE": "Terms",
        },
    ),
    "bare": ({"rope_scaling": None, "temperature": 0.5, "do_sample": True}, {}),
    "version 5, scaled": (
        {"rope_parameters": SCALED | {"rope_theta": 5e5}, "max_position_embeddings": 131072},
        {"tokenizer_config.json": SETTINGS | {"chat_template": TEMPLATE}, "added_tokens.json": {"<formula>": 300}},
    ),
    "GPT-2's class": ({}, {"tokenizer_config.json": SETTINGS | {"tokenizer_class": "GPT2Tokenizer"}}),
}


@cache
def raw_tokenizer():
    tokenizer = made.byte_level(300, SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def write_base(folder, name="version 5", **changes):
    keys, files = FOLDERS[name]
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES, **keys, **changes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(json.loads(json.dumps(config))))
    write_folder(folder, {"config.json": config, "tokenizer.json": raw_tokenizer(), **files})
    tied = ["lm_head.weight"] * model.config.tie_word_embeddings
    weights = {key: value for key, value in model.state_dict().items() if key not in tied}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_loaded(folder):
    """The config, generation settings, tokenizer and weights that transformers loads from a folder."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    settings = {key: value for key, value in tokenizer.init_kwargs.items() if str(folder) not in str(value)}
    return {
        "config": model.config.to_dict() | {"_name_or_path": None},
        "generation": model.generation_config.to_dict(),
        "tokenizer": (type(tokenizer), tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, repr(settings)),
        "weights": {name: weight.tolist() for name, weight in model.state_dict().items()},
    }


def exported(job, out, step=1):
    export.main([str(job.dump / f"checkpoint/step-{step}"), str(out)])
    return out


@pytest.fixture(scope="module")
def run(jobs, tmp_path_factory):
    """One step from a base that is then deleted, and what transformers loaded from that base."""
    base = write_base(tmp_path_factory.mktemp("base"))
    job, loaded = jobs.run(start_from(base) | ONE_STEP), as_loaded(base)
    shutil.rmtree(base)
    return job, loaded


@pytest.mark.parametrize(
    "name", [name if name == "version 4" else pytest.param(name, marks=pytest.mark.full) for name in FOLDERS]
)
def test_import_then_export_gives_the_base(jobs, tmp_path, name):
    base = write_base(tmp_path / "base", name)
    job = jobs.run(start_from(base) | ONE_STEP | {"checkpoint.last_save_in_hf": True})
    assert as_loaded(job.dump / "checkpoint/step-1") == as_loaded(base)


def test_export_needs_the_checkpoint_alone(run, tmp_path):
    assert as_loaded(exported(run[0], tmp_path)) == run[1]
    assert (tmp_path / "LICENSE").read_text() == "Terms"
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 1e5  # all that version 4 reads


def test_the_same_command_resumes_after_the_base_model_is_deleted(jobs, run, tmp_path):
    shutil.copytree(run[0].dump, tmp_path / "dump")
    settings = start_from(run[0].values["model.hf_assets_path"]) | ONE_STEP
    job = jobs.run(settings | {"training.steps": 2, "job.dump_folder": tmp_path / "dump"})
    assert "no longer exists" in job.output and as_loaded(exported(job, tmp_path / "out", 2)) == run[1]


def test_a_new_run_from_the_checkpoint_changes_only_what_it_trained(jobs, run, tmp_path):
    step = run[0].dump / "checkpoint/step-1"
    sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "ffn_hidden_dim": 48, "vocab_size": 320}
    model = sizes | {"norm_eps": 1e-6, "rope_theta": 2e5, "rope_scaling": 1, "tie_embeddings": True}
    settings = {f"model.{key}": value for key, value in model.items()} | {"model.tokenizer_path": step / "tokenizer"}
    settings |= {"checkpoint.enable": True, "checkpoint.initial_load_path": step, "training.seq_len": 48}
    found, base = as_loaded(exported(jobs.run(settings | ONE_STEP), tmp_path)), run[1]
    changed = {"max_position_embeddings": 48, "rope_parameters": {"rope_type": "default", "rope_theta": 2e5}}
    assert found["config"] == base["config"] | changed and found["generation"] == base["generation"]
    assert found["tokenizer"][:3] == base["tokenizer"][:3]
    assert AutoTokenizer.from_pretrained(tmp_path).model_max_length == 48


def test_another_tokenizer_replaces_the_bases_and_its_token_ids(jobs, tmp_path):
    files = {"tokenizer.json": made.byte_level(310, ("<a>", "<b>", "<c>", "<d>", "<end>"))}
    other = write_folder(tmp_path / "other", files | {"tokenizer_config.json": {"eos_token": "<end>"}})
    settings = {"model.tokenizer_path": other, "checkpoint.allow_tokenizer_change": True}
    out = exported(jobs.run(start_from(write_base(tmp_path / "base")) | ONE_STEP | settings), tmp_path / "out")
    tokenizer, sampling = AutoTokenizer.from_pretrained(out), GenerationConfig.from_pretrained(out)
    assert (len(tokenizer), tokenizer.chat_template, tokenizer.eos_token_id) == (310, None, 4)
    assert (sampling.eos_token_id, sampling.suppress_tokens, sampling.temperature) == (4, None, 0.6)
    assert (AutoConfig.from_pretrained(out).eos_token_id, AutoConfig.from_pretrained(out).pad_token_id) == (4, None)


def test_a_tokenizer_alone_brings_its_settings(jobs, tmp_path):
    base = write_base(tmp_path / "base")
    job = jobs.run(ONE_STEP | {"model.tokenizer_path": base, "model.vocab_size": 300, "checkpoint.enable": True})
    shutil.rmtree(base)
    out = exported(job, tmp_path / "out")
    tokenizer, config = AutoTokenizer.from_pretrained(out), AutoConfig.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.pad_token) == ({"default": TEMPLATE, "tool_use": "t"}, "<pad>")
    assert (config.hidden_size, config.eos_token_id, config.pad_token_id) == (64, [1, 3], 2)


@pytest.mark.parametrize("flavor", ["1B", "3B", "8B", "70B", "405B"])
def test_the_llama_3_flavors_have_their_published_context(flavor):
    assert LlamaFormat(Shape(**FLAVORS[flavor])).write_config(8192)["max_position_embeddings"] == 131072
    assert LlamaFormat(Shape(**FLAVORS[flavor])).write_config(200_000)["max_position_embeddings"] == 200_000


def test_rope_is_read_from_the_key_that_transformers_obeys(tmp_path):
    write_base(tmp_path, rope_scaling=SCALED, rope_theta=3e5, max_position_embeddings=131072)
    theirs, ours = AutoConfig.from_pretrained(tmp_path).rope_parameters, read_folder(tmp_path)[1]
    assert (ours["rope_scaling"], ours["rope_theta"]) == (theirs["factor"], theirs["rope_theta"])
    write_base(tmp_path, rope_scaling=SCALED, max_position_embeddings=131072, original_max_position_embeddings=4096)
    assert read_folder(tmp_path)[1]["rope_original_context"] == 4096


def test_an_untied_head_and_an_unknown_tokenizer_class_are_not_ignored(jobs, tmp_path):
    base = write_base(tmp_path / "base", tie_word_embeddings=False)
    config = json.loads((base / "config.json").read_text())
    write_folder(base, {"config.json": config | {"tie_word_embeddings": True}})
    tokens = torch.arange(20)[None]
    theirs = AutoModelForCausalLM.from_pretrained(base)(tokens).logits
    ours = load_model(resolve_saved_model(str(base)), CPU, torch.float32)
    torch.testing.assert_close(ours(tokens), theirs, rtol=0, atol=1e-4)
    write_folder(base, {"tokenizer_config.json": SETTINGS | {"tokenizer_class": "GemmaTokenizer"}})
    (tmp_path / "text.txt").write_text(made.TEXT[:5000])
    output = jobs.run(start_from(base) | {"training.dataset_path": tmp_path / "text.txt"}, status=2).output
    assert "Add --model.no-tie_embeddings" in output and "names the class GemmaTokenizer" in output


def test_weights_alone_take_their_config_from_hf_assets_path(jobs, tmp_path):
    base, weights = write_base(tmp_path / "base"), tmp_path / "weights"
    weights.mkdir()
    shutil.copy(base / "model.safetensors", weights)
    job = jobs.run(start_from(base) | ONE_STEP | {"checkpoint.initial_load_path": weights})
    theirs = their_loss(AutoModelForCausalLM.from_pretrained(base), job.batches[0])
    assert job.column("loss") == pytest.approx([theirs], rel=0, abs=1e-4)
    assert as_loaded(exported(job, tmp_path / "out")) == as_loaded(base)


@pytest.mark.parametrize(("best", "expected"), [(319, "millwww"), (3, "mill")], ids=["padding", "second EOS"])
def test_generate_samples_no_padding_token_and_stops_at_any_eos(jobs, tmp_path, capsys, best, expected):
    weights = load_file(write_base(tmp_path, tie_word_embeddings=False) / "model.safetensors")
    # After the prompt `best` is the likeliest token, and after that one it is "w".
    embedding, head, word = weights["model.embed_tokens.weight"], weights["lm_head.weight"].zero_(), "w"
    embedding[:, 0], embedding[3, 1] = 50, 500
    head[raw_tokenizer().token_to_id(word), :2], head[best, 0] = 1, 2
    save_file(weights, tmp_path / "model.safetensors")
    generate.main([str(tmp_path), "--prompt", "mill", "--temperature", "0", "--max_new_tokens", "3"])
    assert capsys.readouterr().out.splitlines()[-1] == expected

    head *= 50  # so that the sample at the end of a run is as good as greedy
    save_file(weights, tmp_path / "model.safetensors")
    output = jobs.run(start_from(tmp_path) | ONE_STEP | {"job.sample_tokens": 3}).output
    assert f"Sample: {summary._PROMPT + expected.removeprefix('mill')!r}" in output


@pytest.mark.parametrize(
    ("value", "dtype", "message"), [(1e5, "float16", "too large"), ("nan", "float32", "not finite")]
)
def test_weights_that_are_not_finite_are_not_exported(run, tmp_path, monkeypatch, value, dtype, message):
    read = exporting.CheckpointReader.read

    def read_with_bad_value(saved, template):
        tensors = read(saved, template)
        tensors["norm.weight"][3] = torch.tensor(float(value))
        return tensors

    monkeypatch.setattr(exporting.CheckpointReader, "read", read_with_bad_value)
    with pytest.raises(JobError, match=f"norm.weight.*{message}"):
        export.main([str(run[0].dump / "checkpoint/step-1"), str(tmp_path / "out"), "--dtype", dtype])
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("moves", [0, 3])
def test_a_killed_export_is_rolled_back_by_the_next(run, tmp_path, moves):
    if (child := os.fork()) == 0:
        try:
            replace, allowed = Path.replace, iter(range(1 + moves))  # the first one commits the journal
            Path.replace = lambda *paths: os._exit(9) if next(allowed, None) is None else replace(*paths)
            with exporting.staging_folder(tmp_path) as staging:
                write_folder(staging, dict.fromkeys(["a/b", "config.json", "model.safetensors", "stale"], "cut"))
                exporting.commit_export(staging)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9 and len(list(tmp_path.iterdir())) == moves + 1
    assert as_loaded(exported(run[0], tmp_path)) == run[1]
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("stale"), *tmp_path.glob("a")]


def test_an_export_returns_the_files_that_it_adds_and_overwrites_nothing(run, tmp_path):
    def contents():
        return {str(path.relative_to(step)): path.read_bytes() for path in step.rglob("*") if path.is_file()}

    step = shutil.copytree(run[0].dump / "checkpoint/step-1", tmp_path / "step")
    before, names, after = contents(), exporting.export_checkpoint(step, step), contents()
    assert before.items() <= after.items() and sorted(names) == sorted(after.keys() - before.keys())
    with pytest.raises(UserError, match="nothing is overwritten"):
        exporting.export_checkpoint(step, step, "bfloat16")
    assert contents() == after
    with exporting.staging_folder(step), pytest.raises(UserError, match="Another export"):
        exporting.export_checkpoint(step, step)
