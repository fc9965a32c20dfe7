"""The files that a Hugging Face base model came with, which every save of the run carries.

They make a model folder without weights. They are the base's own bytes, but for what the run changes: another
tokenizer with its token ids, a chat template with its end of turn, and a longer context.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.manifest import BASE_FOLDER, Manifest
from torchtitan.checkpoint.start import Start
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.data.chat.template import NAMED_TEMPLATES, TEMPLATE_FILE, ChatTemplate, templates_in
from torchtitan.errors import UserError
from torchtitan.models.hugging_face import CONTEXT_KEY
from torchtitan.models.registry import context_of
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.conversion import has_own_settings, hugging_face_files, token_ids_by_role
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

MODEL_FILES = (
    *(MODEL_CONFIG_FILE, GENERATION_FILE, "configuration_*.py", "modeling_*.py"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)
BASE_FILES = [*MODEL_FILES, *TOKENIZER_FILES]
# Generation settings that list token ids, besides the keys that end in _token_id.
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias")


def carried_files(
    config: Config, model: ModelConfig, start: Start, tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> dict[str, bytes]:
    """By their paths within a step folder. `model` is config.model with paths that exist."""
    base = _base_folder(config, model, start)
    if base is None and template is None and not isinstance(tokenizer, HuggingFaceTokenizer):
        return {}
    files = read_files(base, MODEL_FILES) if base else {}
    own = _own_tokenizer(base, tokenizer) if base else None
    if base and (tokenizer is None or _keeps_tokenizer(config, start, base, own, tokenizer)):
        files |= read_files(base, TOKENIZER_FILES)
    elif tokenizer:
        files |= hugging_face_files(tokenizer)
        if not (own.agrees_with(tokenizer) if own else tokenizer.eos_id in _stop_ids(files)):
            _change_token_ids(files, token_ids_by_role(tokenizer))
    if template:
        _set_template(files, template)
    if not config.checkpoint.create_seed_checkpoint:
        _extend_context(files, config.training.seq_len)
    return {f"{BASE_FOLDER}/{name}": content for name, content in files.items()}


def stop_ids(carried: Mapping[str, bytes]) -> list[int]:
    """The tokens at which the base model stops generating, from the result of carried_files."""
    return _stop_ids({name.removeprefix(f"{BASE_FOLDER}/"): content for name, content in carried.items()})


def stop_ids_in(folder: Path) -> list[int]:
    """The same, from a step folder or a Hugging Face folder."""
    return _stop_ids(read_files(_model_files_of(folder), [GENERATION_FILE, MODEL_CONFIG_FILE]))


def chat_template_in(folder: Path, tokenizer: Tokenizer) -> ChatTemplate:
    """That of a step folder or a Hugging Face folder."""
    base = _model_files_of(folder)
    if not (sources := templates_in(base)):
        raise UserError(f"{folder} has no chat template, so it cannot be sent a user's turn. Leave out --chat.")
    return ChatTemplate(str(folder), sources, tokenizer, base)


def _model_files_of(folder: Path) -> Path:
    return folder / BASE_FOLDER if Manifest.find(folder) else folder


def _stop_ids(files: Mapping[str, bytes]) -> list[int]:
    stated = (settings_in(files, name).get("eos_token_id") for name in (GENERATION_FILE, MODEL_CONFIG_FILE))
    return next(filter(None, map(listed_ids, stated)), [])


def settings_in(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Empty where there is no such file or, as in transformers, where generation settings do not parse."""
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(files.get(name, b"{}")), dict):
            return settings
    return {}


def _base_folder(config: Config, model: ModelConfig, start: Start) -> Path | None:
    options = config.checkpoint
    carried = start.path / BASE_FOLDER if start.path and start.manifest else None
    if carried and (carried / MODEL_CONFIG_FILE).exists():
        return carried
    weights = options.initial_load_path if options.initial_load_in_hf else None
    assets = model.hf_assets_path if options.initial_load_in_hf or model.flavor == "auto" else None
    for location in filter(None, (weights, assets)):
        with suppress(UserError):  # a resume does not need the folder that the first weights came from
            if ((folder := local_folder(location, "", BASE_FILES)) / MODEL_CONFIG_FILE).exists():
                return folder
    return carried if carried and carried.is_dir() else None


def _own_tokenizer(base: Path, in_use: Tokenizer | None) -> HuggingFaceTokenizer | None:
    is_earlier = isinstance(in_use, HuggingFaceTokenizer) and in_use.reading == "format 1"
    if isinstance(in_use, HuggingFaceTokenizer) and in_use.reading != "file" and in_use.path.parent == base:
        return in_use
    with suppress(UserError):  # there is none, or one that we cannot read
        return HuggingFaceTokenizer(base / TOKENIZER_FILE, str(base), "format 1" if is_earlier else "folder")
    return None


def _keeps_tokenizer(
    config: Config, start: Start, base: Path, own: HuggingFaceTokenizer | None, in_use: Tokenizer
) -> bool:
    """Whether the base's tokenizer files still describe the run's tokens."""
    model = config.model
    if not (model.tokenizer_path or model.hf_assets_path or config.checkpoint.allow_tokenizer_change):
        return any(base.glob("tokenizer.*"))  # bytes only stand in, for token files
    if own is None:
        return False
    if not isinstance(in_use, HuggingFaceTokenizer):
        return own.agrees_with(in_use)
    saved_path = start.manifest.config["model"].get("tokenizer_path") if start.manifest else None
    is_new_choice = model.tokenizer_path not in (None, saved_path)
    # The same tokens may come with another chat template.
    brings_settings = is_new_choice and in_use.path.parent != base and has_own_settings(in_use)
    return own.fingerprint == in_use.fingerprint and not brings_settings


def _change_token_ids(files: dict[str, bytes], ids: dict[str, Any]) -> None:
    if MODEL_CONFIG_FILE not in files:
        files.setdefault(GENERATION_FILE, b"{}")
    for name in files.keys() & {MODEL_CONFIG_FILE, GENERATION_FILE}:
        settings = settings_in(files, name)
        stale = [key for key in settings if key.endswith("_token_id") or key in _TOKEN_LISTS]
        files[name] = json_bytes({key: value for key, value in settings.items() if key not in stale} | ids)


def _set_template(files: dict[str, bytes], template: ChatTemplate) -> None:
    """Leaves no other template, and makes generation stop at the end of a turn."""
    settings = settings_in(files, CONFIG_FILE)
    stated = files[TEMPLATE_FILE].decode(errors="replace") if TEMPLATE_FILE in files else settings.get("chat_template")
    if template.sources != {"default": stated}:
        for name in [name for name in files if "chat_template" in name]:
            del files[name]
        for name, source in template.sources.items():
            files[TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = source.encode()
        if settings.pop("chat_template", None):
            files[CONFIG_FILE] = json_bytes(settings)
    stops = _stop_ids(files) or [template.tokenizer.eos_id]
    if template.end_of_turn_id not in (None, *stops):
        ids = {key: value for key, value in settings_in(files, MODEL_CONFIG_FILE).items() if key.endswith("_token_id")}
        generation = (settings_in(files, GENERATION_FILE) or ids) | {"eos_token_id": [*stops, template.end_of_turn_id]}
        generation.pop("_from_model_config", None)  # or transformers may make these settings anew
        files[GENERATION_FILE] = json_bytes(generation)


def _extend_context(files: dict[str, bytes], seq_len: int) -> None:
    config, settings = settings_in(files, MODEL_CONFIG_FILE), settings_in(files, CONFIG_FILE)
    if config and context_of(config) >= seq_len:
        return
    if config:
        files[MODEL_CONFIG_FILE] = json_bytes(config | {CONTEXT_KEY: seq_len})
    if any(length < seq_len for length in listed_ids(settings.get("model_max_length"))):
        files[CONFIG_FILE] = json_bytes(settings | {"model_max_length": seq_len})
