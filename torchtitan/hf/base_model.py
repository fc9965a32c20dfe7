"""The Hugging Face files that every checkpoint of a run stores in its base/ folder, so an export needs nothing else.

The *base model* is the Hugging Face model that the run started from. Its files, except for the weights, are copied
byte for byte, unless the run changes what they describe: the tokenizer and its token ids, the chat template and its
end-of-turn token, or the context length. A run without a base model stores only its tokenizer and chat template.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.manifest import BASE_FOLDER
from torchtitan.checkpoint.start import Start
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.data.chat.template import NAMED_TEMPLATES, TEMPLATE_FILE, ChatTemplate
from torchtitan.errors import UserError
from torchtitan.models.hugging_face import CONTEXT_KEY
from torchtitan.models.registry import context_of
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.settings import (
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_CONFIG_FILE,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    listed_ids,
)
from torchtitan.utils.hub import json_bytes, local_folder, read_files

# Globs for the files that are kept.
MODEL_FILES = (
    *(MODEL_CONFIG_FILE, GENERATION_FILE, "configuration_*.py", "modeling_*.py"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)
BASE_FILES = [*MODEL_FILES, *TOKENIZER_FILES]
# Generation settings that hold token ids, besides those whose keys end in _token_id.
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias")


def base_model_files(
    config: Config, model: ModelConfig, start: Start, tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> dict[str, bytes]:
    """The files for each checkpoint of this run, by their paths within the step folder. `model` is `Run.model`."""
    base = _find_base_folder(config, model, start)
    if base is None and template is None and (tokenizer is None or tokenizer.folder is None):
        return {}  # no Hugging Face file is involved, and an export can convert the checkpoint's tokenizer
    files = read_files(base, MODEL_FILES) if base else {}
    base_tokenizer = _load_base_tokenizer(base, tokenizer) if base else None
    if base and (tokenizer is None or _keeps_base_tokenizer(config, start, base, base_tokenizer, tokenizer)):
        files |= read_files(base, TOKENIZER_FILES)
    elif tokenizer:
        files |= tokenizer.hugging_face_files()
        if base_tokenizer:
            ids_are_valid = base_tokenizer.has_same_vocabulary(tokenizer)
        else:
            ids_are_valid = tokenizer.eos_id in _eos_ids(files)
        if not ids_are_valid:
            _replace_token_ids(files, tokenizer.config_token_ids())
    if template:
        _replace_chat_template(files, template)
    if not config.checkpoint.create_seed_checkpoint:
        _extend_context(files, config.training.seq_len)
    return {f"{BASE_FOLDER}/{name}": content for name, content in files.items()}


def stop_ids(base_files: Mapping[str, bytes]) -> list[int]:
    """The tokens that end generation, given the result of `base_model_files`."""
    return _eos_ids({name.removeprefix(f"{BASE_FOLDER}/"): content for name, content in base_files.items()})


def saved_stop_ids(start: Start) -> list[int]:
    """The tokens that end generation for a checkpoint or a Hugging Face folder."""
    return _eos_ids(read_files(start.hugging_face_folder, [GENERATION_FILE, MODEL_CONFIG_FILE]))


def parse_json_file(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Returns {} if the file is missing or invalid, as transformers ignores an invalid generation_config.json."""
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(files.get(name, b"{}")), dict):
            return settings
    return {}


def _eos_ids(files: Mapping[str, bytes]) -> list[int]:
    for name in (GENERATION_FILE, MODEL_CONFIG_FILE):
        if ids := listed_ids(parse_json_file(files, name).get("eos_token_id")):
            return ids
    return []


def _find_base_folder(config: Config, model: ModelConfig, start: Start) -> Path | None:
    """Prefers the starting checkpoint's copy, then the folder of the initial weights, then model.hf_assets_path."""
    options = config.checkpoint
    saved_copy = start.hugging_face_folder if start.path and start.manifest else None
    if saved_copy and (saved_copy / MODEL_CONFIG_FILE).exists():
        return saved_copy
    weights = options.initial_load_path if options.initial_load_in_hf else None
    assets = model.hf_assets_path if options.initial_load_in_hf or model.flavor == "auto" else None
    for location in filter(None, (weights, assets)):
        with suppress(UserError):  # a resumed run does not need the folder of its initial weights
            folder = local_folder(location, "", BASE_FILES)
            if (folder / MODEL_CONFIG_FILE).exists():
                return folder
    return saved_copy if saved_copy and saved_copy.is_dir() else None


def _load_base_tokenizer(base: Path, run_tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Loads it in the same mode as the run's tokenizer, so that their fingerprints can be compared."""
    if run_tokenizer and run_tokenizer.folder == base and run_tokenizer.load_mode != "file":
        return run_tokenizer
    is_format_1 = run_tokenizer is not None and run_tokenizer.load_mode == "format 1"
    with suppress(UserError):  # the base model has no tokenizer.json, or one that we cannot read
        return HuggingFaceTokenizer(base / TOKENIZER_FILE, str(base), "format 1" if is_format_1 else "folder")
    return None


def _keeps_base_tokenizer(
    config: Config, start: Start, base: Path, base_tokenizer: Tokenizer | None, run_tokenizer: Tokenizer
) -> bool:
    """Whether the base model's tokenizer files still describe the tokens that the run trains on."""
    model = config.model
    if not (model.tokenizer_path or model.hf_assets_path or config.checkpoint.allow_tokenizer_change):
        return any(base.glob("tokenizer.*"))  # no tokenizer was chosen, so keep the base model's if it has one
    if base_tokenizer is None:
        return False
    saved_path = start.manifest.config["model"].get("tokenizer_path") if start.manifest else None
    is_newly_chosen = model.tokenizer_path not in (None, saved_path)
    if is_newly_chosen and run_tokenizer.folder != base and run_tokenizer.has_extra_settings():
        return False  # even the same tokens may come with another chat template
    return run_tokenizer.can_be_exported_as(base_tokenizer)


def _replace_token_ids(files: dict[str, bytes], ids: dict[str, Any]) -> None:
    """Removes every setting that refers to the base model's vocabulary, and adds `ids`."""
    if MODEL_CONFIG_FILE not in files:
        files.setdefault(GENERATION_FILE, b"{}")
    for name in files.keys() & {MODEL_CONFIG_FILE, GENERATION_FILE}:
        settings = parse_json_file(files, name)
        stale = [key for key in settings if key.endswith("_token_id") or key in _TOKEN_LISTS]
        files[name] = json_bytes({key: value for key, value in settings.items() if key not in stale} | ids)


def _replace_chat_template(files: dict[str, bytes], template: ChatTemplate) -> None:
    """Makes `template` the only chat template, and adds its end-of-turn token to the tokens that end generation."""
    settings = parse_json_file(files, CONFIG_FILE)
    current = files[TEMPLATE_FILE].decode(errors="replace") if TEMPLATE_FILE in files else settings.get("chat_template")
    if template.sources != {"default": current}:
        for name in [name for name in files if "chat_template" in name]:
            del files[name]
        for name, source in template.sources.items():
            files[TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = source.encode()
        if settings.pop("chat_template", None):
            files[CONFIG_FILE] = json_bytes(settings)

    eos_ids = _eos_ids(files) or [template.tokenizer.eos_id]
    if template.end_of_turn_id not in (None, *eos_ids):
        model_config = parse_json_file(files, MODEL_CONFIG_FILE)
        model_ids = {key: value for key, value in model_config.items() if key.endswith("_token_id")}
        generation = parse_json_file(files, GENERATION_FILE) or model_ids
        generation["eos_token_id"] = [*eos_ids, template.end_of_turn_id]
        generation.pop("_from_model_config", None)  # with this key, transformers may regenerate the settings
        files[GENERATION_FILE] = json_bytes(generation)


def _extend_context(files: dict[str, bytes], seq_len: int) -> None:
    """If `seq_len` exceeds the model's maximum length, raises that length to it, and the tokenizer's too."""
    model_config = parse_json_file(files, MODEL_CONFIG_FILE)
    if model_config:
        if context_of(model_config) >= seq_len:
            return
        files[MODEL_CONFIG_FILE] = json_bytes(model_config | {CONTEXT_KEY: seq_len})
    settings = parse_json_file(files, CONFIG_FILE)
    max_length = settings.get("model_max_length")
    if type(max_length) is int and max_length < seq_len:
        files[CONFIG_FILE] = json_bytes(settings | {"model_max_length": seq_len})
