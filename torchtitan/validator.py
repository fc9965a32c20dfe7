"""Measures the loss on held-out data, and leaves the training run as it was."""

import math
import time

import torch

from torchtitan.batch import IGNORED_LABEL
from torchtitan.config.schema import ValidationConfig
from torchtitan.data.batches import to_device
from torchtitan.data.validation import ValidationBatches
from torchtitan.data.workers import Workers
from torchtitan.metrics.record import ValidationRecord
from torchtitan.parallel.executor import Executor
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger


class Validator:
    def __init__(
        self, config: ValidationConfig, batches: ValidationBatches, executor: Executor, tokenizer: Tokenizer | None
    ) -> None:
        self.config, self.executor, self.world = config, executor, executor.world
        self.batches = Workers(batches, config.dataloader, self.world.device)
        self.token_bytes = torch.zeros(executor.parts[0].shape.vocab_size, dtype=torch.long)
        self.known_tokens = tokenizer.vocab_size if tokenizer else len(self.token_bytes)
        if tokenizer:
            self.token_bytes[: tokenizer.vocab_size] = torch.from_numpy(tokenizer.token_bytes())
        else:
            logger.info("Validation reports no bits per byte: set model.tokenizer_path to the token files' tokenizer.")

    def is_due(self, step: int) -> bool:
        return step % self.config.freq == 0

    def run(self, step: int) -> ValidationRecord:
        started, world = time.perf_counter(), self.world
        loss = torch.zeros((), dtype=torch.float64, device=world.device)
        tokens = text_bytes = unknown = 0
        with world.with_init_timeout(), self.executor.evaluating() as loss_share:
            for batch in self.batches:
                loss += loss_share(to_device(batch, world.device))
                labels = batch.labels[batch.labels != IGNORED_LABEL]
                tokens, text_bytes = tokens + len(labels), text_bytes + int(self.token_bytes[labels].sum())
                unknown += int((labels >= self.known_tokens).sum())
            total, *counts = world.sum(torch.cat([loss[None], loss.new_tensor([tokens, text_bytes, unknown])])).tolist()
        tokens, text_bytes, unknown = (round(count) // world.layout.ranks_with_same_rows for count in counts)
        if unknown:
            logger.warning(
                f"No bits per byte: {unknown:,} validation tokens are beyond the tokenizer's {self.known_tokens:,}. "
                "Set model.tokenizer_path to the tokenizer that made the token files."
            )
        bits_per_byte = total / math.log(2) / text_bytes if text_bytes and not unknown else None
        return ValidationRecord(step, total / tokens, tokens, time.perf_counter() - started, bits_per_byte)
