"""Measures the loss on held-out data, and leaves the training run as it was."""

import math
import time

import torch

from torchtitan.batch import IGNORED_LABEL
from torchtitan.config.schema import ValidationConfig
from torchtitan.data.batches import to_device
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.validation import ValidationBatches
from torchtitan.data.workers import Workers
from torchtitan.metrics.record import ValidationRecord
from torchtitan.parallel.executor import Executor


class Validator:
    def __init__(
        self, config: ValidationConfig, batches: ValidationBatches, executor: Executor, tokenizer: Tokenizer | None
    ) -> None:
        self.config, self.executor, self.world = config, executor, executor.world
        self.batches = Workers(batches, config.dataloader, self.world.device)
        self.token_bytes = torch.zeros(executor.parts[0].shape.vocab_size, dtype=torch.long)
        if tokenizer:
            self.token_bytes[: tokenizer.vocab_size] = torch.from_numpy(tokenizer.token_bytes())

    def is_due(self, step: int) -> bool:
        return step % self.config.freq == 0

    def run(self, step: int) -> ValidationRecord:
        started, world = time.perf_counter(), self.world
        loss = torch.zeros((), dtype=torch.float64, device=world.device)
        tokens = text_bytes = 0
        with world.patiently(), self.executor.evaluating() as loss_share:
            for batch in self.batches:
                loss += loss_share(to_device(batch, world.device))
                labels = batch.labels[batch.labels != IGNORED_LABEL]
                tokens, text_bytes = tokens + len(labels), text_bytes + int(self.token_bytes[labels].sum())
            total, *counts = world.sum(torch.cat([loss[None], loss.new_tensor([tokens, text_bytes])])).tolist()
        tokens, text_bytes = (round(count) // world.layout.ranks_with_same_rows for count in counts)
        bits_per_byte = total / math.log(2) / text_bytes if text_bytes else None
        return ValidationRecord(step, total / tokens, tokens, time.perf_counter() - started, bits_per_byte)
