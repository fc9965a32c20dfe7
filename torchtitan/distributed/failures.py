"""Turns torch's errors for a lost peer and for running out of memory into messages that say what to do.

Imports no torch.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchtitan.config.schema import Config
from torchtitan.errors import JobError

# Gloo and the CPU allocator raise plain RuntimeErrors, so only the text tells the causes apart.
_TIMED_OUT = re.compile(r"Timed out waiting|Application timeout|[Ww]ait timeout|Timed out after|timed out after")
_CONNECTION_CLOSED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory")


class LostRankError(JobError):
    """Another rank has exited or does not respond, so no further collective can succeed."""


@contextmanager
def explain_lost_ranks(current_timeout: Callable[[], tuple[str, int]]) -> Iterator[None]:
    """Raises LostRankError if a collective fails because of a missing peer.

    `current_timeout` returns the config key of the timeout that applies at that moment, and its value.
    """
    try:
        yield
    except RuntimeError as error:
        from torch.distributed import DistStoreError

        text = f"{error} {error.__cause__}"  # a pipeline stage wraps the original error
        if isinstance(error, DistStoreError) or _TIMED_OUT.search(text):
            raise timeout_error("Another rank", *current_timeout()) from None
        if _CONNECTION_CLOSED.search(text):
            raise LostRankError("The connection to another rank was lost. That rank's output has the cause.") from None
        raise


def timeout_error(who: str, timeout_key: str, seconds: int) -> LostRankError:
    return LostRankError(
        f"{who} did not answer within {timeout_key} = {seconds:,}, so the job ends. Look for a rank that has stopped "
        "or is stuck on a file. If it was only slow, increase the timeout."
    )


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turns an out-of-memory error, on a GPU or a CPU, into a JobError that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
                raise JobError(f"Out of memory: {str(cause)[:300]}\n{advice}") from None
            cause = cause.__cause__  # a pipeline stage wraps the original error
        raise


def training_memory_advice(config: Config) -> str:
    options = "".join(f"\n  - {option}" for option in _ways_to_save_memory(config))
    return (
        f"These options save memory without changing the result of training:{options}\n"
        "`torchtitan estimate --world_size N --memory_gib M`, with your flags, lists the layouts that fit."
    )


def _ways_to_save_memory(config: Config) -> Iterator[str]:
    training = config.training
    has_pipeline = config.parallelism.pipeline_parallel_degree > 1
    if has_pipeline:
        yield "a smaller parallelism.pipeline_parallel_microbatch_size, or the 1F1B schedule"
    elif training.local_batch_size > 1:
        same_batch = "" if training.batch_schedule else ", with training.global_batch_size set to the batch you want"
        yield f"a smaller training.local_batch_size{same_batch}"
    if config.activation_checkpoint.mode != "full":
        yield "--activation_checkpoint.mode full"
    if not config.optimizer.early_step_in_backward and not has_pipeline:
        yield "--optimizer.early_step_in_backward, if there is no gradient accumulation"
    if not training.enable_cpu_offload:
        yield "--training.enable_cpu_offload, on a GPU"
    yield "a smaller training.loss_chunk_tokens"
    yield "more ranks for FSDP, or tensor or context parallelism"
