"""Validation: measures the loss on held-out data, without changing any state of the training run."""

import math
import time

import torch

from torchtitan.batch import IGNORED_LABEL
from torchtitan.config.schema import ValidationConfig
from torchtitan.data.batches import ValidationBatches, Workers, to_device
from torchtitan.metrics.record import ValidationRecord
from torchtitan.parallel.executor import Executor
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger


class Validator:
    def __init__(
        self, config: ValidationConfig, batches: ValidationBatches, executor: Executor, tokenizer: Tokenizer | None
    ) -> None:
        """The tokenizer says how many bytes of text each token stands for, which gives the bits per byte."""
        self.config = config
        self.executor = executor
        self.world = executor.world
        self.batches = Workers(batches, config.dataloader, self.world.device)
        self.token_bytes = torch.zeros(executor.parts[0].shape.vocab_size, dtype=torch.long)  # [vocab]
        self.tokenizer_size = tokenizer.vocab_size if tokenizer else len(self.token_bytes)
        if tokenizer:
            self.token_bytes[: tokenizer.vocab_size] = torch.from_numpy(tokenizer.token_bytes())
        else:
            logger.info("Validation reports no bits per byte: set model.tokenizer_path to the token files' tokenizer.")

    def is_due(self, step: int) -> bool:
        return step % self.config.freq == 0

    def run(self, step: int) -> ValidationRecord:
        """Score the current weights on the validation data. Collective."""
        started = time.perf_counter()
        world = self.world
        loss_sum = torch.zeros(1, dtype=torch.float64, device=world.device)
        counts = torch.zeros(3, dtype=torch.float64)  # labels, their bytes of text, labels that the tokenizer lacks
        with world.with_init_timeout(), self.executor.evaluating() as loss_share:
            for batch in self.batches:
                loss_sum += loss_share(to_device(batch, world.device))
                labels = batch.labels[batch.labels != IGNORED_LABEL]
                counts[0] += len(labels)
                counts[1] += self.token_bytes[labels].sum()
                counts[2] += (labels >= self.tokenizer_size).sum()
            loss, *totals = world.sum(torch.cat([loss_sum, counts.to(world.device)])).tolist()
        # The ranks of a pipeline, tensor or context group have all counted the same rows.
        tokens, text_bytes, unknown = (round(total) // world.layout.ranks_with_same_rows for total in totals)
        if unknown:
            logger.warning(
                f"No bits per byte: {unknown:,} validation tokens are beyond the tokenizer's {self.tokenizer_size:,}. "
                "Set model.tokenizer_path to the tokenizer that made the token files."
            )
        bits_per_byte = loss / math.log(2) / text_bytes if text_bytes and not unknown else None
        return ValidationRecord(step, loss / tokens, tokens, time.perf_counter() - started, bits_per_byte)
