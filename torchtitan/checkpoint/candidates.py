"""The checkpoints that a run may start from, in order of preference. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan.checkpoint.folder import was_finished
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.manifest import Damaged, Manifest
from torchtitan.config.render import changed_keys
from torchtitan.config.schema import KEYS, Config
from torchtitan.utils.files import user_path

# A request to roll back or to reset state. It applies once: the same command then resumes as usual.
ONE_TIME_KEYS = ("checkpoint.load_step", "checkpoint.exclude_from_loading", "checkpoint.branch")
# The same request with other values of these keys is a new request.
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
    excluded: list[str]  # the state that is reset
    reason: Literal["request applied", "origin", "load_step", "newest", "initial_load_path"]

    @property
    def may_be_skipped(self) -> bool:
        return self.reason in ("request applied", "newest")

    @property
    def is_own(self) -> bool:
        return self.reason != "initial_load_path"


def without_one_time_keys(config: Config) -> Config:
    """For a run's config.toml, which other runs extend. A checkpoint's manifest keeps the request."""
    return config.with_values({key: KEYS[key].default for key in ONE_TIME_KEYS})


def candidates(config: Config) -> Iterator[Candidate]:
    """The run's own checkpoints, and then the one that it was given. It starts from the first that is not corrupt."""
    options = config.checkpoint
    if options.enable:
        yield from _own_checkpoints(config)
    if options.initial_load_path and not options.initial_load_in_hf and options.load_step < 0:
        yield Candidate(user_path(options.initial_load_path), options.exclude_from_loading, "initial_load_path")


def _own_checkpoints(config: Config) -> Iterator[Candidate]:
    options, history = config.checkpoint, History(config.checkpoint_folder)
    saves = [path for path in map(history.folder.of_step, history.steps()) if was_finished(path)]
    excluded, offered = options.exclude_from_loading, set()
    if (options.load_step >= 0 or excluded) and options.saves:
        # If this very command wrote the newest checkpoints, it has rolled back already, and now resumes.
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
    """The newest checkpoints, as far back as they were written with the same request and the same training keys."""
    for path in saves:
        try:
            changed = changed_keys(Manifest.read(path).config, config)
        except Damaged:
            continue
        if config.model.flavor == "auto":  # the family comes from config.json, and is resolved after the start
            changed.pop("model.name", None)
        if any(map(_makes_another_request, changed)):
            return
        yield path


def _makes_another_request(key: str) -> bool:
    is_a_plugins = key.partition(".")[0] not in Config.model_fields
    return is_a_plugins or (key.startswith(ONE_TIME_KEYS + _TRAINING) and not key.startswith(_EXECUTION))
