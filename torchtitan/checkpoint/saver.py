"""Writes checkpoints, at once or in the background."""

import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.hf_export import export_checkpoint
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.manifest import CONFIG_FILE, METRICS_FILE, TOKENIZER_FOLDER, Manifest, size_and_crc
from torchtitan.checkpoint.state import ModelState, as_tensor, map_tensors, write_tensors
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.distributed.device import mark_queued_work
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.lost_ranks import LostRank
from torchtitan.distributed.shards import local_piece
from torchtitan.distributed.world import World
from torchtitan.errors import JobError
from torchtitan.files import flush_to_disk
from torchtitan.log import logger


class Saver:
    def __init__(
        self,
        config: Config,
        run: RunIdentity,
        tokenizer: Tokenizer | None,
        folder: CheckpointFolder,
        model: ModelState,
        states: Mapping[str, Stateful],
        world: World,
        carried: Mapping[str, bytes],
    ) -> None:
        self.config, self.options, self.run, self.tokenizer = config, config.checkpoint, run, tokenizer
        self.folder, self.model, self.states, self.world = folder, model, states, world
        self.carried = carried
        self.is_on = self.options.enable and not self.options.load_only
        self.last_saved: Path | None = None
        self._saved_at = time.monotonic()
        # A save in the background must not share a group with the training that goes on.
        self._host = HostGroup(config.comm.file_timeout_seconds)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        return step % self.options.interval == 0 or (step == 1 and self.options.enable_first_step_checkpoint)

    def is_overdue(self) -> bool:
        """By this rank's clock; ranks must agree before they act on it."""
        seconds = self.options.interval_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(self, step: int, *, is_last: bool = False) -> None:
        """On return the weights may change again, though a background write may still go on."""
        if not self.is_on:
            if is_last:
                self._refuse_non_finite(self.model.state_dict(), step)
            return
        self.wait()
        weights_only = step == 0 or (is_last and self.options.last_save_model_only)
        state: dict[str, Any] = self.model.state_dict()
        if weights_only and is_last:
            state = {name: weight.to(getattr(torch, self.options.export_dtype)) for name, weight in state.items()}
        self._refuse_non_finite(state if weights_only else state | self.states["optimizer"].state_dict(), step)
        if not weights_only:
            for entry, owner in self.states.items():
                state[entry] = {key: as_tensor(value) for key, value in owner.state_dict().items()}
        descriptions = self._descriptions(step) if self._host.rank == 0 else {}
        if self.options.async_mode == "disabled":
            self._write(state, descriptions, step, weights_only, is_last)
        else:
            staged = self._staged(state)
            self._pending = self._thread.submit(self._write, staged, descriptions, step, weights_only, is_last)
        self._saved_at = time.monotonic()

    def _refuse_non_finite(self, tensors: Mapping[str, Any], step: int) -> None:
        """Saves of such weights would push the good ones out, and a job that ends with them has failed."""
        names = [name for found in self.world.host.gather(_non_finite(tensors)) for name in found]
        if names:
            raise JobError(
                f"After step {step}, {names[0]} holds values that are not finite, so nothing was saved and the run "
                "has stopped. Any earlier checkpoints are intact. Lower optimizer.lr, or check the data and the "
                "loaded weights."
            )

    def _descriptions(self, step: int) -> dict[str, bytes]:
        """The files beside the tensors. With the metrics so far, a save carries its own history."""
        tokenizer = self.tokenizer.files() if self.tokenizer else {}
        files = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer.items()}
        metrics = self.config.job.folder / METRICS_FILE
        if step and metrics.exists():
            files[METRICS_FILE] = metrics.read_bytes()
        return {**files, **self.carried, CONFIG_FILE: to_toml(self.config).encode()}

    def _staged(self, state: dict[str, Any]) -> dict[str, Any]:
        # A copy that does not block goes to pinned memory, which torch keeps for the next save.
        pinned = self.options.async_mode == "async_with_pinned_mem"
        staged = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=pinned, copy=True), state)
        mark_queued_work(self.world.device)()
        return staged

    def _write(
        self, state: dict[str, Any], descriptions: dict[str, bytes], step: int, weights_only: bool, is_last: bool
    ) -> None:
        host, started, draft = self._host, time.monotonic(), None
        try:
            draft = host.on_first(lambda: self.folder.new_draft(step))
            with host.explaining_lost_ranks():
                write_tensors(state, draft, host.group)
            names = host.on_first(lambda: _add_files(draft, descriptions))
            shares = host.on_all(lambda: _seal(draft, names[host.rank :: host.size]))
            files = {name: record for share in shares for name, record in share.items()}
            manifest = Manifest(step, weights_only, self.run, to_table(self.config), files)
            host.on_first(lambda: self._commit(draft, manifest))
        except LostRank as error:
            raise LostRank(f"Could not save step {step}; earlier checkpoints are intact. {error}") from None
        except (JobError, OSError) as error:
            if draft and host.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            host.gather(None)  # no rank exits before the space is given back
            raise JobError(
                f"Could not save step {step} in {self.folder.path}: {error}. Is the disk full, or the folder "
                "not shared by all ranks? Earlier checkpoints are intact."
            ) from None
        self.last_saved = self.folder.of_step(step)
        logger.info(f"Saved {self.last_saved} in {time.monotonic() - started:.1f} s")
        if is_last and self.options.last_save_in_hf:
            host.on_first(lambda: _add_export(self.folder.of_step(step), manifest))

    def _commit(self, draft: Path, manifest: Manifest) -> None:
        manifest.write(draft)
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


def _non_finite(tensors: Mapping[str, Any]) -> list[str]:
    shards = {name: local_piece(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    # The two extremes show any NaN or infinity, and need no temporary of the tensor's size.
    ends = {name: torch.stack(shard.aminmax()) for name, shard in shards.items() if shard.numel()}
    return [name for name, pair in ends.items() if not pair.isfinite().all()]


def _add_files(draft: Path, files: Mapping[str, bytes]) -> list[str]:
    """Returns the names of all files in the draft."""
    for name, content in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
    for folder in {(draft / name).parent for name in files}:
        flush_to_disk(folder)
    return sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())


def _add_export(folder: Path, manifest: Manifest) -> None:
    """After the commit, so that a failed export costs no training."""
    try:
        added = _seal(folder, export_checkpoint(folder, folder))
        replace(manifest, files=manifest.files | added).write(folder)
    except (JobError, OSError) as error:
        raise JobError(
            f"{folder} is saved, but checkpoint.last_save_in_hf failed: {error} Try again with `torchtitan export`."
        ) from None


def _seal(folder: Path, names: list[str]) -> dict[str, list[int]]:
    for name in names:
        flush_to_disk(folder / name)
    return {name: size_and_crc(folder / name) for name in names}
