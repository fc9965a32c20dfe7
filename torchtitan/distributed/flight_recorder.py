"""NCCL's flight recorder: on a timeout, each rank writes its last collectives to a file."""

import os
from contextlib import suppress
from pathlib import Path

from torchtitan.config.schema import CommConfig
from torchtitan.utils.log import logger

_ON_ERROR, _ABORT_THEN_EXIT, _ONLY_EXIT = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", "3"


def flight_recorder_environment(entries: int, file_prefix: Path) -> dict[str, str]:
    return {
        "TORCH_FR_BUFFER_SIZE": str(entries),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1" if entries else "0",
        "TORCH_FR_DUMP_TEMP_FILE": os.fspath(file_prefix),
    }


def arm_flight_recorder(comm: CommConfig, dump_folder: Path) -> None:
    """Sets the variables that are read when a process group is made."""
    folder = dump_folder / comm.save_traces_folder
    with suppress(OSError):  # an unwritable dump folder is reported when the outputs are claimed
        folder.mkdir(parents=True, exist_ok=True)
    for name, value in flight_recorder_environment(comm.trace_buf_size, folder / comm.save_traces_file_prefix).items():
        os.environ.setdefault(name, value)
    # torchrun replaces PyTorch's default with a mode that aborts the communicators which the recorder reads.
    if comm.trace_buf_size and os.environ.get(_ON_ERROR) == _ABORT_THEN_EXIT:
        logger.info(f"{_ON_ERROR} is {_ONLY_EXIT} in place of torchrun's {_ABORT_THEN_EXIT}, for the flight recorder.")
        os.environ[_ON_ERROR] = _ONLY_EXIT
