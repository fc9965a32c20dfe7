"""A run's checkpoints from the outside. A resume has three steps:

1. Which save: `choose_start` takes the first of `candidates` that matches its checksums.
2. Is it the same run: `check_start` refuses or logs each of the `changes`.
3. Load: `restore` fills the weights and the other states, in any layout.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.changes import notes, refusals
from torchtitan.checkpoint.history import Branch, History
from torchtitan.checkpoint.hugging_face.base_model import carried_files
from torchtitan.checkpoint.hugging_face.importing import hf_refusals
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.restore import restore
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.start import Start, choose_start
from torchtitan.checkpoint.state import ModelState
from torchtitan.config.schema import Config
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.distributed.world import World
from torchtitan.errors import UserError, refuse
from torchtitan.models.decoder import Decoder
from torchtitan.models.registry import saved_shape
from torchtitan.utils.log import logger


class CheckpointManager:
    """Chooses and checks the start before the weights exist, so a bad one is refused early and none are drawn."""

    def __init__(self, config: Config, run: RunIdentity, tokenizer: Tokenizer | None, world: World) -> None:
        self.config, self.run, self.tokenizer, self.world = config, run, tokenizer, world
        self.history = History(config.checkpoint_folder)
        self.start = choose_start(config, world.host)
        as_applied = config.with_values({"checkpoint.exclude_from_loading": self.start.excluded})
        check_start(self.start, as_applied, run, tokenizer if run.data["has_text"] else None)

    @property
    def seed(self) -> int | None:
        """The seed of the initial weights, unless they will be loaded."""
        return None if self.start.path else self.config.debug.seed

    def restore(self, whole_model: Decoder, parts: Sequence[Decoder], states: Mapping[str, Stateful]) -> Saver:
        """Load the start into the parts and the states. The saver then saves the same."""
        weights = ModelState(parts)
        sizes = whole_model.saved_sizes()
        self.world.host.on_all(lambda: restore(self.start, weights, sizes, states))
        self.start = replace(self.start, tensors=None)  # a large model's metadata takes gigabytes
        is_chat = self.run.data["has_conversations"]
        carried = self.world.host.on_first(
            lambda: carried_files(self.config, self.start.path, has_conversations=is_chat)
        )
        return Saver(self.config, self.run, self.tokenizer, self.history.folder, weights, states, self.world, carried)

    def leave_later_saves(self, step: int, descriptions: Iterable[Path]) -> bool:
        """Set aside the saves after the step that this run went on from, and say whether there were any.

        For rank 0 to call, once the run has trained.
        """
        start = self.start
        loaded = start.manifest.step if start.manifest and start.is_resume else None
        # A run that does not go on from the save of this step leaves them all.
        is_own = start.path == self.history.folder.of_step(step)
        later = [save for save in start.saves if save > step or not is_own]
        self.history.finish_moving()
        if later:
            self.history.set_aside(Branch(later, loaded, start.excluded, self._why_saves_are_left()), descriptions)
        return bool(later)

    def _why_saves_are_left(self) -> str:
        if self.start.goes_back:
            return f"the run went back to step {self.config.checkpoint.load_step}"
        if self.start.is_resume and "train_state" in self.start.excluded:
            return "the step count began anew"
        return "damaged"


def check_start(start: Start, config: Config, run: RunIdentity, text_tokenizer: Tokenizer | None) -> None:
    """Refuse a start that this run cannot go on from, and log what has changed since."""
    if start.is_hugging_face and start.path:
        refuse(hf_refusals(start.path, config, saved_shape(run.architecture, run.shape), text_tokenizer))
    if config.checkpoint.create_seed_checkpoint and (start.is_resume or not start.weights_only):
        raise UserError(f"checkpoint.create_seed_checkpoint is for a new run, but this one goes on from {start.path}.")
    if config.checkpoint.create_seed_checkpoint and any(start.saves):
        raise UserError(f"checkpoint.create_seed_checkpoint is for a new run, but this one has step {start.saves[0]}.")
    if start.manifest is None:
        return
    if start.is_resume and start.weights_only and start.manifest.step < config.training.steps:
        raise UserError(
            f"{start.path} holds only weights, so training cannot go on from it exactly. Resume an earlier "
            f"step with checkpoint.load_step, or start a new job.dump_folder with checkpoint.initial_load_path."
        )
    problems = refusals(
        start.manifest.run, run, config.checkpoint, weights_only=start.weights_only, is_resume=start.is_resume
    )
    refuse(f"{start.path}: {problem}" for problem in problems)
    for change in notes(start.manifest, config, run, weights_only=start.weights_only):
        logger.warning(f"Changed since the checkpoint: {change}.")
