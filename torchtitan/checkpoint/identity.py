# TRANSITIONAL
from torchtitan.checkpoint.manifest import RunIdentity, describe_run, describe_tokenizer  # noqa: F401
