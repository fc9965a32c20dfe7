"""Chooses the steps to log, measures their pace, and hands them to the sinks."""

import torch
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.distributed.device import allocator_figures, peak_memory_gib
from torchtitan.distributed.world import World
from torchtitan.metrics.console import LogSink, ProgressBar
from torchtitan.metrics.peak_rate import peak_rate
from torchtitan.metrics.record import Pace, Sink, StepRecord, ValidationRecord
from torchtitan.utils.log import logger


class Reporter:
    def __init__(self, config: Config, world: World, resumed_step: int, flops_per_token: int) -> None:
        self.options = options = config.metrics
        self.world, self.flops_per_token = world, flops_per_token
        dtype = getattr(torch, config.training.compute_dtype(world.device.type))
        self.peak_flops, source = peak_rate(world.device, dtype)
        logger.info(f"MFU is a share of {self.peak_flops / 1e12:.3g} TFLOP/s for each rank, {source}")
        self.sinks: list[Sink] = [LogSink()]
        self.bar = ProgressBar(resumed_step, config.training.steps, color=not options.disable_color_printing)
        self._start_interval()

    def _start_interval(self) -> None:
        self._unlogged, self._tokens, self._seconds, self._data_seconds = 0, 0, 0.0, 0.0

    def is_due(self, step: int) -> bool:
        """Whether log_freq picks the step. Skipped steps and the last one are logged as well."""
        return step == 1 or step % self.options.log_freq == 0

    def step(self, record: StepRecord, loss_share: Tensor, *, is_last: bool) -> None:
        """Collective, on the steps that are logged."""
        self.bar.show(record, self.world.layout.tokens_per_step)
        self._unlogged += 1
        self._tokens += 0 if record.skipped_listed else self.world.layout.tokens_per_step
        self._seconds += record.seconds
        self._data_seconds += record.data_seconds
        if is_last or record.skipped or self.is_due(record.step):
            pace = self._measure(loss_share)
            self._start_interval()
            for sink in self.sinks:
                sink.step(record, pace)

    def _measure(self, loss_share: Tensor) -> Pace:
        layout = self.world.layout
        own = torch.stack([loss_share, torch.full_like(loss_share, peak_memory_gib(self.world.device))])
        shares, memories = self.world.gather(own).cpu().T
        rank_losses = shares.reshape(layout.pipeline, layout.data, -1).sum((0, 2)) * layout.data
        rate = self._tokens / self._seconds
        flops = rate * self.flops_per_token / self.world.size
        return Pace(
            tokens_per_second=rate,
            seconds_per_step=self._seconds / self._unlogged,
            data_seconds_per_step=self._data_seconds / self._unlogged,
            peak_memory_gib=memories.max().item(),
            largest_rank_loss=rank_losses.max().item(),
            tflops_per_rank=flops / 1e12,
            mfu=flops / self.peak_flops,
            allocator=allocator_figures(self.world.device),
        )

    def validation(self, record: ValidationRecord) -> None:
        for sink in self.sinks:
            sink.validation(record)

    def close(self) -> None:
        self.bar.close()
        for sink in self.sinks:
            sink.close()
