"""The checkpoints that a run may start from, in order of preference. Imports no torch.

The choice of the start, and all that looks at a save before it, go by this one order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan.checkpoint.folder import was_finished
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.manifest import Damaged, Manifest
from torchtitan.config.render import changed_keys
from torchtitan.config.schema import Config
from torchtitan.utils.files import user_path

# load_step and exclude_from_loading apply once to each request: these keys, with the training that follows.
_REQUEST = ("checkpoint.load_step", "checkpoint.exclude_from_loading", "checkpoint.branch")
_TRAINING = ("model.", "optimizer.", "lr_scheduler.", "training.", "debug.seed")
# These say how long or in what way the same training is carried out, so a restart may change them.
_EXECUTION = (
    "model.print_after_conversion",
    "optimizer.implementation",
    "optimizer.early_step_in_backward",
    "training.steps",
    "training.max_tokens",
    "training.epochs",
    "training.local_batch_size",
    "training.max_skipped_steps",
    "training.loss_chunk_tokens",
    "training.enable_cpu_offload",
    "training.data_cache_path",
    "training.dataloader.",
    "training.gc_",
)


@dataclass(frozen=True)
class Candidate:
    path: Path
    excluded: list[str]  # the state that starts afresh
    reason: Literal["request applied", "origin", "load_step", "newest", "initial_load_path"]

    @property
    def may_be_passed_over(self) -> bool:
        return self.reason in ("request applied", "newest")

    @property
    def is_own(self) -> bool:
        return self.reason != "initial_load_path"


def candidates(config: Config) -> Iterator[Candidate]:
    """The run's own saves, and then the step folder that it was given. It starts from the first that is not damaged."""
    options = config.checkpoint
    if options.enable:
        yield from _own_saves(config)
    if options.initial_load_path and not options.initial_load_in_hf and options.load_step < 0:
        yield Candidate(user_path(options.initial_load_path), options.exclude_from_loading, "initial_load_path")


def _own_saves(config: Config) -> Iterator[Candidate]:
    options, history = config.checkpoint, History(config.checkpoint_folder)
    saves = [path for path in map(history.folder.of_step, history.steps()) if was_finished(path)]
    excluded, offered = options.exclude_from_loading, set()
    if (options.load_step >= 0 or excluded) and options.saves:
        # Where the newest saves come from this very command, it has gone back already, and now goes on.
        for path in _made_by_this_request(config, saves):
            offered.add(path)
            yield Candidate(path, [], "request applied")
    origin = None if saves else history.origin()
    if origin and options.load_step in (-1, origin[1].loaded_step):
        yield Candidate(origin[0], list(dict.fromkeys(origin[1].excluded + excluded)), "origin")
    elif options.load_step < 0:
        yield from (Candidate(path, excluded, "newest") for path in saves if path not in offered)
    elif (path := history.folder.of_step(options.load_step)) in saves:
        yield Candidate(path, excluded, "load_step")


def _made_by_this_request(config: Config, saves: list[Path]) -> Iterator[Path]:
    """The newest saves, as far back as they were made with the same start and the same training after it."""
    for path in saves:
        try:
            changed = changed_keys(Manifest.read(path).config, config)
        except Damaged:
            continue
        if any(map(_makes_another_request, changed)):
            return
        yield path


def _makes_another_request(key: str) -> bool:
    is_a_plugins = key.partition(".")[0] not in Config.model_fields
    return is_a_plugins or (key.startswith(_REQUEST + _TRAINING) and not key.startswith(_EXECUTION))
