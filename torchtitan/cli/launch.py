"""`torchtitan launch`: validate the configuration once, then train on NGPU ranks of this machine."""

import os
import sys
from collections.abc import Sequence

from torchtitan import train
from torchtitan.config.manager import load_config
from torchtitan.config.render import exit_on_help
from torchtitan.distributed.launcher import launch
from torchtitan.distributed.ranks import int_from_environment, logging_ranks
from torchtitan.errors import UserError, refuse
from torchtitan.plan import gpu_problems
from torchtitan.run import Run
from torchtitan.utils.log import log_to_console

MAX_LOCAL_RANKS = 256


def main(arguments: Sequence[str]) -> int:
    exit_on_help("launch", arguments)
    config = load_config(arguments)
    world_size = 1 if config.comm.mode == "fake_backend" else local_world_size()
    if world_size == 1:
        return train.main(arguments)
    logging_ranks()  # refuses an invalid LOG_RANK
    log_to_console(shown=False)  # the ranks will log the same messages
    run = Run(config)
    _ = run.inputs  # refuses missing data before any rank starts
    problems = list(gpu_problems(run.config, run.shape, run.layout_plan(world_size).layout))
    if problems and _gpu_count():
        refuse(problems)
    return launch([sys.executable, "-m", "torchtitan.train", *arguments], world_size)


def _gpu_count() -> int:
    import torch  # this takes seconds, so call this function only when the answer matters

    return torch.cuda.device_count()


def local_world_size() -> int:
    """Returns the number of ranks to start: NGPU if it is set, and otherwise one for each GPU."""
    if not os.environ.get("NGPU"):
        return max(1, _gpu_count())
    requested = int_from_environment("NGPU", 1)
    if not 1 <= requested <= MAX_LOCAL_RANKS:
        raise UserError(f"NGPU is the number of ranks on this machine, from 1 to {MAX_LOCAL_RANKS}, not {requested}.")
    return requested
