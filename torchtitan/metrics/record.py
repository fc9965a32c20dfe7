"""The results of a training step and of a validation, and the counters that a checkpoint keeps."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

COUNTED_FIELDS = ("clipped", "replayed", "skipped", "skipped_spike", "skipped_listed")
# The keys of a step's line in metrics.jsonl.
_SIZE_FIELDS = ("tokens_seen", "flops_seen", "global_batch_size", "total_steps", "parameters")
STEP_FIELDS = ("step", "loss", "grad_norm", "lr", *_SIZE_FIELDS, *COUNTED_FIELDS, "partial")
PERFORMANCE_FIELDS = ("tokens_per_second", "peak_memory_gib", "mfu")
VALIDATION_FIELDS = ("validation_loss", "validation_perplexity", "validation_bits_per_byte", "validation_tokens")
# A callback or a loss term cannot use these names for its own metrics.
BUILT_IN_FIELDS = (*STEP_FIELDS, *PERFORMANCE_FIELDS, *VALIDATION_FIELDS)


@dataclass(frozen=True)
class ValidationRecord:
    step: int
    loss: float | None = None  # None if only validation.tasks were scored
    tokens: int = 0
    seconds: float = 0.0
    bits_per_byte: float | None = None  # None if there is no tokenizer to give the tokens' length in bytes
    metrics: dict[str, float] = field(default_factory=dict)  # those of tasks and callbacks

    @property
    def perplexity(self) -> float | None:
        if self.loss is None:
            return None
        return math.exp(self.loss) if self.loss < 700 else math.inf  # math.exp raises on overflow


@dataclass(frozen=True)
class StepRecord:
    """The result of one step. It is the same on every rank, except for the timings and the metrics of callbacks."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens_seen: int
    clipped: bool
    replayed: bool  # forward and backward ran twice, to clip a step that had already updated weights in backward
    skipped: bool  # for any reason: a non-finite gradient, `skipped_spike` or `skipped_listed`
    partial: bool  # skipped, but a one-pass route had already updated those weights whose gradients were finite
    seconds: float
    data_seconds: float  # the time spent waiting for the batch
    validation: ValidationRecord | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # auxiliary loss terms, and the metrics of callbacks
    skipped_spike: bool = False  # the gradient norm exceeded the threshold of training.spike_sigma
    skipped_listed: bool = False  # by training.skip_steps or a rollback; nothing ran, so loss and grad_norm are NaN
    global_batch_size: int = 0  # the sequences of this step
    flops_seen: float = 0.0  # the model FLOPs of `tokens_seen`, counted as for MFU
    total_steps: int = 0  # the step at which the run is to end
    parameters: int = 0  # of the whole model


@dataclass(frozen=True)
class IntervalStats:
    """Measurements that are taken only on logged steps. Rates and times average the steps since the last logged one."""

    tokens_per_second: float  # of the whole job
    seconds_per_step: float
    data_seconds_per_step: float
    peak_memory_gib: float  # the maximum over ranks
    max_rank_loss: float  # the maximum over data-parallel ranks, in the logged step
    tflops_per_rank: float
    mfu: float
    allocator: dict[str, float]  # this rank's CUDA allocator statistics


@dataclass
class TrainState:
    """The run's counters, which every checkpoint stores."""

    step: int = 0
    ntokens_seen: int = 0
    clipped: int = 0
    replayed: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0  # steps with a non-finite gradient since the last update
    skipped_spike: int = 0
    skipped_listed: int = 0

    def count(self, record: StepRecord) -> None:
        self.step = record.step
        self.ntokens_seen = record.tokens_seen
        for name in COUNTED_FIELDS:
            vars(self)[name] += getattr(record, name)
        if not (record.skipped_spike or record.skipped_listed):
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if record.skipped else 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Sink:
    """A destination for metrics, such as a file or a dashboard."""

    def step(self, record: StepRecord, stats: IntervalStats) -> None:
        """Called for each logged step."""

    def validation(self, record: ValidationRecord) -> None:
        """Called after each validation."""

    def close(self) -> None:
        """Called when the run ends."""
