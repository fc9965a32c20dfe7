"""Where metrics go: the log, metrics.jsonl, TensorBoard and Weights & Biases. Imports no torch."""

import json
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from torchtitan.errors import JobError, UserError
from torchtitan.metrics.record import (
    COUNTED_FIELDS,
    PERFORMANCE_FIELDS,
    STEP_FIELDS,
    VALIDATION_FIELDS,
    IntervalStats,
    Sink,
    StepRecord,
    ValidationRecord,
)
from torchtitan.utils.files import unused_name, write_atomically
from torchtitan.utils.log import logger

JSONL_FILE = "metrics.jsonl"


class LogSink(Sink):
    """Prints one line for each logged step and each validation."""

    def step(self, record: StepRecord, stats: IntervalStats) -> None:
        if record.skipped_listed:
            logger.info(f"step {record.step:>4}  skipped: it is in training.skip_steps, or a rollback skips it")
            return
        line = (
            f"step {record.step:>4}  loss {record.loss:7.4f}  grad_norm {record.grad_norm:7.4f}  "
            f"lr {record.lr:.2e}  {stats.tokens_per_second:,.0f} tokens/s  "
            f"MFU {stats.mfu:.0%}  {stats.peak_memory_gib:.2f} GiB"
        )
        # Names with a slash belong to groups, such as one metric per layer, which are too large for one line.
        line += "".join(f"  {name} {value:.4g}" for name, value in record.metrics.items() if "/" not in name)
        if record.partial:
            logger.warning(f"{line}  partial step: the tensors whose gradient is not finite were skipped")
        elif record.skipped_spike:
            logger.warning(f"{line}  skipped: a spike, by training.spike_sigma")
        elif record.skipped:
            logger.warning(f"{line}  skipped: the gradient is not finite")
        else:
            notes = [name for name in ("clipped", "replayed") if getattr(record, name)]
            logger.info("  ".join([line, *notes]))

    def validation(self, record: ValidationRecord) -> None:
        if record.loss is not None:
            bits = "" if record.bits_per_byte is None else f"  {record.bits_per_byte:.4f} bits/byte"
            logger.info(
                f"step {record.step:>4}  validation loss {record.loss:.4f}  perplexity {record.perplexity:.2f}"
                f"{bits}  over {record.tokens:,} tokens"
            )
        for name, value in record.metrics.items():
            logger.info(f"step {record.step:>4}  {name} {value:.4f}")


class JsonLinesSink(Sink):
    """Appends one JSON object per line to metrics.jsonl. JSON has no NaN or infinity, so those become null."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JSONL_FILE

    def step(self, record: StepRecord, stats: IntervalStats) -> None:
        values = {name: getattr(record, name) for name in STEP_FIELDS}
        self._write(**values, **{name: getattr(stats, name) for name in PERFORMANCE_FIELDS}, **record.metrics)

    def validation(self, record: ValidationRecord) -> None:
        names = () if record.loss is None else VALIDATION_FIELDS
        values = {name: getattr(record, name.removeprefix("validation_")) for name in names}
        self._write(step=record.step, **values, **record.metrics)

    def _write(self, /, **values: Any) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in values.items()}
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise JobError(
                f"Cannot write {self.path}: {error.strerror}. Free some disk space, and run the same command again."
            ) from None


def rewind(path: Path, step: int, saved: bytes | None, *, keep_later_lines: bool) -> None:
    """Truncates metrics.jsonl to `step`, so that each step appears once however often the run resumes.

    `saved` is the copy of the file in that step's checkpoint, if there is one. Lines after `step` are normally work
    lost in a crash, and are dropped. With `keep_later_lines`, or if the file is from another run, it is archived first.
    """
    content = path.read_bytes() if path.exists() else b""
    if saved is None or content.startswith(saved):
        history = content
        is_same_run = True
    else:
        history = saved
        is_same_run = saved.startswith(content)
    kept = b"".join(line + b"\n" for line in history.splitlines() if _step_of(line) <= step)
    loses_lines = not kept.startswith(content)
    if loses_lines and (keep_later_lines or not is_same_run):
        archive = shutil.copy(path, unused_name(path))
        logger.info(f"The earlier metrics are kept in {archive}")
    write_atomically(path, kept)


def has_validation(path: Path, step: int) -> bool:
    """Whether metrics.jsonl has a validation result for this step."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return any((b'"validation_loss"' in line or b'"tasks/' in line) and _step_of(line) == step for line in lines)


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # a killed job can leave an incomplete last line


class ScalarSink(Sink):
    """Writes scalars under upstream torchtitan's metric names. As there, throughput is per rank."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def write(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def step(self, record: StepRecord, stats: IntervalStats) -> None:
        flags = {f"clipping/{name}": float(getattr(record, name)) for name in COUNTED_FIELDS}
        if record.skipped_listed:  # the step has no loss or throughput to plot
            self.write(record.step, flags | record.metrics)
            return
        values = {
            "loss_metrics/global_avg_loss": record.loss,
            "loss_metrics/global_max_loss": stats.max_rank_loss,
            "grad_norm": record.grad_norm,
            "lr": record.lr,
            "n_tokens_seen": record.tokens_seen,
            "throughput(tps)": stats.tokens_per_second / self.world_size,
            "mfu(%)": 100 * stats.mfu,
            "tflops": stats.tflops_per_rank,
            "time_metrics/end_to_end(s)": stats.seconds_per_step,
            "time_metrics/data_loading(s)": stats.data_seconds_per_step,
            "time_metrics/data_loading(%)": 100 * stats.data_seconds_per_step / stats.seconds_per_step,
            "memory/max_active(GiB)": stats.peak_memory_gib,
        }
        self.write(record.step, values | flags | stats.allocator | record.metrics)

    def validation(self, record: ValidationRecord) -> None:
        values = {
            "loss": record.loss,
            "perplexity": record.perplexity,
            "bits_per_byte": record.bits_per_byte,
            "throughput(tps)": record.tokens / record.seconds / self.world_size if record.tokens else None,
        }
        known = {f"validation_metrics/{name}": value for name, value in values.items() if value is not None}
        self.write(record.step, known | record.metrics)


class TensorBoardSink(ScalarSink):
    def __init__(self, folder: Path, rank: int | None, world_size: int, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(world_size)
        # A resumed run continues in its earlier folder. With purge_step, TensorBoard hides the steps that it repeats.
        earlier_runs = sorted(folder.glob("[0-9]*-[0-9]*")) if resumed_step else []
        run = earlier_runs[-1] if earlier_runs else folder / time.strftime("%Y%m%d-%H%M%S")
        path = run if rank is None else run / f"rank_{rank}"
        self.writer = SummaryWriter(str(path), purge_step=resumed_step + 1 if earlier_runs else None)

    def write(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

    def close(self) -> None:
        self.writer.close()


def import_wandb() -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("metrics.enable_wandb needs Weights & Biases: pip install wandb") from None
    return wandb


class WandbSink(ScalarSink):
    """Logs to Weights & Biases. The WANDB_* environment variables choose the project, the run and offline mode."""

    def __init__(self, folder: Path, config: dict[str, Any], world_size: int, *, continues: bool) -> None:
        """Starts a new W&B run unless `continues`. After a rollback, W&B would drop the steps it has already seen."""
        super().__init__(world_size)
        wandb = import_wandb()
        id_file = folder / "wandb" / "run-id"
        earlier_id = id_file.read_text().strip() if continues and id_file.exists() else None
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "torchtitan"),
                entity=os.environ.get("WANDB_TEAM"),
                name=os.environ.get("WANDB_RUN_NAME"),
                id=os.environ.get("WANDB_RUN_ID") or earlier_id,
                resume=os.environ.get("WANDB_RESUME") or ("allow" if earlier_id else None),
                dir=str(folder),
                config=config,
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases did not start: {error} Log in, or set WANDB_MODE=offline.") from None
        id_file.parent.mkdir(exist_ok=True)
        write_atomically(id_file, self.run.id.encode())

    def write(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values, step=step)

    def close(self) -> None:
        self.run.finish()
