"""What a run takes from its own checkpoint before it opens any data. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.candidates import candidates
from torchtitan.checkpoint.manifest import MANIFEST_FILE, TOKENIZER_FOLDER, Damaged, Manifest
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.data.chat.template import ChatTemplate, templates_in
from torchtitan.data.mix_history import known_sources
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.data.tokenizers.loading import configured_tokenizer, is_missing
from torchtitan.errors import UserError
from torchtitan.utils.files import read_text, user_path
from torchtitan.utils.log import logger

BASE_FOLDER = "base"  # in a step folder


@dataclass(frozen=True)
class SavedAssets:
    folder: Path
    manifest: Manifest
    is_own: bool = False  # and not checkpoint.initial_load_path
    gives_data_position: bool = False
    step: int = 0  # that the run counts on from

    @staticmethod
    def of(folder: Path) -> "SavedAssets | None":
        """Those of a step folder, or None without a sound manifest, which is reported when the start is chosen."""
        try:
            return SavedAssets(folder, Manifest.read(folder))
        except Damaged:
            return None

    @property
    def model(self) -> dict[str, Any]:
        """The configuration's table."""
        return dict(self.manifest.config["model"])

    @property
    def fingerprint(self) -> str | None:
        return (self.manifest.run.tokenizer or {}).get("fingerprint")

    def has_sound_copies(self) -> bool:
        files = self.manifest.files
        copies = {name: files[name] for name in files if name.startswith((f"{BASE_FOLDER}/", f"{TOKENIZER_FOLDER}/"))}
        try:
            replace(self.manifest, files=copies).verify(self.folder)
        except Damaged:
            return False
        return True


def _expected_starts(config: Config) -> Iterator[SavedAssets]:
    """The candidates with a sound manifest. The run starts from the first whose files match their checksums."""
    for candidate in candidates(config):
        if saved := SavedAssets.of(candidate.path):
            weights_only = (
                saved.manifest.weights_only if candidate.is_own else config.checkpoint.initial_load_model_only
            )
            has_position = not weights_only and "dataloader" not in candidate.excluded
            counts_on = candidate.is_own if weights_only else "train_state" not in candidate.excluded
            step = saved.manifest.step if counts_on else 0
            yield replace(saved, is_own=candidate.is_own, gives_data_position=has_position, step=step)


def expected_start(config: Config) -> SavedAssets | None:
    """The save that the run will start from, unless its files turn out to be damaged."""
    return next(_expected_starts(config), None)


def saved_sources(config: Config) -> set[str]:
    """The identities of the data sources whose positions the run will take from a checkpoint."""
    saved = expected_start(config)
    if saved is None or not saved.gives_data_position:
        return set()
    return {source["identity"] for source in known_sources(saved.manifest.run.history)}


def _gone_since(saved: SavedAssets, model: ModelConfig) -> list[str]:
    has_copies = any(name.startswith(f"{BASE_FOLDER}/") for name in saved.manifest.files)
    return [
        key
        for key in ("tokenizer_path", "hf_assets_path")
        if has_copies
        and (location := getattr(model, key))
        and location == saved.model.get(key)
        and is_missing(location)
    ]


def model_with_saved_assets(config: Config, *, quiet: bool = False) -> ModelConfig:
    """The model's keys, with the checkpoint's copies in place of a folder that it was saved with and that is gone."""
    model = config.model
    for saved in _expected_starts(config):
        if not (gone := _gone_since(saved, model)) or saved.has_sound_copies():
            break
    else:
        return model
    for key in () if quiet else gone:
        logger.warning(f"model.{key}: {getattr(model, key)} is gone, so the copy in {saved.folder} is used.")
    copies = {"hf_assets_path": str(saved.folder / BASE_FOLDER)} if "hf_assets_path" in gone else {}
    if saved.fingerprint and ("tokenizer_path" if model.tokenizer_path else "hf_assets_path") in gone:
        copies["tokenizer_path"] = str(saved.folder / TOKENIZER_FOLDER)
    return model.model_copy(update=copies)


def run_tokenizer(config: Config, model: ModelConfig, *, quiet: bool = False) -> Tokenizer | None:
    """The configured tokenizer. A run that began with the format 1 reading of it keeps that, and so its tokens."""
    options, saved = config.checkpoint, expected_start(config)
    if saved and not saved.is_own and options.allow_tokenizer_change and options.initial_load_model_only:
        saved = None
    try:
        tokenizer = configured_tokenizer(model)
    except UserError:
        if not (earlier := _as_saved(model, saved)):
            raise
    else:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return tokenizer
        is_same = saved is None or saved.fingerprint == tokenizer.fingerprint
        if is_same or not (earlier := _as_saved(model, saved)):
            if not quiet:
                _log_reading(tokenizer)
            return tokenizer
    if not quiet:
        logger.warning(
            f"The checkpoint was trained with an earlier reading of {earlier.name}, whose tokens can differ from "
            "transformers' (added tokens, long documents), and this run keeps it. For today's, start a new run "
            "with checkpoint.initial_load_path and checkpoint.allow_tokenizer_change."
        )
    return earlier


def _as_saved(model: ModelConfig, saved: SavedAssets | None) -> Tokenizer | None:
    try:
        earlier = configured_tokenizer(model, "format 1") if saved else None
    except UserError:
        return None
    return earlier if saved and earlier and earlier.fingerprint == saved.fingerprint else None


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


def run_chat_template(config: Config, tokenizer: Tokenizer | None, *, quiet: bool = False) -> ChatTemplate | None:
    """model.chat_template, or else the one that the starting checkpoint was tuned with, or else the tokenizer's own."""
    model, location = config.model, config.model.chat_template
    if tokenizer is None:
        if location:
            raise UserError("model.chat_template needs a tokenizer that fits the model. Set model.tokenizer_path.")
        return None
    settings = _settings_folder(tokenizer)
    name, sources = tokenizer.name, templates_in(settings) if settings and not location else {}
    saved = next((saved for saved in _expected_starts(config) if saved.has_sound_copies()), None)
    is_gone = saved and location and location == saved.model.get("chat_template") and not user_path(location).exists()
    if location and not is_gone:
        name, sources = location, {"default": read_text(user_path(location))}
    elif saved and saved.fingerprint == tokenizer.fingerprint:
        was_tuned = saved.model.get("chat_template") or saved.manifest.run.data.get("has_conversations")
        keeps_tokenizer = model.tokenizer_path in (None, saved.model.get("tokenizer_path"))
        carried = templates_in(saved.folder / BASE_FOLDER)
        if carried and carried != sources and (not sources or (was_tuned and keeps_tokenizer)):
            name, sources = str(saved.folder), carried
    if not sources:
        if location:
            raise UserError(f"model.chat_template: {location} does not exist.")
        return None
    template = ChatTemplate(name, sources, tokenizer, settings)
    if not quiet:
        logger.info(f"Chat template: from {name}" + f", as {location} is gone" * bool(is_gone))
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
