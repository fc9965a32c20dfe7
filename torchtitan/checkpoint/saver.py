"""Saves checkpoints, either synchronously or in a background thread.

`Saver.save` checks the state for NaNs and takes a snapshot of it. For an asynchronous save, it copies the snapshot to
host memory and returns. `Saver._write` then follows the commit protocol of `storage.py`, and prunes old checkpoints.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from torchtitan.checkpoint.manifest import (
    CONFIG_FILE,
    METRICS_FILE,
    TOKENIZER_FOLDER,
    Manifest,
    RunIdentity,
    size_and_crc,
    write_with_checksum,
)
from torchtitan.checkpoint.one_time_keys import without_one_time_keys
from torchtitan.checkpoint.state import EMA_ENTRY, ModelState
from torchtitan.checkpoint.storage import MANIFEST_FILE, CheckpointStorage, open_checkpoint
from torchtitan.checkpoint.writer import Key, Snapshot, Writer
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.data.loader import HISTORY_KEY
from torchtitan.distributed.device import record_stream_event
from torchtitan.distributed.failures import LostRankError
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import JobError, cause_of
from torchtitan.hf.exporting import export_checkpoint
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location


class HasState(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


class Saver:
    """Decides when a checkpoint is due, and writes it. Use it as a context manager, which waits for the last write.

    `states` maps each top-level key of the checkpoint, such as "optimizer" or "dataloader", to the object that owns
    that state. `carried` maps relative paths to the Hugging Face files that every checkpoint includes.
    """

    def __init__(
        self,
        config: Config,
        run: RunIdentity,
        tokenizer: Tokenizer | None,
        storage: CheckpointStorage,
        model: ModelState,
        states: Mapping[str, HasState],
        world: World,
        carried: Mapping[str, bytes],
    ) -> None:
        self.config = config
        self.options = config.checkpoint
        self.run = run
        self.tokenizer = tokenizer
        self.storage = storage
        self.model = model
        self.states = states
        self.world = world
        self.carried = carried
        self.is_on = self.options.saves
        self.last_saved: Location | None = None
        self.rollback_step: int | None = None  # pruning keeps what a rollback to this step or a later one would load
        self._last_save_time = time.monotonic()
        # The background thread needs a process group of its own, because training continues to run collectives.
        self._host = HostGroup(config.comm.file_timeout_seconds)
        self._writer = Writer(self._host)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        return step % self.options.interval == 0 or (step == 1 and self.options.enable_first_step_checkpoint)

    def is_overdue(self) -> bool:
        """Whether interval_seconds has passed on this rank's clock. The ranks must agree before they act on it."""
        seconds = self.options.interval_seconds
        return seconds is not None and time.monotonic() - self._last_save_time >= seconds

    def save(self, step: int, *, is_last: bool = False) -> None:
        """Save this step. Collective. When it returns, training may change the state, even if the write is not done."""
        if not self.is_on:
            if is_last:  # a run that ends with NaNs in its weights has failed, whether it saves them or not
                self.world.host.on_all_ranks(lambda: _require_finite(self.model.state_dict(), step))
            return
        self.wait()
        weights_only = step == 0 or (is_last and self.options.last_save_model_only)
        weights = self.model.state_dict()
        if weights_only and is_last:
            dtype, buffers = getattr(torch, self.options.export_dtype), self.model.buffers()
            weights = {name: weight if name in buffers else weight.to(dtype) for name, weight in weights.items()}
        states = {} if weights_only else {entry: owner.state_dict() for entry, owner in self.states.items()}
        if is_last and EMA_ENTRY in self.states:  # it is a result of the run, as the weights are
            states[EMA_ENTRY] = self.states[EMA_ENTRY].state_dict()
        self.world.host.on_all_ranks(lambda: _require_finite(_must_be_finite(weights, states), step))

        flat_state: dict[Key, Any] = {(name,): weight for name, weight in weights.items()}
        flat_state |= {(entry, key): value for entry, state in states.items() for key, value in state.items()}
        snapshot = Snapshot.of(flat_state)
        # Even a checkpoint with only weights records the data that they were trained on.
        loader_state = self.states["dataloader"].state_dict() if weights_only else states["dataloader"]
        run = self.run.with_history(loader_state[HISTORY_KEY])
        manifest = Manifest(step, weights_only, run, to_table(self.config), files={})
        extra_files = self._extra_files(step) if self._host.rank == 0 else {}
        if self.options.async_mode == "disabled":
            self._write(snapshot, manifest, extra_files, is_last)
        else:
            self._pending = self._thread.submit(self._write, self._stage(snapshot), manifest, extra_files, is_last)
        self._last_save_time = time.monotonic()

    def find_non_finite(self) -> str | None:
        """The name of a tensor for which `save` would refuse the current state, if any rank has one. Collective."""
        states = {entry: self.states[entry].state_dict() for entry in ("optimizer", EMA_ENTRY) if entry in self.states}
        state = _must_be_finite(self.model.state_dict(), states)
        return next(filter(None, self.world.host.on_all_ranks(lambda: _first_non_finite(state))), None)

    def wait(self) -> None:
        """Block until the background write has finished, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        """Like `wait`, but returns at once if the background write is still running."""
        if self._pending and self._pending.done():
            self.wait()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.wait()
        elif self._pending:
            # The checkpoint is still worth finishing, but a rank that it needs may have died, so limit the wait.
            wait([self._pending], timeout=self.config.comm.train_timeout_seconds)
        self._thread.shutdown(wait=False)

    def _extra_files(self, step: int) -> dict[str, bytes]:
        """The files besides the tensors. They include the metrics so far, which a resume or a rollback restores."""
        metrics = self.config.job.folder / METRICS_FILE
        return self._constant_files | ({METRICS_FILE: metrics.read_bytes()} if step and metrics.exists() else {})

    @cached_property
    def _constant_files(self) -> dict[str, bytes]:
        tokenizer_files = self.tokenizer.files() if self.tokenizer else {}
        files = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer_files.items()}
        return {**files, **self.carried, CONFIG_FILE: to_toml(without_one_time_keys(self.config)).encode()}

    def _stage(self, snapshot: Snapshot) -> Snapshot:
        """Copy the snapshot to host memory."""
        # A non-blocking copy allocates pinned memory, which torch caches for the next save.
        pinned = self.options.async_mode == "async_with_pinned_mem"
        staged = snapshot.copied(lambda tensor: tensor.contiguous().to("cpu", non_blocking=pinned, copy=True))
        wait_for_copies = record_stream_event(self.world.device)
        wait_for_copies()
        return staged

    def _write(self, snapshot: Snapshot, manifest: Manifest, extra_files: dict[str, bytes], is_last: bool) -> None:
        host, step = self._host, manifest.step
        started = time.monotonic()
        attempt = None
        try:
            attempt = host.on_rank_zero(lambda: self.storage.new_attempt(step))
            tensor_files = self._writer.write(snapshot, attempt)
            host.on_rank_zero(lambda: self._commit(attempt, replace(manifest, files=tensor_files), extra_files))
        except LostRankError as error:
            raise LostRankError(f"Could not save step {step}; earlier checkpoints are intact. {error}") from None
        except (JobError, OSError) as error:
            if attempt and host.rank == 0:
                self.storage.discard(attempt)
            host.barrier()  # a rank that exits ends the job, so none may exit before the disk space is freed
            is_local = isinstance(self.storage.path, Path)
            hint = " Is the disk full, or the folder not shared by all ranks?" if is_local else ""
            raise JobError(
                f"Could not save step {step} in {self.storage.path}: {cause_of(error)}.{hint} "
                "Earlier checkpoints are intact."
            ) from None
        self.last_saved = self.storage.committed_path(attempt, step)
        logger.info(f"Saved {self.last_saved} in {time.monotonic() - started:.1f} s")
        if is_last and self.options.last_save_in_hf:
            assert isinstance(self.last_saved, Path)  # the config checks refuse it with a URL
            _add_hugging_face_export(self.last_saved, host)

    def _commit(self, attempt: Location, manifest: Manifest, extra_files: Mapping[str, bytes]) -> None:
        checkpoint = open_checkpoint(attempt)
        for name in manifest.files:
            checkpoint.size(name)  # raises if rank 0 cannot see the file, as when the file system is not shared
        records = {name: write_with_checksum(checkpoint, name, [content]) for name, content in extra_files.items()}
        self.storage.commit(attempt, manifest.step, replace(manifest, files=manifest.files | records).to_bytes())
        try:
            prune(self.storage, self.options.keep_latest_k, manifest.step, self.rollback_step)
        except OSError as error:  # the step is saved, and the next save prunes again
            logger.warning(f"Could not look for old checkpoints to remove: {cause_of(error)}.")


def prune(storage: CheckpointStorage, keep: int, newest_step: int, rollback_step: int | None = None) -> None:
    """Delete all but the latest `keep` checkpoints up to `newest_step`. If `keep` is 0, delete nothing.

    Later checkpoints, which a rollback has yet to archive, do not count. Nor do other trainers' checkpoints.
    The newest checkpoint at or before `rollback_step` stays too, and so do all after it: each is needed in its turn.
    """
    if keep == 0:
        return
    steps = [step for step in storage.steps() if step <= newest_step and storage.checkpoint(step).exists(MANIFEST_FILE)]
    if rollback_step is not None:
        keep = max(keep, sum(step > rollback_step for step in steps) + 1)
    for step in steps[keep:]:
        path = storage.checkpoint(step).path
        try:
            manifest = Manifest.read(path)
        except JobError:
            continue  # only the manifest can tell our files from the user's
        try:
            storage.delete(step, manifest.files)
        except OSError as error:
            logger.warning(f"Could not remove the old checkpoint {path}: {cause_of(error)}.")


def _must_be_finite(weights: dict[str, Any], states: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    averages = {f"the EMA of {name}": average for name, average in states.get(EMA_ENTRY, {}).items()}
    return weights | states.get("optimizer", {}) | averages


def _require_finite(state: Mapping[str, Any], step: int) -> None:
    """Fail the job on a NaN or an infinity. If such state were saved, pruning would delete the good checkpoints."""
    if name := _first_non_finite(state):
        raise JobError(
            f"After step {step}, {name} holds values that are not finite, so nothing was saved and the run "
            "has stopped. Any earlier checkpoints are intact. Lower optimizer.lr, or check the data and the "
            "loaded weights."
        )


def _first_non_finite(state: Mapping[str, Any]) -> str | None:
    shards = {name: local_shard(value) for name, value in state.items() if isinstance(value, Tensor)}
    # Any NaN or infinity shows in the minimum or the maximum, and computing those needs no full-size temporary.
    extremes = {name: torch.stack(shard.aminmax()) for name, shard in shards.items() if shard.numel()}
    return next((name for name, min_and_max in extremes.items() if not min_and_max.isfinite().all()), None)


def _add_hugging_face_export(path: Path, host: HostGroup) -> None:
    """Export into a checkpoint that is already committed, so that a failed export loses no training."""
    checkpoint = open_checkpoint(path)
    try:
        own_names = export_checkpoint(path, path, host=host)
        records_by_rank = host.on_all_ranks(lambda: {name: size_and_crc(checkpoint, name) for name in own_names})

        def add_to_manifest() -> None:
            manifest = Manifest.read(path)
            added = {name: record for records in records_by_rank for name, record in records.items()}
            replace(manifest, files=manifest.files | added).write(path)

        host.on_rank_zero(add_to_manifest)
    except (JobError, OSError) as error:
        if not isinstance(error, LostRankError):
            host.barrier()  # no rank may exit before the export's staging folder is removed
        raise JobError(
            f"{path} is saved, but checkpoint.last_save_in_hf failed: {cause_of(error)}. Try again with "
            "`torchtitan export`."
        ) from None
