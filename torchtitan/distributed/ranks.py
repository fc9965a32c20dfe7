"""This process's place in the job, as the launcher or torchrun tells it."""

import os
import socket
from dataclasses import dataclass

from torchtitan.errors import UserError

# Set by our launcher: a private folder for the rendezvous and for the ranks' errors.
LAUNCH_FOLDER = "TORCHTITAN_LAUNCH_FOLDER"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @staticmethod
    def from_environment() -> "Ranks":
        if "WORLD_SIZE" not in os.environ:
            return Ranks()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        values = [os.environ.get(name, "1" if name == "LOCAL_WORLD_SIZE" else "") for name in names]
        if not all(value.isdecimal() for value in values):
            raise UserError("WORLD_SIZE is set, so RANK and LOCAL_RANK must be too. Start with torchrun.")
        return Ranks(*map(int, values))


def whole_number_from(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) < 8):
        raise UserError(f"{variable} must be a whole number, not {text!r}.")
    return int(text) if text else default


def simulated_place() -> tuple[int, int]:
    """The rank that a dry run plays, and the size of its world."""
    return whole_number_from("RANK", 0), whole_number_from("NGPU", whole_number_from("WORLD_SIZE", 1))


def logging_ranks() -> set[int]:
    """The ranks whose log reaches the terminal."""
    text = os.environ.get("LOG_RANK") or "0"
    try:
        return {int(word) for word in text.split(",")}
    except ValueError:
        raise UserError(f"LOG_RANK takes ranks joined by commas, such as 0,3, not {text!r}.") from None


def use_loopback_only() -> None:
    """Keep the sockets of a single-machine job off the network."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
