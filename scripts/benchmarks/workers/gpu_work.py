"""Counts one row of the gpu-work benchmark on the mock device, and prints it as JSON."""

import json
import sys
from collections import Counter

from tests.support.mock_cuda import fake_step
from torchtitan.config.manager import load_config
from torchtitan.models.registry import resolve_shape

name, world_size, what = sys.argv[1], int(sys.argv[2]), sys.argv[3]
flags = ["--job.config_file", name]
WORK = {
    "step": lambda rank: rank.step(),
    "replay": lambda rank: rank.step(clips=True),
    "undo": fake_step.undo,
    "expert_layer": lambda rank: rank.forward_backward(),
}


def count(layers: int) -> tuple[Counter, Counter]:
    """The calls, and their FLOPs or bytes."""
    options = {"change_model": fake_step.keep_only_experts} if what == "expert_layer" else {}
    calls, amounts = Counter(), Counter()
    with fake_step.fake_rank(load_config(flags, {"model.n_layers": layers}), world_size, **options) as rank:
        for work in rank.count(lambda: WORK[what](rank)):
            calls[work.kind, work.name, work.where] += 1
            amounts[work.kind, work.name, work.where] += work.amount
    return calls, amounts


def extended(shallow: int, one_deeper: int) -> int:
    a_layer = one_deeper - shallow
    return a_layer if what == "expert_layer" else shallow + (shape.n_layers - fewest) * a_layer


shape = resolve_shape(load_config(flags).model, None)
fewest = 1 + len(getattr(shape, "dense_layers", ()))  # the leading dense layers, and one of those that repeat
(calls, amounts), (more_calls, more_amounts) = count(fewest), count(fewest + 1)
entries = [
    [*key, extended(calls[key], more_calls[key]), extended(amounts[key], more_amounts[key])]
    for key in calls | more_calls
    if key[0] != "allocation"
]
print(json.dumps(entries))
