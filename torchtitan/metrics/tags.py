"""Records under upstream's tag names, and the sinks that write them."""

import os
import time
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.metrics.record import COUNTED_FIELDS, Pace, Sink, StepRecord, ValidationRecord
from torchtitan.utils.files import write_atomically


class TaggedSink(Sink):
    """As upstream, throughput is for one rank."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def write(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def step(self, record: StepRecord, pace: Pace) -> None:
        flags = {f"clipping/{name}": float(getattr(record, name)) for name in COUNTED_FIELDS}
        if record.skipped_listed:  # it has no loss and no pace to draw
            self.write(record.step, flags | record.metrics)
            return
        values = {
            "loss_metrics/global_avg_loss": record.loss,
            "loss_metrics/global_max_loss": pace.largest_rank_loss,
            "grad_norm": record.grad_norm,
            "lr": record.lr,
            "n_tokens_seen": record.tokens_seen,
            "throughput(tps)": pace.tokens_per_second / self.world_size,
            "mfu(%)": 100 * pace.mfu,
            "tflops": pace.tflops_per_rank,
            "time_metrics/end_to_end(s)": pace.seconds_per_step,
            "time_metrics/data_loading(s)": pace.data_seconds_per_step,
            "time_metrics/data_loading(%)": 100 * pace.data_seconds_per_step / pace.seconds_per_step,
            "memory/max_active(GiB)": pace.peak_memory_gib,
        }
        self.write(record.step, values | flags | pace.allocator | record.metrics)

    def validation(self, record: ValidationRecord) -> None:
        values = {
            "loss": record.loss,
            "perplexity": record.perplexity,
            "bits_per_byte": record.bits_per_byte,
            "throughput(tps)": record.tokens / record.seconds / self.world_size,
        }
        known = {f"validation_metrics/{name}": value for name, value in values.items() if value is not None}
        self.write(record.step, known)


class TensorBoardSink(TaggedSink):
    def __init__(self, folder: Path, rank: int | None, world_size: int, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(world_size)
        # A resumed run goes on in its own folder, where TensorBoard drops the steps that are taken again.
        earlier = sorted(folder.glob("[0-9]*-[0-9]*")) if resumed_step else []
        run = earlier[-1] if earlier else folder / time.strftime("%Y%m%d-%H%M%S")
        path = run if rank is None else run / f"rank_{rank}"
        self.writer = SummaryWriter(str(path), purge_step=resumed_step + 1 if earlier else None)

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


class WandbSink(TaggedSink):
    """The WANDB_* variables choose the project, the run and offline mode."""

    def __init__(self, folder: Path, config: dict[str, Any], world_size: int, *, continues: bool) -> None:
        """A history that does not continue gets a run of its own, as W&B drops steps that it has seen."""
        super().__init__(world_size)
        wandb, id_file = import_wandb(), folder / "wandb" / "run-id"
        earlier = id_file.read_text().strip() if continues and id_file.exists() else None
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "torchtitan"),
                entity=os.environ.get("WANDB_TEAM"),
                name=os.environ.get("WANDB_RUN_NAME"),
                id=os.environ.get("WANDB_RUN_ID") or earlier,
                resume=os.environ.get("WANDB_RESUME") or ("allow" if earlier else None),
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
