"""Steps as users list them: numbers, and ranges such as 1200-1500, which include both ends."""

import re
import reprlib
from typing import Any


def step_range(item: str) -> range:
    match = re.fullmatch(r"([0-9]{1,18})(?: *- *([0-9]{1,18}))?", item.strip())
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not steps or steps.start == 0:
        raise ValueError(f"takes steps from 1 on, and rising ranges such as 1200-1500, not {reprlib.repr(item)}")
    return steps


def as_step_list(value: Any) -> list[str]:
    """From a number, a string with commas, or a list of either. Each item gets its plain spelling."""
    items = ",".join(map(str, value if isinstance(value, list) else [value])).split(",")
    ranges = (step_range(item) for item in items if item.strip())
    return [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in ranges]
