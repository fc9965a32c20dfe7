"""Show the rows that a step trained on, or will. Other flags configure the run."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from torchtitan.cli.arguments import Parser, number, read_config
from torchtitan.data.sources import Row
from torchtitan.distributed.ranks import world_size_from_environment
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import log_to_console, printable

_MAX_STEP = 10**11  # so that the number of samples fits in 64 bits


def main(arguments: Sequence[str]) -> int:
    parser = Parser("data", __doc__)
    parser.option("step", type=number(int, 1, _MAX_STEP), required=True, help="the first step, counted from 1")
    parser.option("count", type=number(int, 1, _MAX_STEP), default=1, help="steps to show (default: 1)")
    parser.option("world_size", type=number(int, 1, 2**20), help="the run's ranks, if they set its batch size")
    parser.option("json", action="store_true", help="print one JSON object for each row")
    options, flags = parser.parse_known_args(arguments)
    steps = range(options.step, options.step + options.count)
    world_size = options.world_size or world_size_from_environment(default=0)
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # keeps the log, and anything that a plug-in prints, out of the results
        config = read_config("data", flags)
        log_to_console()

        from torchtitan.data.batches import collate  # these two import torch
        from torchtitan.tools.inspection import RunData

        data = RunData(config, steps, world_size)
        for step, rows, seq_len, is_skipped in data:
            for index, (source, row) in enumerate(rows):
                if options.json:
                    batch = collate([row], seq_len, None)
                    origin = {"step": step, "row": index, "source": source, "files": list(map(str, row.files))}
                    tokens = {"inputs": batch.inputs[0].tolist(), "labels": batch.labels[0].tolist()}
                    print(json.dumps(origin | {"skipped_listed": is_skipped} | tokens), file=stdout)
                else:
                    note = " (skipped by training.skip_steps or a rollback)" if is_skipped else ""
                    lines = _format_row(f"step {step}{note}, row {index}", source, row, data.run.inputs.tokenizer)
                    print(*lines, sep="\n", file=stdout)
    return 0


def _format_row(title: str, source: str, row: Row, tokenizer: Tokenizer | None) -> Iterator[str]:
    """A heading, and then the sample's text, with + before target tokens and - before the others.

    Every line of the text gets such a prefix, so that the data cannot imitate a heading or a differently marked span.
    """
    tokens = row.tokens.tolist()
    is_target = [True] * len(tokens) if row.trained is None else row.trained.tolist()
    is_target[0] = False  # the first token is only an input
    files = ", ".join(map(str, row.files))
    origin = source if files in ("", source) else f"{source} ({files})"
    yield printable(f"{title}: {origin}, {sum(is_target):,} tokens to train on").replace("\n", r"\n")
    for are_targets, pairs in itertools.groupby(zip(is_target, tokens, strict=True), lambda pair: pair[0]):
        span = [token for _, token in pairs]
        if tokenizer and max(tokens) < tokenizer.vocab_size:
            text = printable(tokenizer.decode_with_special(span))
        else:
            text = " ".join(map(str, span))
        for line in text.replace("\n", "↵\n").removesuffix("\n").split("\n"):
            yield f"  {'+' if are_targets else '-'} {line}"
