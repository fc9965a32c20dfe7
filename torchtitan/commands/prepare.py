"""`torchtitan prepare`: tokenize the configured data into the cache, ahead of the run."""

import time
from collections.abc import Sequence

from torchtitan.commands.arguments import read_config
from torchtitan.plan import find_inputs
from torchtitan.utils.log import log_to_console, logger


def main(arguments: Sequence[str]) -> int:
    config = read_config("prepare", arguments)
    log_to_console()
    inputs, started = find_inputs(config), time.perf_counter()
    batch_size = config.training.global_batch_size
    data = inputs.open_data(config, batch_size if batch_size > 0 else config.training.local_batch_size)
    for source in data.sources:
        logger.info(f"Data: {source.name}, {source.describe()}")
    for corpus in data.validation:
        logger.info(f"Validation: {len(corpus):,} tokens")
    logger.info(f"Ready after {time.perf_counter() - started:.2f} s")
    return 0
