"""Finds ranks that multiply matrices more slowly than the rest."""

import statistics
import time
from collections.abc import Iterator, Sequence

import torch

from torchtitan.tools.check.findings import Finding
from torchtitan.tools.check.meeting import Meeting

# A rank is slow under this share of the others' rate. Healthy CPU ranks differ far more than GPUs.
_SLOW_SHARE = {"cuda": 0.85, "cpu": 0.6}
_MATRIX_SIZE = {"cuda": 8192, "cpu": 256}
_ROUND_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_TURNS = 0.15, 3, 15, 8


def check_speed(meeting: Meeting, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """One bad round proves nothing, so a rank that looks slow is measured for longer, and judged by its median."""
    # CPU ranks take turns, or they would measure how the system divides the cores among them.
    turn = meeting.ranks.local_rank % _MOST_TURNS if device.type == "cpu" else 0
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        rounds.append(meeting.ask(lambda: _rate(device, dtype, turn), "Check that device, or leave its machine out."))
        shares = _median_shares(rounds)
        slow = [rank for rank, share in enumerate(shares) if share < _SLOW_SHARE[device.type]]
        if len(rounds) >= _FEWEST_ROUNDS and not slow:
            break
    usual = f"{statistics.median(map(_usual, rounds)) / 1e12:,.3g} TFLOP/s"
    if slow:
        lines = [f"{meeting.name([rank])} is slow: {shares[rank]:.0%} of the others' {usual}." for rank in slow]
        fix = "Every step waits for the slowest. Look for other processes or throttling there, or leave it out."
        yield Finding("FAULT", "\n".join([*lines, fix]))
    else:
        yield Finding("ok", f"Matrix products run at {usual} on a rank, and at {min(shares):.0%} of that at least.")


def _usual(rates: Sequence[float]) -> float:
    """The upper quartile, which stays a healthy rank's rate when half the machines are slow."""
    return sorted(rates)[3 * len(rates) // 4]


def _median_shares(rounds: Sequence[Sequence[float]]) -> list[float]:
    usual = [_usual(rates) for rates in rounds]
    by_rank = zip(*rounds, strict=True)
    return [statistics.median(rate / whole for rate, whole in zip(rates, usual, strict=True)) for rates in by_rank]


def _rate(device: torch.device, dtype: torch.dtype, turn: int) -> float:
    """In FLOP/s over a whole round: the best single product would miss a rank that is paused now and then."""
    time.sleep(turn * _ROUND_SECONDS)
    size = _MATRIX_SIZE[device.type]
    with torch.accelerator.device_index(device.index):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        (matrix @ matrix)[0, 0].item()  # warms up
        started, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _ROUND_SECONDS or not products:
            (matrix @ matrix)[0, 0].item()
            products += 1
    return products * 2 * size**3 / seconds
