"""A run's length in steps, where it is given in tokens or epochs. Imports no torch."""

import math
from collections.abc import Sequence
from fractions import Fraction

from torchtitan.checkpoint.saved_assets import expected_start
from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.data.mix_history import tokens_taken
from torchtitan.data.sequences import ShuffledCorpus, Source
from torchtitan.utils.log import logger


def length_in_steps(config: Config, layout: Layout, sources: Sequence[Source]) -> dict[str, int | None]:
    """The values that say the same length by training.steps alone. Only epochs need the sources.

    The steps that a checkpoint has behind it count with the batch size that they had.
    """
    training, identity = config.training, None
    if training.max_tokens:
        asked, tokens = f"training.max_tokens = {training.max_tokens:,}", Fraction(training.max_tokens)
    elif training.epochs:
        (source,) = sources
        assert isinstance(source, ShuffledCorpus)  # a stream is refused with the configuration
        asked, identity = f"training.epochs = {training.epochs:g}", source.identity
        tokens = Fraction(str(training.epochs)) * source.count * layout.seq_len  # as written: 0.1 is one tenth
    else:
        return {}
    saved = expected_start(config)
    done = saved.step if saved else 0
    taken = tokens_taken(saved.manifest.run.history, done, identity) if saved else 0
    steps = max(1, done + math.ceil((tokens - taken) / layout.tokens_per_step))
    behind = f", with {taken:,} tokens of it taken by step {done:,}" if done else ""
    logger.info(f"Length: {asked} ends at step {steps:,}{behind}")
    return {"training.steps": steps, "training.max_tokens": None, "training.epochs": None}
