"""The arithmetic rate that MFU is a share of."""

import re
import time

import torch

# Dense bfloat16 TFLOP/s. The first entry whose words are all in the card's name applies.
_KNOWN_CARDS = {
    "A100": 312,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H20": 148,
    "B200": 2250,
    "GB200": 2500,
    "L40S": 362,
    "MI250X": 191.5,
    "MI300X": 1300,
    "MI325X": 1300,
    "MI355X": 2500,
}
_LONG_ENOUGH_SECONDS, _LARGEST_SIZE, _SETTLING_SECONDS = 0.01, 8192, 0.12


def known_rate(card: str) -> float | None:
    words = set(re.findall("[A-Z0-9]+", card.upper()))
    return next((rate * 1e12 for name, rate in _KNOWN_CARDS.items() if words.issuperset(name.upper().split())), None)


def peak_rate(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """In FLOP/s, and where the figure comes from."""
    known = known_rate(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return (known, "this card's bfloat16 peak") if known else (measured_rate(device, dtype), "measured here")


def measured_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    def seconds_for(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    size = 128
    while True:
        matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
        seconds = min(seconds_for(matrix) for _ in range(repeats))
        if seconds > _LONG_ENOUGH_SECONDS or size >= _LARGEST_SIZE:
            break
        size *= 2
    # A process's first products run slower than training's, which would put MFU above 100%.
    deadline = time.perf_counter() + _SETTLING_SECONDS
    while time.perf_counter() < deadline:
        seconds = min(seconds, seconds_for(matrix))
    return 2 * size**3 / seconds
