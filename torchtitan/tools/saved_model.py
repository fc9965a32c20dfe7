"""Resolves a step folder or a Hugging Face folder into a `Run`, for the commands that use a model without training it.

The result is the run that would start from those weights. So `eval` and `generate` get the tokenizer, the chat template
and the weights from the same code as training does.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from torchtitan.checkpoint.assets import saved_tokenizer_folder
from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.checkpoint.restore import restore
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.state import ModelState
from torchtitan.checkpoint.storage import MANIFEST_FILE, open_checkpoint
from torchtitan.checkpoint.verification import verify_step_folder
from torchtitan.config.schema import Config
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import UserError, refuse
from torchtitan.hf.importing import HUB_FILES, has_untied_head
from torchtitan.models.decoder import Decoder
from torchtitan.models.registry import architecture, formats, read_folder, saved_shape
from torchtitan.models.shape import Shape, complete_shape
from torchtitan.run import Run
from torchtitan.tokenizers.settings import MODEL_CONFIG_FILE
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location, user_location


def resolve_saved_model(
    location: str, config: Config | None = None, host: HostGroup | None = None, *, ema: bool = False
) -> Run:
    """`location` is a step folder, a Hugging Face folder or a hub name. All ranks of `host` must call this.

    The model's family and sizes come from the folder, and keys that are set in `config.model` override the sizes.
    With `ema`, the run starts from the checkpoint's EMA instead of its weights.
    """
    config = config or Config()
    folder = user_location(location)
    if isinstance(folder, Path):
        folder = local_folder(location, "FOLDER", HUB_FILES)
    folder = find_attempt(folder)
    if isinstance(folder, Path) and (folder / MODEL_CONFIG_FILE).exists() and not (folder / MANIFEST_FILE).exists():
        if ema:
            raise UserError(f"{location} is a Hugging Face model, which has no EMA. Leave out --ema.")
        start = Start(folder, is_hugging_face=True)
        family, shape = _hugging_face_model(folder, config.model.name)
    else:
        manifest = verify_step_folder(folder, host)
        start = Start(folder, manifest, takes_ema=ema)
        family = manifest.run.architecture
        shape = saved_shape(family, manifest.run.shape)

    if "name" in config.model.model_fields_set and config.model.name != family:
        raise UserError(f"model.name is {config.model.name}, but {folder} holds a {family}. Leave model.name out.")
    values: dict[str, Any] = {
        "model.name": family,
        "checkpoint.initial_load_path": str(folder),
        "checkpoint.initial_load_in_hf": start.is_hugging_face,
    }
    if config.model.tie_embeddings is None:
        values["model.tie_embeddings"] = shape.tie_embeddings  # config.json can be wrong about it
    config = config.with_values(values | _tokenizer_values(config, folder, start.manifest))
    return Run(config, start, complete_shape(asdict(shape), config.model, None, type(shape)))


def _hugging_face_model(folder: Path, preferred_family: str) -> tuple[str, Shape]:
    family, sizes = read_folder(folder, preferred_family)
    if sizes["tie_embeddings"] and has_untied_head(folder, formats()[family]):
        sizes["tie_embeddings"] = False  # transformers also trusts the weights over config.json
    shape = architecture(family).shape_type(**sizes)
    refuse(f"{folder / MODEL_CONFIG_FILE}: {problem}" for problem in shape.problems())
    return family, shape


def _tokenizer_values(config: Config, folder: Location, manifest: Manifest | None) -> dict[str, Any]:
    """The config values that select the saved model's tokenizer, unless the user names another."""
    model = config.model
    if manifest is None or manifest.run.tokenizer is None:
        # A checkpoint without a tokenizer takes this path too, so text is refused and not read as bytes.
        local = open_checkpoint(folder).local_path(MANIFEST_FILE).parent
        return {"model.hf_assets_path": model.hf_assets_path or str(local)}
    saved_keys = manifest.config["model"]
    if manifest.run.data["has_text"] or "tokenizer_path" in saved_keys or "hf_assets_path" in saved_keys:
        names_another = model.tokenizer_path not in (None, saved_keys.get("tokenizer_path"))
        return {} if names_another else {"model.tokenizer_path": str(saved_tokenizer_folder(folder))}
    # The run trained on token files, so the byte tokenizer in its checkpoint is only a placeholder.
    if not (model.tokenizer_path or model.hf_assets_path):
        logger.warning(
            "The run named no tokenizer for its token files, so text would be read as plain bytes. "
            "Set model.tokenizer_path to the tokenizer that made them."
        )
    return {"checkpoint.allow_tokenizer_change": True}


def load_model(run: Run, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Builds the whole model on one device in eval mode, and loads the run's starting weights into it."""
    with torch.device("meta"):
        model = architecture(run.model.name).build(run.shape).to(dtype)
    model.compute_dtype = dtype
    model.materialize(device, seed=None)
    restore(run.start, ModelState([model]), model.saved_sizes(), {})
    return model.eval()
