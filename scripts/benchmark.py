"""The entry point of every benchmark: `python scripts/benchmark.py [NAME] [flags]`.

Each is a module in benchmarks/ with a `main()`, and has a `--help` of its own. It exits with 1 if a target is missed.
"""

import importlib
import sys

BENCHMARKS = {
    "speed": "tokens/s and memory against transformers, and on two ranks (the default)",
    "change": "speed and memory against another checkout",
    "same-run": "whether another checkout trains the same, bit for bit",
    "chat": "packed conversations against transformers on padded batches",
    "chat-prepare": "the memory and time of tokenizing conversations, against another checkout",
    "experts": "a mixture of experts against transformers' Qwen3-MoE",
    "early-step": "the memory and time of stepping in backward",
    "clipping": "the loss that each clipping route reaches",
    "rollback": "automatic rollback, on healthy runs and on one that diverges",
    "time-to-loss": "how soon Muon reaches the loss of transformers with AdamW",
    "tasks": "scoring tasks against lm_eval's own model on an export",
    "mup": "whether the best learning rate transfers from width 32 to 256, with and without muP",
    "data": "tokenizing and loading",
    "bucket-data": "the wait for token files in a bucket that adds 50 ms to each request",
    "scale": "saving and resuming Llama 405B, as rank 0 of 512",
    "bucket-save": "the memory of a save to a bucket, against a local one",
    "export-mean": "the memory of exporting the mean of many checkpoints",
    "gpu-work": "FLOPs, bytes and kernel launches of each GPU config, counted without a GPU",
    "gpu-speed": "tokens/s, MFU and peak memory of one model on this machine's GPU",
}


def main() -> int | None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        print("\n".join(f"  {name:<13} {purpose}" for name, purpose in BENCHMARKS.items()))
        return 0
    has_name = arguments and not arguments[0].startswith("-")
    name = arguments.pop(0) if has_name else "speed"
    if name not in BENCHMARKS:
        sys.exit(f"error: The benchmarks are {', '.join(BENCHMARKS)}, not {name!r}.")
    sys.argv = [f"{sys.argv[0]} {name}", *arguments]  # what the benchmark's own parser reads
    return importlib.import_module(f"benchmarks.{name.replace('-', '_')}").main()


if __name__ == "__main__":
    sys.exit(main())
