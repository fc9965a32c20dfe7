"""Turns a signal into a request to stop after the current step, so that the trainer can checkpoint first."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_DUPLICATE_SIGNAL_SECONDS = 1.0  # wrappers such as `timeout` deliver one signal twice


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that stop a job. Under nohup SIGHUP is not one, since the job must outlive its terminal."""
    signals = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


class StopRequest:
    """The last stop signal that this rank received. `signal_number` is 0 until there is one."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._received_at = 0.0

    @property
    def cause(self) -> str:
        return signal.Signals(self.signal_number).name if self.signal_number else "a signal to another rank"

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if number != self.signal_number:
            self.signal_number = number
            self._received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C stops the job immediately


@contextmanager
def handle_stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread install handlers
        previous_handlers = {number: signal.signal(number, request.on_signal) for number in stop_signals()}
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def shield_worker_from_signals(worker_id: int) -> None:
    """A data loader's `worker_init_fn`. The worker then exits only on a SIGTERM from its parent.

    A signal sent to the whole job must not kill the worker before the trainer has written its checkpoint.
    """

    def exit_when_parent_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS lacks it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=exit_when_parent_asks, daemon=True).start()
