"""What the fork server does once, so that the hundreds of ranks and commands that it forks need not.

Nothing here computes with torch or asks for CUDA, which a forked child could then not use. Nothing imports
huggingface_hub or datasets, which read the environment once.
"""

import gc
import importlib
from contextlib import suppress

from torchtitan.config.checks import idle_options
from torchtitan.config.layout import resolve_layout
from torchtitan.config.manager import load_config

MODULES = ("tests.support.scenarios", "torch._dynamo", "torchtitan.build", "torchtitan.train", "torchtitan.summary")
# A run imports these on the way, if this version of torch or numpy has them.
LATE_MODULES = ("numpy.ma", "torch.utils.serialization", "torch.profiler._cupti_monitor")

for name in MODULES:
    importlib.import_module(name)
for name in LATE_MODULES:
    with suppress(ImportError):
        importlib.import_module(name)

config = load_config(["--training.steps=1"])  # builds the schema's validator
list(idle_options(config, resolve_layout(config, 1), "cpu"))  # compiles its patterns
gc.collect()
gc.freeze()  # or each child's first collection would copy all these pages
