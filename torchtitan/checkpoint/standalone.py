"""Opens a step folder, or a Hugging Face folder, with no configuration at hand."""

from pathlib import Path

import torch

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.hugging_face.importing import HUB_FILES, has_own_head, load_hf_weights
from torchtitan.checkpoint.manifest import DCP_METADATA_FILE, MANIFEST_FILE, TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.state import ModelState, SavedTensors
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokenizers.loading import find_tokenizer
from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.llama.hugging_face import read_sizes
from torchtitan.models.registry import architecture
from torchtitan.models.shape import Shape
from torchtitan.utils.hub import local_folder


def open_step(folder: Path) -> tuple[Manifest, Tokenizer | None]:
    """Checks every file of the checkpoint first."""
    if not (folder / MANIFEST_FILE).exists():
        saves = [CheckpointFolder(path) for path in (folder, folder / "checkpoint")]
        newest = next((saved.of_step(step) for saved in saves for step in saved.steps()), None)
        hint = f"Name one step, such as {newest}." if newest else f"It has no {MANIFEST_FILE}."
        if (folder / DCP_METADATA_FILE).exists():
            hint += " To convert another trainer's, load it with initial_load_path and create_seed_checkpoint."
        raise UserError(f"{folder} is not a step folder. {hint}" if folder.exists() else f"{folder} does not exist.")
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    return manifest, find_tokenizer(str(folder / TOKENIZER_FOLDER), "FOLDER") if manifest.run.tokenizer else None


def load_model(location: str, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, Tokenizer | None]:
    folder = local_folder(location, "FOLDER", HUB_FILES)
    if (folder / "config.json").exists() and not (folder / MANIFEST_FILE).exists():
        stated = read_sizes(folder)
        stated["tie_embeddings"] = stated["tie_embeddings"] and not has_own_head(folder)  # as transformers decides
        model = _empty_model("llama3", Shape(**stated), device, dtype)
        sizes = {name: weight.shape for name, weight in model.named_weights()}
        load_hf_weights(folder, ModelState([model]), sizes)
        return model, find_tokenizer(str(folder), "FOLDER")
    manifest, tokenizer = open_step(folder)
    model = _empty_model(manifest.run.architecture, Shape(**manifest.run.shape), device, dtype)
    SavedTensors(folder).read({name: weight.detach() for name, weight in model.named_weights()})
    return model, tokenizer


def _empty_model(name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Decoder:
    with torch.device("meta"):
        model = architecture(name).build(shape).to(dtype)
    model.compute_dtype = dtype
    model.materialize(device, seed=None)
    return model.eval()
