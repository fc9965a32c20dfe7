"""A run's checkpoints from the outside: find the start, load it, and hand out the saver."""

from collections.abc import Mapping, Sequence

from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.base_model import carried_files
from torchtitan.checkpoint.folder import CheckpointFolder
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
        self.folder = CheckpointFolder(config.job.folder / config.checkpoint.folder)
        self.start = choose_start(config, self.folder, world.host)
        check_start(self.start, config, run, tokenizer if run.data["has_text"] else None)

    @property
    def seed(self) -> int | None:
        """For the initial weights, unless they will be loaded."""
        return None if self.start.path else self.config.debug.seed

    def restore(self, whole_model: Decoder, parts: Sequence[Decoder], states: Mapping[str, Stateful]) -> Saver:
        """Load the start into the parts and the states. The saver then saves the same."""
        weights, excluded = ModelState(parts), self.config.checkpoint.exclude_from_loading
        sizes = {name: weight.shape for name, weight in whole_model.named_weights()}
        self.world.host.on_all(lambda: restore(self.start, weights, sizes, states, excluded))
        device, damaged = self.world.device, self.start.damaged_steps
        carried = self.world.host.on_first(lambda: carried_files(self.config, self.start.path))
        return Saver(self.config, self.run, self.tokenizer, self.folder, weights, states, device, damaged, carried)
