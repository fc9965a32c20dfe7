"""What a job needs of each machine: enough file descriptors, and an address that the others can reach."""

import ipaddress
import os
import resource
import socket
from contextlib import suppress

# Gloo keeps a socket to each peer in the default group, the host group and the saver's; NCCL opens some too.
_DESCRIPTORS_FOR_A_PEER, _OTHER_DESCRIPTORS = 4, 512
_MOST_DESCRIPTORS = 1 << 16  # asked for where the hard limit is higher, or none


def descriptors_needed(world_size: int) -> int:
    return _DESCRIPTORS_FOR_A_PEER * world_size + _OTHER_DESCRIPTORS


def raise_descriptor_limit(world_size: int) -> int:
    """Raises this process's soft limit as far as it may, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(_MOST_DESCRIPTORS, descriptors_needed(world_size))
    if soft == resource.RLIM_INFINITY:
        return wanted
    soft = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def descriptor_problem(world_size: int) -> str | None:
    """Raises the limit, and says what to do if it is still too low for a job of this size."""
    limit, needed = raise_descriptor_limit(world_size), descriptors_needed(world_size)
    if limit >= needed:
        return None
    return (
        f"A process on {socket.gethostname()} may open {limit:,} files, and a rank of {world_size:,} can need "
        f"{needed:,}. Raise the hard limit (ulimit -Hn): LimitNOFILE for systemd, or --ulimit nofile for a container."
    )


def gloo_address() -> str:
    """Where gloo listens unless an interface is named: the host name's first address that can be bound."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def loopback_problem() -> str | None:
    """Says what to do if other machines could not reach this one's gloo. On one machine that is no fault."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or not ipaddress.ip_address(address := gloo_address()).is_loopback:
        return None
    interfaces = ", ".join(name for _, name in socket.if_nameindex() if name != "lo")
    return (
        f"The host name {socket.gethostname()} leads gloo to listen on {address}, which other machines cannot reach. "
        f"Set GLOO_SOCKET_IFNAME to the interface that joins them (here: {interfaces}), or correct /etc/hosts."
    )
