"""A run's model files, tokenizer and chat template, which its starting checkpoint may supply. Imports no torch."""

from pathlib import Path

from torchtitan.checkpoint.manifest import BASE_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER
from torchtitan.checkpoint.start import Start
from torchtitan.config.schema import CheckpointConfig, ModelConfig
from torchtitan.data.chat.template import ChatTemplate, templates_in
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.loading import configured_tokenizer, is_missing
from torchtitan.utils.files import read_text, user_path
from torchtitan.utils.log import logger


def model_with_saved_assets(model: ModelConfig, start: Start) -> ModelConfig:
    """The model's keys, with the checkpoint's copies in place of a folder that it was saved with and that is gone."""
    manifest, folder = start.manifest, start.path
    if not (manifest and folder and any(name.startswith(f"{BASE_FOLDER}/") for name in manifest.files)):
        return model
    gone = [
        key
        for key in ("tokenizer_path", "hf_assets_path")
        if (location := getattr(model, key)) and location == manifest.config["model"].get(key) and is_missing(location)
    ]
    for key in gone:
        logger.warning(f"model.{key}: {getattr(model, key)} is gone, so the copy in {folder} is used.")
    copies = {"hf_assets_path": str(folder / BASE_FOLDER)} if "hf_assets_path" in gone else {}
    if manifest.tokenizer_fingerprint and ("tokenizer_path" if model.tokenizer_path else "hf_assets_path") in gone:
        copies["tokenizer_path"] = str(folder / TOKENIZER_FOLDER)
    return model.model_copy(update=copies)


def tokenizer_for(model: ModelConfig, options: CheckpointConfig, start: Start) -> Tokenizer | None:
    """The configured tokenizer. A run that began with the format 1 reading of it keeps that, and so its tokens."""
    is_new_run = not start.is_own and options.allow_tokenizer_change and options.initial_load_model_only
    saved_fingerprint = start.manifest.tokenizer_fingerprint if start.manifest and not is_new_run else None
    try:
        tokenizer = configured_tokenizer(model)
    except UserError:
        if not (earlier := _format_1_reading(model, saved_fingerprint)):
            raise
    else:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return tokenizer
        if saved_fingerprint == tokenizer.fingerprint or not (earlier := _format_1_reading(model, saved_fingerprint)):
            _log_reading(tokenizer)
            return tokenizer
    logger.warning(
        f"The checkpoint was trained with an earlier reading of {earlier.name}, whose tokens can differ from "
        "transformers' (added tokens, long documents), and this run keeps it. For today's, start a new run "
        "with checkpoint.initial_load_path and checkpoint.allow_tokenizer_change."
    )
    return earlier


def _format_1_reading(model: ModelConfig, fingerprint: str | None) -> Tokenizer | None:
    """The tokenizer as checkpoint format 1 read it, if that gives this fingerprint."""
    try:
        earlier = configured_tokenizer(model, "format 1") if fingerprint else None
    except UserError:
        return None
    return earlier if earlier and earlier.fingerprint == fingerprint else None


def _log_reading(tokenizer: HuggingFaceTokenizer) -> None:
    if tokenizer.is_rebuilt:
        logger.info(
            f"{tokenizer.name} is read as transformers 5's {tokenizer.tokenizer_class} reads it, which splits text "
            f"by its own rules. For the file's rules, set model.tokenizer_path to {tokenizer.path}."
        )
    if tokenizer.unknown_class:
        logger.warning(
            f"{tokenizer.path} is read as it is written. transformers' {tokenizer.unknown_class} may give other tokens."
        )


def chat_template_for(model: ModelConfig, tokenizer: Tokenizer | None, start: Start) -> ChatTemplate | None:
    """model.chat_template, or else the one that the starting checkpoint was tuned with, or else the tokenizer's own."""
    location, manifest = model.chat_template, start.manifest
    if tokenizer is None:
        if location:
            raise UserError("model.chat_template needs a tokenizer that fits the model. Set model.tokenizer_path.")
        return None
    settings = _settings_folder(tokenizer)
    name, sources = tokenizer.name, templates_in(settings) if settings and not location else {}
    saved_keys = manifest.config["model"] if manifest else {}
    is_gone = location and location == saved_keys.get("chat_template") and not user_path(location).exists()
    if location and not is_gone:
        name, sources = location, {"default": read_text(user_path(location))}
    elif manifest and start.path and manifest.tokenizer_fingerprint == tokenizer.fingerprint:
        was_tuned = saved_keys.get("chat_template") or manifest.run.data.get("has_conversations")
        keeps_tokenizer = model.tokenizer_path in (None, saved_keys.get("tokenizer_path"))
        carried = templates_in(start.path / BASE_FOLDER)
        if carried and carried != sources and (not sources or (was_tuned and keeps_tokenizer)):
            name, sources = str(start.path), carried
    if not sources:
        if location:
            raise UserError(f"model.chat_template: {location} does not exist.")
        return None
    template = ChatTemplate(name, sources, tokenizer, settings)
    logger.info(f"Chat template: from {name}" + (f", as {location} is gone" if is_gone else ""))
    if template.end_of_turn_id is None:
        logger.warning(
            f"The chat template ends an answer with {template.ending!r}, which holds no special token of the "
            f"tokenizer ({tokenizer.name}). Other programs will not know where an exported model's answer stops."
        )
    return template


def _settings_folder(tokenizer: Tokenizer) -> Path | None:
    """Where its tokenizer_config.json is. A step folder's copy of a tokenizer has the whole one beside it."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    folder = tokenizer.path.parent
    is_copy = folder.name == TOKENIZER_FOLDER and (folder.parent / MANIFEST_FILE).exists()
    return folder.parent / BASE_FOLDER if is_copy else folder
