"""Picks the steps to log, measures throughput, MFU and memory, and passes the results to the sinks."""

import re
import time

import torch
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.distributed.device import allocator_stats, peak_memory_gib
from torchtitan.distributed.world import World
from torchtitan.metrics.record import IntervalStats, Sink, StepRecord, ValidationRecord
from torchtitan.metrics.sinks import LogSink
from torchtitan.utils.log import logger, terminal

# Dense bfloat16 peaks. The first entry whose words all appear in the GPU's name applies.
_PEAK_TFLOPS = {
    "A100": 312,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H20": 148,
    "B200": 2250,
    "GB200": 2500,
    "L40S": 362,
    "MI250X": 191.5,
    "MI300X": 1300,
    "MI325X": 1300,
    "MI355X": 2500,
}

# For any other device, we time a matmul that is large enough to take _MIN_MATMUL_SECONDS.
_MIN_MATMUL_SECONDS = 0.01
_MAX_MATMUL_SIZE = 8192
_WARMUP_SECONDS = 0.12


class Reporter:
    def __init__(self, config: Config, world: World, total_tokens: int, flops_per_token: int) -> None:
        self.options = config.metrics
        self.world = world
        self.flops_per_token = flops_per_token
        dtype = getattr(torch, config.training.compute_dtype(world.device.type))
        self.peak_flops, source = peak_flops(world.device, dtype)
        logger.info(f"MFU is relative to {self.peak_flops / 1e12:.3g} TFLOP/s per rank ({source})")
        self.sinks: list[Sink] = [LogSink()]
        self.bar = ProgressBar(config.training.steps, total_tokens, color=not self.options.disable_color_printing)
        self._reset_interval()

    def _reset_interval(self) -> None:
        """These totals cover the steps since the last logged one."""
        self._steps = 0
        self._tokens = 0
        self._seconds = 0.0
        self._data_seconds = 0.0

    def is_due(self, step: int) -> bool:
        """Whether metrics.log_freq selects this step. Skipped steps and the last step are logged regardless."""
        return step == 1 or step % self.options.log_freq == 0

    def step(self, record: StepRecord, local_loss: Tensor, *, is_last: bool) -> None:
        """`local_loss` is this rank's term in the sum that gives the loss. On a logged step, this is collective."""
        tokens = record.global_batch_size * self.world.layout.seq_len
        self.bar.update(record, tokens)
        self._steps += 1
        self._tokens += 0 if record.skipped_listed else tokens
        self._seconds += record.seconds
        self._data_seconds += record.data_seconds
        if is_last or record.skipped or self.is_due(record.step):
            stats = self._measure(local_loss)
            self._reset_interval()
            for sink in self.sinks:
                sink.step(record, stats)

    def _measure(self, local_loss: Tensor) -> IntervalStats:
        layout = self.world.layout
        local_memory = torch.full_like(local_loss, peak_memory_gib(self.world.device))
        losses, memories = self.world.gather(torch.stack([local_loss, local_memory])).cpu().T  # each [ranks]
        # Sum over the pipeline, context and tensor ranks, and scale each data-parallel rank's term up to a mean loss.
        data_rank_losses = losses.reshape(layout.pipeline, layout.data, -1).sum((0, 2)) * layout.data  # [data ranks]
        tokens_per_second = self._tokens / self._seconds
        flops_per_rank = tokens_per_second * self.flops_per_token / self.world.size
        return IntervalStats(
            tokens_per_second=tokens_per_second,
            seconds_per_step=self._seconds / self._steps,
            data_seconds_per_step=self._data_seconds / self._steps,
            peak_memory_gib=memories.max().item(),
            max_rank_loss=data_rank_losses.max().item(),
            tflops_per_rank=flops_per_rank / 1e12,
            mfu=flops_per_rank / self.peak_flops,
            allocator=allocator_stats(self.world.device),
        )

    def validation(self, record: ValidationRecord) -> None:
        for sink in self.sinks:
            sink.validation(record)

    def close(self) -> None:
        self.bar.close()
        for sink in self.sinks:
            sink.close()


class ProgressBar:
    """Shown only if this rank logs to a terminal. The bar and the time left follow tokens, as steps may grow."""

    def __init__(self, total_steps: int, total_tokens: int, *, color: bool) -> None:
        console = terminal(color=color)
        self.progress = Progress(
            BarColumn(),
            TextColumn(f"{{task.fields[step]}}/{total_steps}", style="progress.download"),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            disable=console is None,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self.task = self.progress.add_task("", total=total_tokens, step=0)

    def update(self, record: StepRecord, tokens: int) -> None:
        if not self.progress.disable:
            self.progress.start()
            text = f"loss {record.loss:.4f}  {tokens / record.seconds:,.0f} tokens/s  left"
            description = None if record.skipped_listed else text
            self.progress.update(self.task, completed=record.tokens_seen, description=description, step=record.step)

    def close(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Returns the FLOP/s that MFU is relative to, and where that number comes from."""
    if device.type == "cuda" and (known := known_peak_flops(torch.cuda.get_device_name(device))):
        return known, "this GPU's bfloat16 peak"
    return measure_peak_flops(device, dtype), "measured here"


def known_peak_flops(gpu_name: str) -> float | None:
    words = set(re.findall("[A-Z0-9]+", gpu_name.upper()))
    for name, tflops in _PEAK_TFLOPS.items():
        if words.issuperset(name.upper().split()):
            return tflops * 1e12
    return None


def measure_peak_flops(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    def time_matmul(matrix: Tensor) -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    size = 128
    while True:
        matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
        seconds = min(time_matmul(matrix) for _ in range(repeats))
        if seconds > _MIN_MATMUL_SECONDS or size >= _MAX_MATMUL_SIZE:
            break
        size *= 2
    # A process's first matmuls are slower than those in training, which would put MFU above 100%.
    deadline = time.perf_counter() + _WARMUP_SECONDS
    while time.perf_counter() < deadline:
        seconds = min(seconds, time_matmul(matrix))
    return 2 * size**3 / seconds
