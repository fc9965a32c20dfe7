"""The entry point of a rank: `python -m torchtitan.train [flags]`, alone or under torchrun."""

import os
import sys
import time
from collections.abc import Sequence

from torchtitan.config.manager import resolve
from torchtitan.config.render import exit_on_help
from torchtitan.config.schema import Config
from torchtitan.distributed.failures import explain_out_of_memory, training_memory_advice
from torchtitan.distributed.launcher import end_with_launcher, exit_now, report_failure
from torchtitan.distributed.ranks import Ranks, dry_run_rank_and_world_size, logging_ranks
from torchtitan.utils.log import allow_unicode_output, log_to_console, logger


def main(arguments: Sequence[str]) -> int:
    allow_unicode_output()
    exit_on_help("train", arguments)
    end_with_launcher()
    configure_allocator()  # before a plug-in imports torch
    ranks = Ranks()
    try:
        ranks = Ranks.from_environment()
        log_to_console(shown=ranks.rank in logging_ranks(), rank=ranks.rank)
        config, notices = resolve(arguments)
        for notice in notices:
            logger.warning(notice)
        if config.comm.mode == "fake_backend":
            from torchtitan.tools.estimate.dry_run import dry_run

            dry_run(config, *dry_run_rank_and_world_size())
            return 0
        with explain_out_of_memory(training_memory_advice(config)):
            return _train(config)
    except (Exception, KeyboardInterrupt) as error:
        status = report_failure(error, ranks.rank)
    if ranks.world_size > 1:
        exit_now(status)
    return status


def configure_allocator() -> None:
    """PyTorch reads the variable for CUDA in preference to the general one, so ours would hide the user's."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _train(config: Config) -> int:
    # Imported late: torch takes seconds to load, and an error in the flags should not wait for it.
    from torchtitan.build import build_trainer
    from torchtitan.summary import log_end

    with build_trainer(config) as trainer:
        started = time.monotonic()
        trainer.run()
        log_end(trainer, time.monotonic() - started)
        if trainer.was_stopped and not trainer.saver.last_saved:
            return 128 + max(trainer.world.host.gather(trainer.stop_request.signal_number))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
