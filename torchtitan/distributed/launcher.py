"""Starts the ranks of a single-machine job, and kills them all when one fails.

Unlike torchrun, it opens no port, returns the failed rank's exit status, and prints only the first error. After a stop
signal, it waits for the ranks' last checkpoint however long that takes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from torchtitan.distributed.ranks import LAUNCH_FOLDER, usable_cores
from torchtitan.distributed.signals import stop_signals
from torchtitan.errors import explain
from torchtitan.utils.log import print_error

# This variable holds the read end of a pipe whose write end only the launcher has. See `end_with_launcher`.
_LAUNCHER_PIPE = "TORCHTITAN_LAUNCHER_PIPE"
_POLL_SECONDS = 0.05


def launch(command: Sequence[str], world_size: int) -> int:
    """Runs `command` once for each rank, and returns the job's exit status."""
    read_end, write_end = os.pipe()
    processes: list[subprocess.Popen[bytes]] = []

    def forward_signal(number: int, frame: FrameType | None) -> None:
        for process in processes:
            process.send_signal(number)

    previous_handlers = {number: signal.signal(number, forward_signal) for number in stop_signals()}
    with tempfile.TemporaryDirectory(prefix="torchtitan-") as folder:
        job_environment = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // world_size)),
            **os.environ,
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            LAUNCH_FOLDER: folder,
            _LAUNCHER_PIPE: str(read_end),
        }
        try:
            for rank in range(world_size):
                environment = {**job_environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                # Without a new session, Ctrl-C would reach the rank twice: from the terminal and from the launcher.
                process = subprocess.Popen(command, env=environment, pass_fds=[read_end], start_new_session=True)
                processes.append(process)
            return _wait(processes, Path(folder))
        finally:
            for process in processes:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
            os.close(read_end)
            os.close(write_end)


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path) -> int:
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses):
            return _print_first_failure(statuses, folder)
        if None not in statuses:
            return 0
        time.sleep(_POLL_SECONDS)


def _print_first_failure(statuses: list[int | None], folder: Path) -> int:
    reports = sorted(folder.glob("error-*"))  # named error-TIME-RANK-STATUS, so the earliest comes first
    reporting_ranks = {int(report.name.split("-")[2]) for report in reports}
    # A rank that died without a report is the cause. The reports of the others only say that they lost a peer.
    for rank, status in enumerate(statuses):
        if status and rank not in reporting_ranks:
            if status > 0:
                print_error(f"Rank {rank} exited with status {status}.")
                return status
            killer = signal.Signals(-status)
            hint = " The machine may be out of memory." if killer == signal.SIGKILL else ""
            print_error(f"Rank {rank} was killed by {killer.name}.{hint}")
            return 128 + killer
    print_error(reports[0].read_text(encoding="utf-8"))
    return int(reports[0].name.split("-")[3])


def report_failure(error: BaseException, rank: int) -> int:
    """Hands this rank's error to the launcher, or prints it if there is no launcher. Returns the exit status."""
    message, status = explain(error) or (f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}", 1)
    if LAUNCH_FOLDER in os.environ:
        temporary = Path(os.environ[LAUNCH_FOLDER], f"temporary-{rank}")
        temporary.write_text(message, encoding="utf-8", errors="backslashreplace")
        temporary.rename(temporary.with_name(f"error-{time.time_ns():020}-{rank}-{status}"))
    else:
        print_error(message)
    return status


def end_with_launcher() -> None:
    """Kills this rank when the launcher exits. That works even after a SIGKILL, which also closes the pipe."""

    def watch(pipe: int) -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    if _LAUNCHER_PIPE in os.environ:
        threading.Thread(target=watch, args=[int(os.environ.pop(_LAUNCHER_PIPE))], daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Exits without the interpreter's cleanup, which would wait for collectives that can never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
