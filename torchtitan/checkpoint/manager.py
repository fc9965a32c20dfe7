"""A run's checkpoints from the outside: find the start, load it, and hand out the saver."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.candidates import history_of
from torchtitan.checkpoint.history import Branch
from torchtitan.checkpoint.hugging_face.base_model import carried_files
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.restore import check_start, restore
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.start import choose_start
from torchtitan.checkpoint.state import ModelState
from torchtitan.config.schema import Config
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder


class CheckpointManager:
    """Made before the weights are, so that a bad start is refused early and loaded weights are not drawn first."""

    def __init__(self, config: Config, run: RunIdentity, tokenizer: Tokenizer | None, world: World) -> None:
        self.config, self.run, self.tokenizer, self.world = config, run, tokenizer, world
        self.history = history_of(config)
        self.folder = self.history.folder
        self.start = choose_start(config, self.history, world.host)
        as_applied = config.with_values({"checkpoint.exclude_from_loading": self.start.excluded})
        check_start(self.start, as_applied, run, tokenizer if run.data["has_text"] else None)

    @property
    def seed(self) -> int | None:
        """For the initial weights, unless they will be loaded."""
        return None if self.start.path else self.config.debug.seed

    def restore(self, whole_model: Decoder, parts: Sequence[Decoder], states: Mapping[str, Stateful]) -> Saver:
        """Load the start into the parts and the states. The saver then saves the same."""
        weights, excluded = ModelState(parts), self.start.excluded
        sizes = whole_model.saved_sizes()
        self.world.host.on_all(lambda: restore(self.start, weights, sizes, states, excluded))
        self.start = replace(self.start, tensors=None)  # a large model's metadata takes gigabytes
        carried = self.world.host.on_first(lambda: carried_files(self.config, self.start.path))
        return Saver(self.config, self.run, self.tokenizer, self.folder, weights, states, self.world, carried)

    def leave_later_saves(self, step: int, descriptions: Iterable[Path]) -> bool:
        """Set aside the saves after the step that this run went on from, and say whether there were any.

        For rank 0 to call, once the run has trained.
        """
        start = self.start
        counts_anew = start.is_resume and "train_state" in start.excluded
        loaded = start.manifest.step if start.manifest and start.is_resume else None
        # A run that does not go on from the save of this step leaves them all.
        is_own = start.path == self.folder.of_step(step)
        later = [save for save in start.saves if save > step or not is_own]
        self.history.finish_moving()
        if later:
            reason = "the step count began anew" if counts_anew else "damaged"
            reason = f"the run went back to step {self.config.checkpoint.load_step}" if start.goes_back else reason
            self.history.set_aside(Branch(later, loaded, start.excluded, reason), descriptions)
        return bool(later)
