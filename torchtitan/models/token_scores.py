"""The log-probabilities of chosen tokens, which the output head computes instead of the loss to score a task."""

from collections.abc import Callable

import torch
from torch import Tensor


class TokenScores:
    """Collects this rank's share of the scores of `targets` [slots, choices], which are token ids or IGNORED_LABEL.

    A position's label is its slot, and not a token. Labels reach the head sharded like the hidden states in every
    layout, and this way one position can have several targets.
    """

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets
        # Each target's log-probability, whether another token is more likely, and how often it was scored.
        self.values = targets.new_zeros(3, *targets.shape, dtype=torch.float32)

    def add(self, logits: Tensor, slots: Tensor, first_token: int, gather: Callable[[Tensor], Tensor] | None) -> None:
        """Scores the targets of `slots` [tokens], given their float32 logits [tokens, vocab_size].

        If the vocabulary is sharded, the logits start at `first_token`, `gather` all-gathers over the shards, and a
        target is scored on the rank that holds it.
        """
        targets = self.targets[slots]  # [tokens, choices]
        log_sum_exp = logits.logsumexp(-1)
        max_logit, greedy = logits.max(-1)
        greedy += first_token
        if gather is not None:
            gathered = gather(torch.stack([log_sum_exp.double(), max_logit.double(), greedy.double()]))
            log_sum_exps, max_logits, candidates = gathered.unbind(1)  # each [ranks, tokens]
            log_sum_exp = log_sum_exps.logsumexp(0).float()
            greedy = candidates.gather(0, max_logits.argmax(0, keepdim=True))[0].long()
        columns = (targets - first_token).clamp(0, logits.shape[1] - 1)
        is_local = columns + first_token == targets
        log_probabilities = logits.gather(1, columns) - log_sum_exp[:, None]
        values = [log_probabilities, (targets != greedy[:, None]).float(), torch.ones_like(log_probabilities)]
        self.values.index_add_(1, slots, torch.stack(values).where(is_local, 0))
