"""Score a checkpoint or a Hugging Face model on validation data and validation.tasks. Supports NGPU and torchrun."""

import json
import math
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from torchtitan.cli.arguments import Parser
from torchtitan.cli.launch import local_world_size
from torchtitan.config.manager import resolve
from torchtitan.config.parsing import read_flags
from torchtitan.config.schema import Config
from torchtitan.distributed.failures import explain_out_of_memory
from torchtitan.distributed.launcher import end_with_launcher, exit_now, launch, report_failure
from torchtitan.distributed.ranks import Ranks, logging_ranks
from torchtitan.errors import UserError
from torchtitan.metrics.record import ValidationRecord
from torchtitan.train import configure_allocator
from torchtitan.utils.log import log_to_console, logger, printable

_OUT_OF_MEMORY_ADVICE = "Lower validation.local_batch_size or training.loss_chunk_tokens, or use more ranks."


def main(arguments: Sequence[str]) -> int:
    end_with_launcher()
    configure_allocator()
    parser = Parser("eval", f"{__doc__} Configuration flags come after FOLDER.")
    parser.add_argument(
        "folder", metavar="FOLDER", help="a step folder or its URL, a Hugging Face folder, or a hub name"
    )
    parser.option("json", action="store_true", help="print the loss and the task scores as one object")
    parser.option("ema", action="store_true", help="use the checkpoint's EMA instead of its weights")
    options, flags = parser.parse_known_args(arguments)
    ranks = Ranks.from_environment()
    with redirect_stdout(sys.stderr):  # stdout is for the result, so the log and a plugin's prints go to stderr
        config, notices = resolve(flags)
        config = _checked_config(config, flags)
        if "WORLD_SIZE" not in os.environ and (world_size := local_world_size()) > 1:
            return launch([sys.executable, "-m", "torchtitan", "eval", *arguments], world_size)
        log_to_console(shown=ranks.rank in logging_ranks(), rank=ranks.rank)
        for notice in notices:
            logger.warning(notice)
        record = _evaluate(options.folder, config, ranks, ema=options.ema)
    if ranks.rank == 0:
        print(_as_json(record) if options.json else _as_text(record))
    return 0


def _checked_config(config: Config, flags: Sequence[str]) -> Config:
    """Turns validation on if the user names data for it."""
    if config.comm.mode == "fake_backend":
        raise UserError('An evaluation needs real values, so it cannot run with comm.mode = "fake_backend".')
    validation = config.validation
    has_dataset_flag = any(flag.name == "validation.dataset" for flag in read_flags(flags))
    if validation.dataset != "builtin" or validation.enable or validation.held_out_share or has_dataset_flag:
        return config.with_values({"validation.enable": True})
    if not validation.tasks:
        raise UserError(
            "Name the data to evaluate on with --validation.dataset_path or --validation.dataset, or name tasks with "
            "--validation.tasks."
        )
    return config


def _evaluate(location: str, config: Config, ranks: Ranks, *, ema: bool) -> ValidationRecord:
    from torchtitan.tools.evaluation import evaluate  # late, so that a bad flag is reported before torch loads

    try:
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            return evaluate(location, config, ema=ema)
    except (Exception, KeyboardInterrupt) as error:
        if ranks.world_size > 1:
            exit_now(report_failure(error, ranks.rank))  # the other ranks may be waiting in a collective
        raise


def _as_json(record: ValidationRecord) -> str:
    names = () if record.loss is None else ("loss", "perplexity", "bits_per_byte", "tokens")
    values = {name: getattr(record, name) for name in names} | record.metrics
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}
    return json.dumps(finite)  # JSON has no NaN or infinity


def _as_text(record: ValidationRecord) -> str:
    lines = [f"{printable(name)} {value:.5f}" for name, value in record.metrics.items()]
    if record.loss is not None:
        bits = "" if record.bits_per_byte is None else f", {record.bits_per_byte:.4f} bits per byte"
        loss = f"loss {record.loss:.5f}, perplexity {record.perplexity:,.2f}{bits}, over {record.tokens:,} tokens"
        lines.insert(0, loss)
    return "\n".join(lines)
