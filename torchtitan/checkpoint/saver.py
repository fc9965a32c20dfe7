"""Writes checkpoints, at once or in the background."""

import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.hf_export import export_checkpoint
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.manifest import CONFIG_FILE, TOKENIZER_FOLDER, Manifest, size_and_crc
from torchtitan.checkpoint.state import ModelState, as_tensor, map_tensors, write_tensors
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.distributed.device import mark_queued_work
from torchtitan.distributed.host import HostGroup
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
        device: torch.device,
        damaged_steps: set[int],
        carried: Mapping[str, bytes],
    ) -> None:
        self.config, self.options, self.run, self.tokenizer = config, config.checkpoint, run, tokenizer
        self.folder, self.model, self.states, self.device = folder, model, states, device
        self.damaged_steps, self.carried = damaged_steps, carried
        self.is_on = self.options.enable and not self.options.load_only
        self.last_saved: Path | None = None
        self._saved_at = time.monotonic()
        # A save in the background must not share a group with the training that goes on.
        self._host = HostGroup()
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
            return
        self.wait()
        weights_only = step == 0 or (is_last and self.options.last_save_model_only)
        state: dict[str, Any] = self.model.state_dict()
        if not weights_only:
            for entry, owner in self.states.items():
                state[entry] = {key: as_tensor(value) for key, value in owner.state_dict().items()}
        elif is_last:
            state = {name: weight.to(getattr(torch, self.options.export_dtype)) for name, weight in state.items()}
        if self.options.async_mode == "disabled":
            self._write(state, step, weights_only, is_last)
        else:
            self._pending = self._thread.submit(self._write, self._staged(state), step, weights_only, is_last)
        self._saved_at = time.monotonic()

    def _staged(self, state: dict[str, Any]) -> dict[str, Any]:
        # A copy that does not block goes to pinned memory, which torch keeps for the next save.
        pinned = self.options.async_mode == "async_with_pinned_mem"
        staged = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=pinned, copy=True), state)
        mark_queued_work(self.device)()
        return staged

    def _write(self, state: dict[str, Any], step: int, weights_only: bool, is_last: bool) -> None:
        host, started, draft = self._host, time.monotonic(), None
        try:
            draft = host.on_first(lambda: self.folder.new_draft(step))
            write_tensors(state, draft, host.group)
            names = host.on_first(lambda: self._add_descriptions(draft))
            shares = host.on_all(lambda: _seal(draft, names[host.rank :: host.size]))
            files = {name: record for share in shares for name, record in share.items()}
            manifest = Manifest(step, weights_only, self.run, to_table(self.config), files)
            host.on_first(lambda: self._commit(draft, manifest))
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
            host.on_first(lambda: export_checkpoint(self.folder.of_step(step), self.folder.of_step(step)))

    def _add_descriptions(self, draft: Path) -> list[str]:
        (draft / CONFIG_FILE).write_text(to_toml(self.config), encoding="utf-8")
        if self.tokenizer:
            self.tokenizer.save(draft / TOKENIZER_FOLDER)
            flush_to_disk(draft / TOKENIZER_FOLDER)
        for name, content in self.carried.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        return sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())

    def _commit(self, draft: Path, manifest: Manifest) -> None:
        manifest.write(draft)
        self.folder.commit(draft, manifest.step)
        self.damaged_steps.discard(manifest.step)
        self.folder.prune(self.options.keep_latest_k, self.damaged_steps)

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


def _seal(folder: Path, names: list[str]) -> dict[str, list[int]]:
    for name in names:
        flush_to_disk(folder / name)
    return {name: size_and_crc(folder / name) for name in names}
