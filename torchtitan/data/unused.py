# TRANSITIONAL
from typing import Any


def data_warnings(config: Any, datasets: Any) -> list[str]:
    return []
