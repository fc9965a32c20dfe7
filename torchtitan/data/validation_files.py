# TRANSITIONAL
from typing import Any


def without_validation_files(config: Any, datasets: Any, how: Any, saved_sources: Any) -> Any:
    return datasets, saved_sources
