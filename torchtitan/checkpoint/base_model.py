"""The files that a Hugging Face base model came with, which every save of the run carries."""

from pathlib import Path

from torchtitan.config.schema import Config


def carried_files(config: Config, start: Path | None) -> dict[str, bytes]:
    """By their paths within a step folder. `start` is the folder that the run's weights are loaded from."""
    return {}
