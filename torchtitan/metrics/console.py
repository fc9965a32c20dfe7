"""Plain lines for the log, and a progress bar where there is a terminal."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from torchtitan.metrics.record import Pace, Sink, StepRecord, ValidationRecord
from torchtitan.utils.log import logger, terminal


class LogSink(Sink):
    def step(self, record: StepRecord, pace: Pace) -> None:
        if record.skipped_listed:
            logger.info(f"step {record.step:>4}  skipped: it is in training.skip_steps")
            return
        line = (
            f"step {record.step:>4}  loss {record.loss:7.4f}  grad_norm {record.grad_norm:7.4f}  "
            f"lr {record.lr:.2e}  {pace.tokens_per_second:,.0f} tokens/s  "
            f"MFU {pace.mfu:.0%}  {pace.peak_memory_gib:.2f} GiB"
        )
        # Names with a slash come in families, such as one for each layer, which are too many for a line.
        line += "".join(f"  {name} {value:.4g}" for name, value in record.metrics.items() if "/" not in name)
        if record.partial:
            logger.warning(f"{line}  partial step: the tensors whose gradient is not finite were skipped")
        elif record.skipped_spike:
            logger.warning(f"{line}  skipped: a spike, by training.spike_sigma")
        elif record.skipped:
            logger.warning(f"{line}  skipped: the gradient is not finite")
        else:
            logger.info(line + "  clipped" * record.clipped + "  replayed" * record.replayed)

    def validation(self, record: ValidationRecord) -> None:
        bits = "" if record.bits_per_byte is None else f"  {record.bits_per_byte:.4f} bits/byte"
        logger.info(
            f"step {record.step:>4}  validation loss {record.loss:.4f}  perplexity {record.perplexity:.2f}"
            f"{bits}  over {record.tokens:,} tokens"
        )


class ProgressBar:
    def __init__(self, done: int, total: int, *, color: bool) -> None:
        console = terminal(color=color)
        self.progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            disable=console is None,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self.task = self.progress.add_task("", total=total, completed=done)

    def show(self, record: StepRecord, tokens: int) -> None:
        if not self.progress.disable:
            self.progress.start()
            text = f"loss {record.loss:.4f}  {tokens / record.seconds:,.0f} tokens/s  left"
            self.progress.update(self.task, completed=record.step, description=None if record.skipped_listed else text)

    def close(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()
