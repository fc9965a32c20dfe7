"""What a run takes from its own checkpoint before it opens any data. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan.config.schema import Config, ModelConfig
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.data.tokenizers.loading import configured_tokenizer, is_missing
from torchtitan.errors import UserError
from torchtitan.files import user_path
from torchtitan.log import logger

BASE_FOLDER = "base"  # in a step folder


@dataclass(frozen=True)
class SavedAssets:
    folder: Path
    model: dict[str, Any]  # the configuration's table
    fingerprint: str | None

    @staticmethod
    def of(folder: Path) -> "SavedAssets | None":
        """None for a folder without a readable manifest, which is reported when the start is chosen."""
        try:
            manifest = json.loads((folder / "manifest.json").read_bytes())
            tokenizer = manifest["run"]["tokenizer"]
            return SavedAssets(folder, manifest["config"]["model"], tokenizer and tokenizer["fingerprint"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None


def _newest_save(config: Config) -> SavedAssets | None:
    found = (config.job.folder / config.checkpoint.folder).glob("step-*") if config.checkpoint.enable else ()
    steps = {int(number): path for path in found if (number := path.name.removeprefix("step-")).isdecimal()}
    return next(filter(None, (SavedAssets.of(steps[step]) for step in sorted(steps, reverse=True))), None)


def _initial_save(config: Config) -> SavedAssets | None:
    options = config.checkpoint
    is_step_folder = options.initial_load_path and not options.initial_load_in_hf
    return SavedAssets.of(user_path(str(options.initial_load_path))) if is_step_folder else None


def model_with_saved_assets(config: Config, *, quiet: bool = False) -> ModelConfig:
    """The model's keys, with the checkpoint's copies in place of a folder that it was saved with and that is gone."""
    model, saved = config.model, _newest_save(config) or _initial_save(config)
    if saved is None or not (saved.folder / BASE_FOLDER).is_dir():
        return model
    gone = [
        key
        for key in ("tokenizer_path", "hf_assets_path")
        if (location := getattr(model, key)) and location == saved.model.get(key) and is_missing(location)
    ]
    for key in () if quiet else gone:
        logger.warning(f"model.{key}: {getattr(model, key)} is gone, so the copy in {saved.folder} is used.")
    copies = {"hf_assets_path": str(saved.folder / BASE_FOLDER)} if "hf_assets_path" in gone else {}
    if saved.fingerprint and ("tokenizer_path" if model.tokenizer_path else "hf_assets_path") in gone:
        copies["tokenizer_path"] = str(saved.folder / "tokenizer")
    return model.model_copy(update=copies)


def run_tokenizer(config: Config, model: ModelConfig, *, quiet: bool = False) -> Tokenizer | None:
    """The configured tokenizer. A run that began with the format 1 reading of it keeps that, and so its tokens."""
    options, saved = config.checkpoint, _newest_save(config)
    if saved is None and not (options.allow_tokenizer_change and options.initial_load_model_only):
        saved = _initial_save(config)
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
