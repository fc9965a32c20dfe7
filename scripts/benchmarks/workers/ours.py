"""The real trainer and loader as a contender: waits for a line, takes a step, and prints its figures."""

import json
import os
import sys
import time

from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.distributed.device import peak_memory_gib
from torchtitan.distributed.launcher import end_with_launcher, launch

values, ranks = json.loads(sys.argv[1]), int(sys.argv[2])
if ranks > 1 and "RANK" not in os.environ:
    sys.exit(launch([sys.executable, *sys.argv], ranks))
end_with_launcher()

with build_trainer(load_config(overrides=values)) as trainer:
    if trainer.world.rank > 0:
        trainer.run()  # a step starts with a collective, where this rank waits for the first
    else:
        steps, world = trainer.steps(), trainer.world
        next_batch, batches = trainer.loader.next_batch, []
        trainer.loader.next_batch = lambda: batches.append(next_batch()) or batches[-1]
        for _ in sys.stdin:
            started = time.perf_counter()
            record = next(steps)
            figures = {"tokens_per_second": world.layout.tokens_per_step / (time.perf_counter() - started)}
            figures |= {"peak_memory_gib": peak_memory_gib(world.device), "replayed": record.replayed}
            figures |= {"data_seconds": record.data_seconds}
            if (batch := batches.pop()).documents is not None:
                trained, padding = (batch.labels >= 0).sum().item(), (batch.documents < 0).sum().item()
                figures |= {"positions": batch.labels.numel(), "trained": trained, "padding": padding}
            print(json.dumps(figures), flush=True)
