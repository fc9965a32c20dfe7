"""Show the rows that a step trained on, or will. Other flags configure the run."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from torchtitan.cli.arguments import Parser, number, read_config
from torchtitan.data.row import Row
from torchtitan.distributed.ranks import whole_number_from
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import log_to_console, printable

_MOST_STEPS = 10**11  # so that the count of rows fits 64 bits


def main(arguments: Sequence[str]) -> int:
    parser = Parser("data", __doc__)
    parser.option("step", type=number(int, 1, _MOST_STEPS), required=True, help="the first step, counted from 1")
    parser.option("count", type=number(int, 1, _MOST_STEPS), default=1, help="steps to show (default: 1)")
    parser.option("world_size", type=number(int, 1, 2**20), help="the run's ranks, if its batch depends on them")
    parser.option("json", action="store_true", help="print one object a row")
    options, flags = parser.parse_known_args(arguments)
    steps, results = range(options.step, options.step + options.count), sys.stdout
    world_size = options.world_size or whole_number_from("NGPU", whole_number_from("WORLD_SIZE", 0))
    with redirect_stdout(sys.stderr):  # which takes the log, and whatever a plug-in prints
        config = read_config("data", flags)
        log_to_console()

        from torchtitan.data.batches import make_batch  # these import torch
        from torchtitan.tools.inspection import RunData

        data = RunData(config, steps, world_size)
        for step in steps:
            (rows, seq_len), is_passed_over = data.rows(step), data.is_passed_over(step)
            for place, (source, row) in enumerate(rows):
                if options.json:
                    batch = make_batch([row], seq_len, None)
                    origin = {"step": step, "row": place, "source": source, "files": list(map(str, row.files))}
                    tokens = {"inputs": batch.inputs[0].tolist(), "labels": batch.labels[0].tolist()}
                    print(json.dumps(origin | {"skipped_listed": is_passed_over} | tokens), file=results)
                else:
                    title = f"step {step}{' (passed over by training.skip_steps)' * is_passed_over}, row {place}"
                    print(*_as_text(title, source, row, data.run.inputs.tokenizer), sep="\n", file=results)
    return 0


def _as_text(title: str, source: str, row: Row, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Every line of the data stands behind a mark, so that none can pass for a heading or for another part."""
    tokens = row.tokens.tolist()
    trained = [False, *([True] * (len(tokens) - 1) if row.trained is None else row.trained[1:].tolist())]
    files = ", ".join(map(str, row.files))
    files = f" ({files})" if files not in ("", source) else ""
    yield printable(f"{title}: {source}{files}, {sum(trained):,} tokens to train on").replace("\n", r"\n")
    for is_trained, pairs in itertools.groupby(zip(trained, tokens, strict=True), lambda pair: pair[0]):
        part = [token for _, token in pairs]
        if tokenizer and max(tokens) < tokenizer.vocab_size:
            text = printable(tokenizer.decode_with_special(part))
        else:
            text = " ".join(map(str, part))
        for line in text.replace("\n", "↵\n").removesuffix("\n").split("\n"):
            yield f"  {'+' if is_trained else '-'} {line}"
