"""Whether the ranks reach one another on each back end, and how fast."""

import math
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from torchtitan.distributed.device import allow_shared_gpus, collective_backend
from torchtitan.distributed.roll_call import any_share_a_gpu, problems, roll_call
from torchtitan.tools.check.findings import Finding
from torchtitan.tools.check.meeting import Meeting
from torchtitan.utils.files import MEBIBYTE

_MESSAGE_BYTES = {"cuda": 128 * MEBIBYTE, "cpu": 4 * MEBIBYTE}
_REPEATS = 3
_SLOW_FOR_GPUS = 5e9  # bytes a second: under PCIe or InfiniBand, over most TCP
_GLOO_FIX = "Set GLOO_SOCKET_IFNAME to the interface that joins the machines, and open the firewall between them."
_NCCL_FIX = "Run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA."


def check_network(meeting: Meeting, device: torch.device) -> Iterator[Finding]:
    ranks = meeting.ranks
    if ranks.world_size == 1:
        yield Finding("ok", "One rank needs none. Set NGPU, or start under torchrun, to check more.")
        return
    # A connection of its own: a back end that hangs in the store would otherwise silence the meeting.
    store = dist.PrefixStore("group", meeting.store.clone())  # type: ignore[attr-defined]

    def refusals() -> list[str]:
        answers = roll_call(store, ranks, device, math.ceil(meeting.timeout))
        if any_share_a_gpu(answers):
            allow_shared_gpus(ranks.rank)
        return list(problems(answers))

    if refused := meeting.ask(refusals, "Check that every machine can resolve its own host name.")[0]:
        yield Finding("FAULT", "\n".join([*refused, "Until that is mended, the back ends cannot be tried."]))
        return

    meeting.ask(lambda: _connect(meeting, store, device), _GLOO_FIX)
    gloo = min(meeting.ask(lambda: _all_reduce_bandwidth(torch.device("cpu")), _GLOO_FIX))
    yield Finding("ok", f"gloo joins every pair of the {ranks.world_size} ranks, and {_described(gloo)}.")
    if device.type == "cuda":
        nccl = min(meeting.ask(lambda: _all_reduce_bandwidth(device), _NCCL_FIX))
        text = f"NCCL joins the {ranks.world_size} ranks, and {_described(nccl)}."
        if nccl < _SLOW_FOR_GPUS:
            yield Finding("warning", f"{text} That is slow: it may have fallen back to TCP. {_NCCL_FIX}")
        else:
            yield Finding("ok", text)


def _described(bandwidth: float) -> str:
    return f"an all-reduce has a bus bandwidth of {bandwidth / 1e9:,.3g} GB/s"


def _connect(meeting: Meeting, store: dist.Store, device: torch.device) -> None:
    rank, size = meeting.ranks.rank, meeting.ranks.world_size
    # Longer than the check waits: on its own timeout NCCL would end the process before the finding is printed.
    timeout = timedelta(seconds=meeting.timeout + 60)
    with torch.accelerator.device_index(device.index):
        dist.init_process_group(collective_backend(device), store=store, rank=rank, world_size=size, timeout=timeout)
    # An all-reduce would use only the links between neighbours.
    dist.all_to_all_single(torch.empty(size), torch.zeros(size))


def _all_reduce_bandwidth(device: torch.device) -> float:
    """The bytes a second that each rank sends, which nccl-tests calls the bus bandwidth."""
    size, message_bytes, times = dist.get_world_size(), _MESSAGE_BYTES[device.type], []
    with torch.accelerator.device_index(device.index):
        values = torch.empty(message_bytes // 4, device=device)
        for _ in range(1 + _REPEATS):  # the first also connects, and brings the ranks into step
            values.fill_(1)[0].item()
            started = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            times.append(time.perf_counter() - started)
        if not values.eq(size).all():
            raise ArithmeticError("an all-reduce gave a wrong sum")
    return 2 * (size - 1) / size * message_bytes / min(times[1:])
