"""Chooses a run's model files, tokenizer and chat template: the configured ones, or its starting checkpoint's.

`Run` calls each function here once. Imports no torch.
"""

from pathlib import Path

from torchtitan.checkpoint.manifest import BASE_FOLDER, TOKENIZER_FOLDER
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.storage import MANIFEST_FILE, open_checkpoint
from torchtitan.config.schema import CheckpointConfig, ModelConfig
from torchtitan.data.chat.template import ChatTemplate, templates_in
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.loading import configured_tokenizer, is_missing
from torchtitan.utils.files import read_text, user_path
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location


def model_with_saved_assets(model: ModelConfig, start: Start) -> ModelConfig:
    """If a path that the checkpoint was saved with no longer exists, points that key at the checkpoint's copy."""
    manifest, folder = start.manifest, start.path
    if not (manifest and folder and any(name.startswith(f"{BASE_FOLDER}/") for name in manifest.files)):
        return model
    missing_keys = []
    for key in ("tokenizer_path", "hf_assets_path"):
        location = getattr(model, key)
        if location and location == manifest.config["model"].get(key) and is_missing(location):
            logger.warning(f"model.{key}: {location} no longer exists, so the copy in {folder} is used.")
            missing_keys.append(key)
    copies = {}
    if "hf_assets_path" in missing_keys:
        copies["hf_assets_path"] = str(start.hugging_face_folder)
    tokenizer_key = "tokenizer_path" if model.tokenizer_path else "hf_assets_path"
    if manifest.tokenizer_fingerprint and tokenizer_key in missing_keys:
        copies["tokenizer_path"] = str(saved_tokenizer_folder(folder))
    return model.model_copy(update=copies)


def saved_tokenizer_folder(step_folder: Location) -> Path:
    """A checkpoint's tokenizer on this node's disk, beside the files that `tokenizer_settings_folder` looks for."""
    checkpoint = open_checkpoint(step_folder)
    checkpoint.local_path(MANIFEST_FILE)
    checkpoint.local_path(BASE_FOLDER)
    return checkpoint.local_path(TOKENIZER_FOLDER)


def tokenizer_for(model: ModelConfig, options: CheckpointConfig, start: Start) -> Tokenizer | None:
    """Loads the configured tokenizer. A run that began in the "format 1" mode stays in it, to keep its tokens."""
    is_new_run = not start.is_own and options.allow_tokenizer_change and options.initial_load_model_only
    saved_fingerprint = start.manifest.tokenizer_fingerprint if start.manifest and not is_new_run else None
    try:
        tokenizer = configured_tokenizer(model)
    except UserError:
        if legacy := _format_1_tokenizer(model, saved_fingerprint):
            return legacy
        raise
    if tokenizer is None:
        return None
    differs_from_saved = saved_fingerprint is not None and saved_fingerprint != tokenizer.fingerprint
    if differs_from_saved and (legacy := _format_1_tokenizer(model, saved_fingerprint)):
        return legacy
    if tokenizer.rebuilt_by_class:
        logger.info(
            f"{tokenizer.name} is loaded as transformers 5's {tokenizer.rebuilt_by_class}, which splits text by its "
            f"own rules. For the rules in tokenizer.json, set model.tokenizer_path to that file in {tokenizer.folder}."
        )
    if mismatch := tokenizer.transformers_mismatch():
        logger.warning(mismatch)
    return tokenizer


def _format_1_tokenizer(model: ModelConfig, saved_fingerprint: str | None) -> Tokenizer | None:
    """The configured tokenizer in the "format 1" mode, if that is what the checkpoint was trained with."""
    if not saved_fingerprint:
        return None
    try:
        tokenizer = configured_tokenizer(model, "format 1")
    except UserError:
        return None
    if tokenizer is None or tokenizer.fingerprint != saved_fingerprint:
        return None
    logger.warning(
        f"The checkpoint was trained with {tokenizer.name} as an earlier release loaded it, and this run keeps that "
        "behaviour. Its tokens can differ from transformers' for added tokens and long documents. To switch, start a "
        "new run with checkpoint.initial_load_path and checkpoint.allow_tokenizer_change."
    )
    return tokenizer


def chat_template_for(model: ModelConfig, tokenizer: Tokenizer | None, start: Start) -> ChatTemplate | None:
    """Loads model.chat_template, or else the template that the checkpoint was tuned with, or else the tokenizer's."""
    location = model.chat_template
    if tokenizer is None:
        if location:
            raise UserError("model.chat_template needs a tokenizer that fits the model. Set model.tokenizer_path.")
        return None
    settings_folder = tokenizer_settings_folder(tokenizer)
    saved_location = start.manifest.config["model"].get("chat_template") if start.manifest else None
    was_deleted = location and location == saved_location and not user_path(location).exists()

    if location and not was_deleted:
        origin = location
        sources = {"default": read_text(user_path(location))}
    else:
        origin = tokenizer.name
        sources = templates_in(settings_folder) if settings_folder and not location else {}
        if saved_sources := _overriding_saved_templates(model, tokenizer, start, sources):
            origin = str(start.path)
            sources = saved_sources
    if not sources:
        if location:
            raise UserError(f"model.chat_template: {location} does not exist.")
        return None

    template = ChatTemplate(origin, sources, tokenizer, settings_folder)
    logger.info(f"Chat template: from {origin}" + (f", as {location} no longer exists" if was_deleted else ""))
    if template.end_of_turn_id is None:
        logger.warning(
            f"The chat template ends an answer with {template.ending!r}, which holds no special token of the "
            f"tokenizer ({tokenizer.name}). Other programs will not know where an exported model's answer stops."
        )
    return template


def _overriding_saved_templates(
    model: ModelConfig, tokenizer: Tokenizer, start: Start, tokenizer_sources: dict[str, str]
) -> dict[str, str]:
    """The checkpoint's templates, if the tokenizer has none or the checkpoint was tuned with others. Otherwise {}."""
    manifest = start.manifest
    if not (manifest and start.path and manifest.tokenizer_fingerprint == tokenizer.fingerprint):
        return {}
    saved_keys = manifest.config["model"]
    was_tuned = saved_keys.get("chat_template") or manifest.run.data["has_conversations"]
    keeps_tokenizer_path = model.tokenizer_path in (None, saved_keys.get("tokenizer_path"))
    saved_sources = templates_in(start.hugging_face_folder)
    if not tokenizer_sources or (was_tuned and keeps_tokenizer_path and saved_sources != tokenizer_sources):
        return saved_sources
    return {}


def tokenizer_settings_folder(tokenizer: Tokenizer) -> Path | None:
    """The folder with the tokenizer's full tokenizer_config.json. In a checkpoint, that is base/, not tokenizer/."""
    folder = tokenizer.folder
    if folder and folder.name == TOKENIZER_FOLDER and (folder.parent / MANIFEST_FILE).exists():
        return folder.parent / BASE_FOLDER
    return folder
