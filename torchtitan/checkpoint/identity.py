"""What a checkpoint records of its run, to tell at a resume whether this is still the same one."""

from dataclasses import asdict, dataclass
from typing import Any

from torchtitan.config.schema import Config
from torchtitan.data.loader import Loader
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.models.shape import Shape


@dataclass(frozen=True)
class RunIdentity:
    """What must stay the same for saved state to mean the same."""

    architecture: str
    shape: dict[str, Any]
    tokenizer: dict[str, str] | None  # name and fingerprint
    data: dict[str, Any]  # by the key that sets it; names are for messages only
    layout: str  # this and the batch may change, and the log then says so
    global_batch_size: int


def describe_run(
    config: Config, shape: Shape, tokenizer: Tokenizer | None, loader: Loader, *, has_text: bool
) -> RunIdentity:
    stream_keys = ("training.stream_lanes", "training.stream_shuffle_documents") if config.training.has_stream else ()
    return RunIdentity(
        architecture=config.model.name,
        shape=asdict(shape),
        tokenizer={"name": tokenizer.name, "fingerprint": tokenizer.fingerprint} if tokenizer else None,
        data={
            "names": [source.name for source in loader.sources],
            "has_text": has_text,
            "content": [source.identity for source in loader.sources],
            "training.seq_len": config.training.seq_len,
            "debug.seed": config.debug.seed,
            "training.sources' shares": loader.mixture.counts.tolist(),
            **{name: config.value_of(name) for name in stream_keys},
        },
        layout=loader.layout.describe(),
        global_batch_size=loader.layout.global_batch_size,
    )
