"""Test the machines before a run. Start it like the run: with its flags, and alone, with NGPU or under torchrun."""

import os
import signal
import sys
from collections.abc import Sequence

from torchtitan.cli.arguments import Parser, number, read_config
from torchtitan.cli.launch import local_world_size
from torchtitan.distributed.launcher import end_with_launcher, exit_now, launch, report_failure
from torchtitan.distributed.ranks import Ranks
from torchtitan.distributed.signals import stop_signals
from torchtitan.errors import UserError
from torchtitan.utils.log import log_to_console

_TIMEOUT_SECONDS = 30


def main(arguments: Sequence[str]) -> int:
    end_with_launcher()
    parser = Parser("check", __doc__)
    parser.option(
        "timeout",
        type=number(float, 1, 86_400),
        help=f"seconds that any wait may take (default: {_TIMEOUT_SECONDS}, or a lower comm.init_timeout_seconds)",
    )
    options, flags = parser.parse_known_args(arguments)
    config = read_config("check", flags)
    ranks = Ranks.from_environment()
    if config.comm.mode == "fake_backend":
        raise UserError('The check tests real ranks, so it cannot run with comm.mode = "fake_backend".')
    if "WORLD_SIZE" not in os.environ and (world_size := local_world_size()) > 1:
        return launch([sys.executable, "-m", "torchtitan", "check", *arguments], world_size)

    log_to_console(shown=ranks.rank == 0)
    for stop in stop_signals():
        signal.signal(stop, signal.default_int_handler)  # raise, so that the storage check removes its marker file
    status = 0
    try:
        # Imported late, because torch takes seconds to load and an error in the flags should not wait for that.
        from torchtitan.tools.check import run_checks

        run_checks(config, ranks, options.timeout or min(_TIMEOUT_SECONDS, config.comm.init_timeout_seconds))
    except (Exception, KeyboardInterrupt) as error:
        status = report_failure(error, ranks.rank)
    exit_now(status)  # a probe that hung still has its thread
