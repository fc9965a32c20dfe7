"""Streams and events. All work is done at once, so they only record what a real device would wait for."""

import threading
from contextlib import nullcontext

import torch

_thread = threading.local()
compute_waits = None  # set to a list, it gets the labels of the work that compute waits for, and of its own latest


class Event:
    def __init__(self, *args, **kwargs):
        self.after = None

    def record(self, stream=None):
        self.after = (stream or current_stream()).latest_work

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        pass

    def query(self):
        return True


class Stream:
    device, cuda_stream = torch.device("cuda", 0), 0

    def __init__(self, *args, **kwargs):
        self.latest_work = None  # a label, which an observer sets

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if compute_waits is not None and self is COMPUTE_STREAM and event.after is not None:
            compute_waits.append((event.after, self.latest_work))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        pass

    def __enter__(self):
        _entered().append(self)

    def __exit__(self, *error):
        _entered().pop()


COMPUTE_STREAM = Stream()


def _entered():
    return vars(_thread).setdefault("streams", [COMPUTE_STREAM])


def current_stream(device=None):
    return _entered()[-1]


def use_stream(stream):
    return stream or nullcontext()
