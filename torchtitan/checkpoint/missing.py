"""`checkpoint.initialize_missing`: the weights that a run's initial checkpoint or Hugging Face folder may lack."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torchtitan.checkpoint.state import ModelState
from torchtitan.errors import did_you_mean, refuse
from torchtitan.utils.log import logger


@dataclass(frozen=True)
class MissingWeights:
    patterns: Sequence[str] = ()
    seed: int = 0

    def allows(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    @staticmethod
    def hint(lacking: Iterable[str]) -> str:
        """The end of an error about a checkpoint that lacks these weights."""
        name = next(iter(lacking), None)
        return (
            f" To start a new run with an initial value for {name}, see checkpoint.initialize_missing." if name else ""
        )

    def refuse_unmatched(self, names: Collection[str]) -> None:
        refuse(
            f"checkpoint.initialize_missing: no weight matches {pattern!r}. A pattern is a glob over whole names, such "
            f"as layers.*.attention.wq.weight.{did_you_mean(pattern, names)}"
            for pattern in self.patterns
            if not any(fnmatchcase(name, pattern) for name in names)
        )

    def initialize(self, model: ModelState, names: Sequence[str]) -> None:
        """Gives these weights and buffers the values that they would have in a run from scratch."""
        wanted = set(names)
        for part in model.parts:
            for name, tensor in ModelState([part]).tensors():
                if name in wanted:
                    part.initialize_tensor(name, tensor, self.seed)
        if names:
            logger.info(f"Initialized {len(names):,} weights that the initial checkpoint lacks, such as {names[0]}")
        elif self.patterns:
            logger.info(
                "The initial checkpoint has all the weights of checkpoint.initialize_missing, so they are loaded"
            )
