# TRANSITIONAL
import sys

from torchtitan._compat.fsdp import MOST_RANKS as MOST_RANKS
from torchtitan._compat.fsdp import exchange_directly as exchange_directly

sys.modules[__name__] = sys.modules["torchtitan._compat.fsdp"]
