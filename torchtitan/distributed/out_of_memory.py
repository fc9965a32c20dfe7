"""Turns running out of memory into a message that says what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan.config.schema import Config
from torchtitan.errors import JobError

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory")


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as failure:
        error: BaseException | None = failure
        while error and not (isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)):
            error = error.__cause__  # a pipeline stage wraps it
        if error is None:
            raise
        raise JobError(f"Out of memory: {str(error)[:300]}\n{advice}") from None


def training_advice(config: Config) -> str:
    remedies = "".join(f"\n  - {remedy}" for remedy in _remedies(config))
    return (
        f"These leave the training the same:{remedies}\n"
        "`torchtitan estimate --world_size N --memory_gib M`, with your flags, lists the layouts that fit."
    )


def _remedies(config: Config) -> Iterator[str]:
    training, parallelism = config.training, config.parallelism
    if parallelism.pipeline_parallel_degree > 1:
        yield "a smaller parallelism.pipeline_parallel_microbatch_size, or the 1F1B schedule"
    elif training.local_batch_size > 1:
        yield "a smaller training.local_batch_size, with training.global_batch_size set to the batch you want"
    if config.activation_checkpoint.mode != "full":
        yield "--activation_checkpoint.mode full"
    if not config.optimizer.early_step_in_backward and parallelism.pipeline_parallel_degree == 1:
        yield "--optimizer.early_step_in_backward, where a step is one microbatch"
    if not training.enable_cpu_offload:
        yield "--training.enable_cpu_offload, on a GPU"
    yield "a smaller training.loss_chunk_tokens"
    yield "more ranks for FSDP, or tensor or context parallelism"
