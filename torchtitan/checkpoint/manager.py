"""A run's checkpoints from the outside: check that this run can continue from its start, load it, and archive."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.changes import notes, refusals
from torchtitan.checkpoint.history import Branch, History
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.restore import restore
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.state import ModelState, SavedTensors
from torchtitan.config.schema import Config
from torchtitan.distributed.world import World
from torchtitan.errors import UserError, refuse
from torchtitan.hf.importing import hf_refusals
from torchtitan.models.decoder import Decoder
from torchtitan.models.registry import saved_shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger


class CheckpointManager:
    """Checks the start before the weights exist, so a bad one is refused early and none are drawn."""

    def __init__(
        self, config: Config, start: Start, run: RunIdentity, tokenizer: Tokenizer | None, world: World
    ) -> None:
        self.config, self.start, self.run, self.tokenizer, self.world = config, start, run, tokenizer, world
        self.history = History(config.checkpoint_folder)
        as_applied = config.with_values({"checkpoint.exclude_from_loading": start.excluded})
        check_start(start, as_applied, run, tokenizer if run.data["has_text"] else None)

    @property
    def seed(self) -> int | None:
        """The seed of the initial weights, unless they will be loaded."""
        return None if self.start.path else self.config.debug.seed

    def restore(self, whole_model: Decoder, weights: ModelState, states: Mapping[str, Stateful]) -> SavedTensors | None:
        """Load the start on all ranks. Returns the open checkpoint, if it has more than weights for this run."""
        opened: list[SavedTensors | None] = []
        self.world.host.on_all(lambda: opened.append(restore(self.start, weights, whole_model.saved_sizes(), states)))
        return opened[0]

    def archive_later_checkpoints(self, descriptions: Iterable[Path]) -> bool:
        """Move out of the history what this run does not continue, and say whether there was any.

        For rank 0 to call, once the run has trained.
        """
        start = self.start
        loaded = start.manifest.step if start.manifest and start.is_resume else None
        self.history.finish_moving()
        if later := start.steps_to_archive(self.history.folder):
            self.history.set_aside(Branch(later, loaded, start.excluded, self._reason_to_archive()), descriptions)
        return bool(later)

    def _reason_to_archive(self) -> str:
        if self.start.rolls_back:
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
    if config.checkpoint.create_seed_checkpoint and any(start.saved_steps):
        newest = start.saved_steps[0]
        raise UserError(f"checkpoint.create_seed_checkpoint is for a new run, but this one has step {newest}.")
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
