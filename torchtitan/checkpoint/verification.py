"""Checks that a path is an intact checkpoint, and says what it is instead if it is not. Imports no torch."""

from typing import TYPE_CHECKING

from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.manifest import CorruptCheckpoint, Manifest
from torchtitan.checkpoint.storage import (
    ATTEMPT_NAME,
    DCP_METADATA_FILE,
    MANIFEST_FILE,
    CheckpointFiles,
    open_checkpoint,
    open_storage,
)
from torchtitan.errors import UserError
from torchtitan.utils.remote import Location, Url

if TYPE_CHECKING:
    from torchtitan.checkpoint.state import CheckpointReader
    from torchtitan.distributed.host import HostGroup


def verify_step_folder(folder: Location, host: "HostGroup | None" = None) -> Manifest:
    """Verify a checkpoint of ours, as `find_attempt` returned it. The ranks of `host` share the reading."""
    from torchtitan.distributed.host import HostGroup  # imports torch

    checkpoint = open_checkpoint(folder)
    if checkpoint.exists(MANIFEST_FILE):
        return verified_manifest(folder, host or HostGroup.single_process())
    if not folder.exists():
        raise UserError(f"{folder} does not exist.")
    storages = [open_storage(path) for path in (folder, folder / "checkpoint")]
    newest = next((storage.checkpoint(step).path for storage in storages for step in storage.steps()), None)
    hint = f"Name one step, such as {newest}." if newest else f"It has no {MANIFEST_FILE}."
    if any(map(ATTEMPT_NAME.fullmatch, checkpoint.list_names())):
        hint = _attempts_hint(checkpoint)
    elif isinstance(folder, Url) and checkpoint.exists("config.json"):
        hint = "A Hugging Face folder cannot be read from a URL, so download it first."
    elif checkpoint.exists(DCP_METADATA_FILE):
        hint += " To convert another trainer's checkpoint, use initial_load_path with create_seed_checkpoint."
    raise UserError(f"{folder} is not a step folder. {hint}")


def verified_manifest(path: Location, host: "HostGroup") -> Manifest:
    manifest = host.on_rank_zero(lambda: Manifest.read(path))
    host.on_all_ranks(lambda: manifest.verify(path, host.rank, host.size))
    return manifest


def find_initial_checkpoint(initial_load_path: Location) -> Location:
    if isinstance(initial_load_path, Url):
        initial_load_path.check_access("checkpoint.initial_load_path")
    checkpoint, storage = open_checkpoint(find_attempt(initial_load_path)), open_storage(initial_load_path)
    if checkpoint.is_committed():
        return checkpoint.path
    names = checkpoint.list_names()
    if steps := storage.steps():
        hint = f"Name one step, such as {storage.checkpoint(steps[0]).path}."
    elif any(map(ATTEMPT_NAME.fullmatch, names)):
        hint = _attempts_hint(checkpoint)
    elif any(name.endswith(".safetensors") for name in names):
        download = "download it and " if isinstance(initial_load_path, Url) else ""
        hint = f"For a Hugging Face folder, {download}add --checkpoint.initial_load_in_hf."
    else:
        hint = f"It has no {DCP_METADATA_FILE}." if names else "That folder does not exist, or is empty."
    raise UserError(f"checkpoint.initial_load_path: {initial_load_path} is not a checkpoint. {hint}")


def _attempts_hint(step_folder: CheckpointFiles) -> str:
    attempts = [str(step_folder.path / name) for name in step_folder.list_names() if ATTEMPT_NAME.fullmatch(name)]
    return f"Its attempts are archived or incomplete. To load an archived one, name it: {', '.join(attempts)}."


def open_foreign_checkpoint(path: Location) -> "CheckpointReader":
    """Another program's DCP checkpoint has no checksums, so all that can be checked is that its metadata unpickles."""
    from torchtitan.checkpoint.state import CheckpointReader  # imports torch

    try:
        return CheckpointReader(path)
    except UserError as error:
        raise CorruptCheckpoint(str(error)) from None
