"""Opens a step folder, or a Hugging Face folder, with no configuration at hand."""

from dataclasses import dataclass
from pathlib import Path

import torch

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.manifest import DCP_METADATA_FILE, MANIFEST_FILE, TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.state import ModelState, SavedTensors
from torchtitan.errors import UserError, refuse
from torchtitan.hf.importing import HUB_FILES, has_own_head, load_hf_weights
from torchtitan.models.decoder import Decoder
from torchtitan.models.registry import architecture, formats, read_folder, saved_shape
from torchtitan.models.shape import Shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.utils.hub import local_folder


@dataclass(frozen=True)
class SavedModel:
    """A model on disk whose weights have not been read."""

    folder: Path
    name: str  # of its family
    shape: Shape
    manifest: Manifest | None  # None in a Hugging Face folder


def find_model(location: str, preferred_family: str = "") -> SavedModel:
    folder = local_folder(location, "FOLDER", HUB_FILES)
    if (folder / MANIFEST_FILE).exists() or not (folder / "config.json").exists():
        manifest = _manifest_of(folder)
        name = manifest.run.architecture
        return SavedModel(folder, name, saved_shape(name, manifest.run.shape), manifest)
    name, sizes = read_folder(folder, preferred_family)
    if sizes["tie_embeddings"] and has_own_head(folder, formats()[name]):
        sizes["tie_embeddings"] = False  # as transformers decides
    shape = architecture(name).shape_type(**sizes)
    refuse(f"{folder / 'config.json'}: {problem}" for problem in shape.problems())
    return SavedModel(folder, name, shape, None)


def _manifest_of(folder: Path) -> Manifest:
    if not (folder / MANIFEST_FILE).exists():
        saves = [CheckpointFolder(path) for path in (folder, folder / "checkpoint")]
        newest = next((saved.of_step(step) for saved in saves for step in saved.steps()), None)
        hint = f"Name one step, such as {newest}." if newest else f"It has no {MANIFEST_FILE}."
        if (folder / DCP_METADATA_FILE).exists():
            hint += " To convert another trainer's, load it with initial_load_path and create_seed_checkpoint."
        raise UserError(f"{folder} is not a step folder. {hint}" if folder.exists() else f"{folder} does not exist.")
    return Manifest.read(folder)


def open_step(folder: Path) -> tuple[Manifest, Tokenizer | None]:
    """Checks every file of the checkpoint first."""
    manifest = _manifest_of(folder)
    manifest.verify(folder)
    return manifest, find_tokenizer(str(folder / TOKENIZER_FOLDER), "FOLDER") if manifest.run.tokenizer else None


def load_model(location: str, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, Tokenizer | None]:
    saved = find_model(location)
    tokenizer = open_step(saved.folder)[1] if saved.manifest else find_tokenizer(str(saved.folder), "FOLDER")
    model = _empty_model(saved.name, saved.shape, device, dtype)
    if saved.manifest:
        SavedTensors(saved.folder).read({name: tensor.detach() for name, tensor in ModelState([model]).tensors()})
    else:
        load_hf_weights(saved.folder, ModelState([model]), model.saved_sizes())
    return model, tokenizer


def _empty_model(name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Decoder:
    with torch.device("meta"):
        model = architecture(name).build(shape).to(dtype)
    model.compute_dtype = dtype
    model.materialize(device, seed=None)
    return model.eval()
