"""How tensor parallelism splits a Llama block."""

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)


def block_plan(qk_norm: bool = False) -> dict[str, ParallelStyle]:
    """Norms work on a share of the positions; attention and the feed-forward, on a share of the width."""
    by_position, whole = Shard(1), Replicate()
    plan: dict[str, ParallelStyle] = {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(
            input_layouts=(by_position, None, None), desired_input_layouts=(whole, None, None)
        ),
        "attention.wq": ColwiseParallel(),
        "attention.wk": ColwiseParallel(),
        "attention.wv": ColwiseParallel(),
        "attention.wo": RowwiseParallel(output_layouts=by_position),
        "ffn_norm": SequenceParallel(),
        "feed_forward": PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
        # These outputs stay DTensors, which remember a width that the degree does not divide.
        "feed_forward.w1": ColwiseParallel(use_local_output=False),
        "feed_forward.w3": ColwiseParallel(use_local_output=False),
        "feed_forward.w2": RowwiseParallel(output_layouts=by_position),
    }
    if qk_norm:
        # Each rank norms its own heads (dimension 2) with a replica of the weight, whose gradient is then Partial.
        plan |= {f"attention.{x}_norm": SequenceParallel(sequence_dim=2, use_local_output=True) for x in "qk"}
    return plan
