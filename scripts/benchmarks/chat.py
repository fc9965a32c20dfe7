"""Trained tokens a second on conversations, against transformers' Llama on batches of 8 padded to their longest."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from benchmarks import workloads
from benchmarks.harness import Contender, Lines, judge, take_turns

SHORTEST, LONGEST, PEER_BATCH, CONVERSATIONS = 32, 512, 8, 4096
WARM_UP = 1
# With the tokenizer of plain bytes, an example is BOS, the prompt, the answer and EOS.
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"


def write_conversations(path: Path) -> None:
    """Half of each is prompt. The peer's timed batches are a small sample, so the lengths come in even runs of 64."""
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(CONVERSATIONS // 64):
            shares = (generator.permutation(64) + generator.random(64)) / 64
            for length in (SHORTEST + shares * (LONGEST + 1 - SHORTEST)).astype(int).tolist():
                text = generator.integers(ord("a"), ord("z") + 1, length - 2, np.uint8).tobytes().decode()
                print(json.dumps({"prompt": text[: length // 2 - 1], "completion": text[length // 2 - 1 :]}), file=file)


def summarize(name: str, lines: Lines) -> tuple[float, float]:
    """Trained tokens a second, and the share of padding, over all timed steps."""
    seconds = sum(line["positions"] / line["tokens_per_second"] for line in lines)
    trained, padding, positions = (sum(line[key] for line in lines) for key in ("trained", "padding", "positions"))
    print(
        f"{name}: {trained / seconds:,.0f} trained tokens a second; of {positions:,} positions in {len(lines)} steps, "
        f"{trained / positions:.1%} are trained on and {padding / positions:.1%} are padding"
    )
    return trained / seconds, padding / positions


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="timed steps, which the two take in turn")
    parser.add_argument("--tiny", action="store_true", help="a small model, to see that the script runs")
    options = parser.parse_args()
    small = {"model.dim": 64, "model.n_layers": 1, "model.ffn_hidden_dim": 64, "model.vocab_size": 300}
    with tempfile.TemporaryDirectory() as folder:
        data, template = Path(folder, "chat.jsonl"), Path(folder, "template.jinja")
        write_conversations(data)
        template.write_text(TEMPLATE)
        values = workloads.CPU | (small if options.tiny else {}) | {"training.dataset_path": str(data)}
        ours = values | {"model.chat_template": str(template), "training.data_cache_path": folder}
        peer = values | {"training.local_batch_size": PEER_BATCH}
        contenders = {"ours": Contender("ours.py", ours, 1), "transformers": Contender("peer.py", peer, "chat")}
        turns = take_turns(contenders, WARM_UP + options.steps)
    (speed, padding), (peer_speed, _) = (summarize(name, lines[WARM_UP:]) for name, lines in turns.items())
    verdicts = [
        judge("trained tokens a second, over transformers'", [speed / peer_speed], at_least=2),
        judge("padding, in per cent", [100 * padding], at_most=5),
    ]
    return 0 if all(verdicts) else 1
