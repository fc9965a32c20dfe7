"""The `torchtitan` command."""

import importlib
import os
import sys

from torchtitan.errors import UserError, did_you_mean, explain
from torchtitan.utils.log import allow_unicode_output, print_error

COMMANDS = {
    "train": "Train, alone or under torchrun.",
    "launch": "Train on NGPU ranks of this machine.",
    "config": "Print the resolved configuration as TOML.",
    "estimate": "Predict a run's memory and duration, without the hardware.",
    "check": "Test the machines and folders for a run, started as the run would be.",
    "prepare": "Tokenize the configured data ahead of the run.",
    "data": "Show what a step trained on, or will.",
    "eval": "Score a checkpoint or a Hugging Face model on your data.",
    "export": "Write a Hugging Face model folder from a checkpoint.",
    "generate": "Continue a prompt with a checkpoint or a Hugging Face model.",
    "compare": "Rank and plot runs, and find the step at which they diverge.",
}


def main() -> None:
    allow_unicode_output()
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: torchtitan COMMAND [--help]\n")
        print("\n".join(f"  {command:<9} {purpose}" for command, purpose in COMMANDS.items()))
        return
    try:
        if name not in COMMANDS:
            raise UserError(f"The commands are {', '.join(COMMANDS)}, not {name!r}.{did_you_mean(name, COMMANDS)}")
        module = importlib.import_module("torchtitan.train" if name == "train" else f"torchtitan.cli.{name}")
        sys.exit(module.main(arguments))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Exception, KeyboardInterrupt) as error:
        if (explained := explain(error)) is None:
            raise
        message, status = explained
        print_error(message)
        sys.exit(status)


if __name__ == "__main__":
    main()
