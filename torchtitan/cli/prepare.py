"""`torchtitan prepare`: tokenizes the configured data into the cache, so that the run can start at once."""

import time
from collections.abc import Sequence

from torchtitan.cli.arguments import read_config
from torchtitan.config.layout import fewest_ranks, resolve_layout
from torchtitan.distributed.ranks import world_size_from_environment
from torchtitan.run import Run
from torchtitan.utils.log import log_to_console, logger


def main(arguments: Sequence[str]) -> int:
    config = read_config("prepare", arguments)
    log_to_console()
    started = time.perf_counter()
    batch_size = config.training.final_batch_size
    if batch_size < 0 and config.validation.enable and config.validation.steps > 0:
        # The cache key of streamed validation data includes its length, which then depends on the number of ranks.
        world_size = world_size_from_environment(default=fewest_ranks(config))
        batch_size = resolve_layout(config, world_size).global_batch_size
        logger.info(f"validation.steps counts batches of {batch_size} sequences, as with NGPU = {world_size}.")
    Run(config).open_data(batch_size)
    logger.info(f"Ready after {time.perf_counter() - started:.2f} s")
    return 0
