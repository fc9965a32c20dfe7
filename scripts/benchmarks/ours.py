"""The real trainer and loader as a contender: waits for a line, takes a step, and prints its figures."""

import json
import sys
import time

from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.distributed.device import peak_memory_gib

with build_trainer(load_config(overrides=json.loads(sys.argv[1]))) as trainer:
    steps, tokens = trainer.steps(), trainer.world.layout.tokens_per_step
    for _ in sys.stdin:
        started = time.perf_counter()
        next(steps)
        speed = tokens / (time.perf_counter() - started)
        print(
            json.dumps({"tokens_per_second": speed, "peak_memory_gib": peak_memory_gib(trainer.world.device)}),
            flush=True,
        )
