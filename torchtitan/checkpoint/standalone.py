# TRANSITIONAL
import importlib
from typing import Any


def load_model(location: str, device: Any, dtype: Any) -> tuple[Any, Any]:
    saved_model = importlib.import_module("torchtitan.tools.saved_model")
    run = saved_model.resolve_saved_model(location)
    return saved_model.load_model(run, device, dtype), run.configured_tokenizer
