"""What a checkpoint records of its run, to tell at a resume whether this is still the same one."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import Config
from torchtitan.data.mix_history import Phase, SourceInPhase
from torchtitan.models.shape import Shape
from torchtitan.tokenizers.base import Tokenizer

if TYPE_CHECKING:  # a manifest is read before torch is imported
    from torchtitan.data.loader import Loader


@dataclass(frozen=True)
class RunIdentity:
    """What must stay the same for saved state to mean the same."""

    architecture: str
    shape: dict[str, Any]
    tokenizer: dict[str, str] | None  # name and fingerprint
    data: dict[str, Any]  # has_text, has_conversations, the history of the mix, and settings by the key that sets them
    layout: str  # this and the batch may change, and the log then says so
    global_batch_size: int

    @property
    def history(self) -> list[Phase]:
        """Format 1 knew one mix, and only the latest batch size."""
        data = self.data
        if "history" in data:
            return data["history"]
        settings = {name: value for name, value in data.items() if name.startswith("training.stream_")}
        sources = zip(data["names"], data["content"], data["training.sources' shares"], strict=True)
        members = [
            SourceInPhase(
                number=number,
                name=name,
                identity=identity,
                key=f"{data['debug.seed']}/{number}",
                settings=settings,
                weight=weight,
                taken=0,
            )
            for number, (name, identity, weight) in enumerate(sources)
        ]
        size, seq_len = self.global_batch_size, data["training.seq_len"]
        return [
            Phase(first_step=1, first_row=0, pattern_row=0, global_batch_size=size, seq_len=seq_len, sources=members)
        ]


def describe_tokenizer(tokenizer: Tokenizer | None) -> dict[str, str] | None:
    return {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint} if tokenizer else None


def describe_run(
    config: Config, shape: Shape, tokenizer: Tokenizer | None, loader: "Loader", *, has_text: bool
) -> RunIdentity:
    return RunIdentity(
        architecture=config.model.name,
        shape=asdict(shape),
        tokenizer=describe_tokenizer(tokenizer),
        data={
            "has_text": has_text,
            "has_conversations": loader.has_conversations,
            "training.seq_len": config.training.seq_len,
            "debug.seed": config.debug.seed,
            "history": loader.history,  # the list itself, which a resume goes on to fill
        },
        layout=loader.layout.describe(),
        global_batch_size=loader.layout.global_batch_size,
    )
