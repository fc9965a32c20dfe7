"""Prints the share of a step that is neither the model's forward and backward nor Adam's kernel."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.optim.rules import adam

seconds = {"model": 0.0, "hand-over": 0.0, "adam": 0.0}


def timed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[kind] += time.perf_counter() - started
        return result

    return run


with tempfile.TemporaryDirectory() as folder:
    values = {**json.loads(sys.argv[1]), "job.dump_folder": folder, "metrics.log_freq": 1, "training.steps": 4}
    with build_trainer(load_config(overrides=values | {"metrics.enable_tensorboard": True})) as trainer:
        model = timed("model", trainer.executor.forward_backward)
        # Norms are taken as gradients are handed over, inside that call, and are our own work.
        trainer.executor.forward_backward = lambda batch, on_final: model(batch, timed("hand-over", on_final))
        adam.adam = timed("adam", adam.adam)
        started = time.perf_counter()
        trainer.run()
        total = time.perf_counter() - started
print((total - seconds["model"] + seconds["hand-over"] - seconds["adam"]) / total)
