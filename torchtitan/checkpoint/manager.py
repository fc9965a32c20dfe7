# TRANSITIONAL
from types import SimpleNamespace
from typing import Any

from torchtitan.checkpoint.compatibility import check_start
from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.restore import restore_on_all_ranks
from torchtitan.checkpoint.start import archive_abandoned_checkpoints


class CheckpointManager:
    def __init__(self, config: Any, start: Any, run: Any, tokenizer: Any, world: Any) -> None:
        self.start, self.world = start, world
        self.history = SimpleNamespace(folder=CheckpointFolder(config.checkpoint_folder))
        self.seed = None if start.path else config.debug.seed
        check_start(start, config, run, tokenizer if run.data["has_text"] else None)

    def restore(self, whole_model: Any, weights: Any, states: Any) -> Any:
        return restore_on_all_ranks(self.start, weights, whole_model.saved_sizes(), states, self.world.host)

    def archive_later_checkpoints(self, descriptions: Any) -> bool:
        return archive_abandoned_checkpoints(self.start, self.history.folder, descriptions)
