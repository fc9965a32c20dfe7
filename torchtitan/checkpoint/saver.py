"""Writes checkpoints, at once or in the background."""

import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from torchtitan.checkpoint.candidates import without_one_time_keys
from torchtitan.checkpoint.exchange import by_first, together
from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.manifest import (
    CONFIG_FILE,
    METRICS_FILE,
    TOKENIZER_FOLDER,
    Manifest,
    size_and_crc,
    write_with_checksum,
)
from torchtitan.checkpoint.state import ModelState
from torchtitan.checkpoint.writer import Snapshot, Writer
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.distributed.device import mark_queued_work
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.lost_ranks import LostRank
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import JobError
from torchtitan.hf.exporting import export_checkpoint
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.files import flush_to_disk
from torchtitan.utils.log import logger


class HasState(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


class Saver:
    """Decides when a save is due, and writes the model and the other states as a step folder."""

    def __init__(
        self,
        config: Config,
        run: RunIdentity,
        tokenizer: Tokenizer | None,
        folder: CheckpointFolder,
        model: ModelState,
        states: Mapping[str, HasState],
        world: World,
        carried: Mapping[str, bytes],
    ) -> None:
        self.config, self.options, self.run, self.tokenizer = config, config.checkpoint, run, tokenizer
        self.folder, self.model, self.states, self.world = folder, model, states, world
        self.carried = carried
        self.is_on = self.options.saves
        self.last_saved: Path | None = None
        self._saved_at = time.monotonic()
        # A save in the background must not share a group with the training that goes on.
        self._host = HostGroup(config.comm.file_timeout_seconds)
        self._writer = Writer(self._host)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        return step % self.options.interval == 0 or (step == 1 and self.options.enable_first_step_checkpoint)

    def is_overdue(self) -> bool:
        """Whether interval_seconds has passed by this rank's clock; ranks must agree before they act on it."""
        seconds = self.options.interval_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(self, step: int, *, is_last: bool = False) -> None:
        """Save this step. On return the weights may change again, though a background write may still go on."""
        if not self.is_on:
            if is_last:
                together(self.world.host, lambda: _refuse_non_finite(self.model.state_dict(), step))
            return
        self.wait()
        weights_only = step == 0 or (is_last and self.options.last_save_model_only)
        weights = self.model.state_dict()
        if weights_only and is_last:
            dtype, buffers = getattr(torch, self.options.export_dtype), self.model.buffers()
            weights = {name: weight if name in buffers else weight.to(dtype) for name, weight in weights.items()}
        others = {} if weights_only else {entry: owner.state_dict() for entry, owner in self.states.items()}
        together(self.world.host, lambda: _refuse_non_finite(weights | others.get("optimizer", {}), step))
        snapshot = Snapshot.of(
            {(name,): weight for name, weight in weights.items()}
            | {(entry, key): item for entry, items in others.items() for key, item in items.items()}
        )
        descriptions = self._descriptions(step) if self._host.rank == 0 else {}
        if self.options.async_mode == "disabled":
            self._write(snapshot, descriptions, step, weights_only, is_last)
        else:
            staged = self._staged(snapshot)
            self._pending = self._thread.submit(self._write, staged, descriptions, step, weights_only, is_last)
        self._saved_at = time.monotonic()

    def _descriptions(self, step: int) -> dict[str, bytes]:
        """The files beside the tensors. With the metrics so far, a save carries its own history."""
        metrics = self.config.job.folder / METRICS_FILE
        return self._lasting_files | ({METRICS_FILE: metrics.read_bytes()} if step and metrics.exists() else {})

    @cached_property
    def _lasting_files(self) -> dict[str, bytes]:
        tokenizer = self.tokenizer.files() if self.tokenizer else {}
        files = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer.items()}
        return {**files, **self.carried, CONFIG_FILE: to_toml(without_one_time_keys(self.config)).encode()}

    def _staged(self, snapshot: Snapshot) -> Snapshot:
        # A copy that does not block goes to pinned memory, which torch keeps for the next save.
        pinned = self.options.async_mode == "async_with_pinned_mem"
        staged = snapshot.copied(lambda tensor: tensor.contiguous().to("cpu", non_blocking=pinned, copy=True))
        mark_queued_work(self.world.device)()
        return staged

    def _write(
        self, snapshot: Snapshot, descriptions: dict[str, bytes], step: int, weights_only: bool, is_last: bool
    ) -> None:
        host, started, draft = self._host, time.monotonic(), self.folder.draft_of(step)
        try:
            by_first(host, lambda: self.folder.new_draft(step))
            files = self._writer.write(snapshot, draft)
            manifest = Manifest(step, weights_only, self.run, to_table(self.config), files)
            by_first(host, lambda: self._commit(draft, manifest, descriptions))
        except LostRank as error:
            raise LostRank(f"Could not save step {step}; earlier checkpoints are intact. {error}") from None
        except (JobError, OSError) as error:
            if host.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            host.gather(None)  # no rank exits before the space is given back
            raise JobError(
                f"Could not save step {step} in {self.folder.path}: {error}. Is the disk full, or the folder "
                "not shared by all ranks? Earlier checkpoints are intact."
            ) from None
        self.last_saved = self.folder.of_step(step)
        logger.info(f"Saved {self.last_saved} in {time.monotonic() - started:.1f} s")
        if is_last and self.options.last_save_in_hf:
            _add_export(self.folder.of_step(step), host)

    def _commit(self, draft: Path, manifest: Manifest, descriptions: Mapping[str, bytes]) -> None:
        for name in manifest.files:
            (draft / name).stat()  # a rank may have written to a folder of this name on a disk of its own
        replace(manifest, files=manifest.files | _add_files(draft, descriptions)).write(draft)
        self.folder.commit(draft, manifest.step)
        self.folder.prune(self.options.keep_latest_k)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.wait()
        elif self._pending:
            # The save is still worth having, but a peer that it needs may be what failed.
            wait([self._pending], timeout=self.config.comm.train_timeout_seconds)
        self._thread.shutdown(wait=False)


def _refuse_non_finite(tensors: Mapping[str, Any], step: int) -> None:
    """Fail the job on a NaN or an infinity, as saves of such weights would push the good ones out."""
    shards = {name: local_shard(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    # The two extremes show any NaN or infinity, and need no temporary of the tensor's size.
    ends = {name: torch.stack(shard.aminmax()) for name, shard in shards.items() if shard.numel()}
    for name, pair in ends.items():
        if not pair.isfinite().all():
            raise JobError(
                f"After step {step}, {name} holds values that are not finite, so nothing was saved and the run "
                "has stopped. Any earlier checkpoints are intact. Lower optimizer.lr, or check the data and the "
                "loaded weights."
            )


def _add_files(draft: Path, files: Mapping[str, bytes]) -> dict[str, list[int]]:
    """Write the files, and return their sizes and checksums."""
    folders = {(draft / name).parent for name in files}
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    records = {name: write_with_checksum(draft / name, [content]) for name, content in files.items()}
    for folder in folders:
        flush_to_disk(folder)
    return records


def _add_export(folder: Path, host: HostGroup) -> None:
    """Add the Hugging Face files after the commit, so that a failed export costs no training."""
    try:
        own = export_checkpoint(folder, folder, host=host)
        shares = host.on_all(lambda: {name: size_and_crc(folder / name) for name in own})

        def list_in_manifest() -> None:
            manifest = Manifest.read(folder)
            added = {name: record for share in shares for name, record in share.items()}
            replace(manifest, files=manifest.files | added).write(folder)

        by_first(host, list_in_manifest)
    except (JobError, OSError) as error:
        if not isinstance(error, LostRank):
            host.gather(None)  # no rank exits before the export's draft is removed
        raise JobError(
            f"{folder} is saved, but checkpoint.last_save_in_hf failed: {error} Try again with `torchtitan export`."
        ) from None
