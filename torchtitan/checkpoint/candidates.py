"""Which of its own saves a run starts from, in order of preference. Imports no torch.

The choice of the start and all that looks at a save before it go by this one order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.manifest import DCP_METADATA_FILE, MANIFEST_FILE, Damaged, Manifest
from torchtitan.checkpoint.request import has_request, is_same_request
from torchtitan.config.render import to_table
from torchtitan.config.schema import Config


@dataclass(frozen=True)
class Candidate:
    path: Path
    excluded: list[str]  # the state that starts afresh
    reason: Literal["request applied", "origin", "load_step", "newest"]

    @property
    def may_be_passed_over(self) -> bool:
        return self.reason in ("request applied", "newest")


def history_of(config: Config) -> History:
    return History(CheckpointFolder(config.job.folder / config.checkpoint.folder))


def was_finished(path: Path) -> bool:
    """Either file is written last, so a folder with neither is a save that never ended."""
    return (path / MANIFEST_FILE).exists() or (path / DCP_METADATA_FILE).exists()


def candidates(config: Config) -> Iterator[Candidate]:
    """The run starts from the first that is not damaged."""
    options, history = config.checkpoint, history_of(config)
    if not options.enable:
        return
    saves = [path for path in map(history.folder.of_step, history.steps()) if was_finished(path)]
    excluded, offered = options.exclude_from_loading, set()
    # Where the newest saves come from this very command, it has gone back already, and now goes on.
    for path in _made_by(config, saves) if has_request(options) and not options.load_only else ():
        offered.add(path)
        yield Candidate(path, [], "request applied")
    origin = None if saves else history.origin()
    if origin and options.load_step in (-1, origin[1].loaded_step):
        yield Candidate(origin[0], list(dict.fromkeys(origin[1].excluded + excluded)), "origin")
    elif options.load_step < 0:
        yield from (Candidate(path, excluded, "newest") for path in saves if path not in offered)
    elif (path := history.folder.of_step(options.load_step)) in saves:
        yield Candidate(path, excluded, "load_step")


def _made_by(config: Config, saves: list[Path]) -> Iterator[Path]:
    """The newest saves, as far back as this request made them."""
    table = to_table(config)
    for path in saves:
        try:
            if not is_same_request(Manifest.read(path).config, table):
                return
        except Damaged:
            continue
        yield path
