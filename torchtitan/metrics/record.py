"""What a step, and a validation, leave behind."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

COUNTED_FIELDS = ("clipped", "replayed", "skipped", "skipped_spike", "skipped_listed")
STEP_FIELDS = ("step", "loss", "grad_norm", "lr", "tokens_seen", *COUNTED_FIELDS, "partial")
PACE_FIELDS = ("tokens_per_second", "peak_memory_gib", "mfu")
BUILT_IN_FIELDS = (*STEP_FIELDS, *PACE_FIELDS, "validation_loss")


@dataclass(frozen=True)
class ValidationRecord:
    step: int
    loss: float
    tokens: int
    seconds: float
    bits_per_byte: float | None  # None where no tokenizer tells how much text the tokens are

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf


@dataclass(frozen=True)
class StepRecord:
    """The same on every rank, but for the times."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens_seen: int
    clipped: bool
    replayed: bool
    skipped: bool  # for any reason: a gradient that is not finite, or either of the two below
    partial: bool  # skipped, but a one-pass route had already stepped the finite tensors
    seconds: float
    data_seconds: float
    validation: ValidationRecord | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # added terms of the loss, and callbacks' metrics
    skipped_spike: bool = False  # by training.spike_sigma
    skipped_listed: bool = False  # by training.skip_steps; the batch was not run, so loss and grad_norm are NaN


@dataclass(frozen=True)
class Pace:
    """Measured over the steps since the last logged one."""

    tokens_per_second: float
    seconds_per_step: float
    data_seconds_per_step: float
    peak_memory_gib: float
    largest_rank_loss: float
    tflops_per_rank: float
    mfu: float
    allocator: dict[str, float]


@dataclass
class TrainState:
    """The run's counters, which a checkpoint carries."""

    step: int = 0
    ntokens_seen: int = 0
    clipped: int = 0
    replayed: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0  # steps whose gradient was not finite, since the last update
    skipped_spike: int = 0
    skipped_listed: int = 0

    def count(self, record: StepRecord) -> None:
        self.step, self.ntokens_seen = record.step, record.tokens_seen
        for name in COUNTED_FIELDS:
            vars(self)[name] += getattr(record, name)
        if not (record.skipped_spike or record.skipped_listed):
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if record.skipped else 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Sink:
    """A place that records go."""

    def step(self, record: StepRecord, pace: Pace) -> None:
        """A logged step."""

    def validation(self, record: ValidationRecord) -> None:
        """A validation."""

    def close(self) -> None:
        """The run is over."""
