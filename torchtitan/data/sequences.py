# TRANSITIONAL
from torchtitan.data.sources import ShuffledCorpus, Source
from torchtitan.data.tokens.corpus import Corpus

__all__ = ["ShuffledCorpus", "Source"]

if not hasattr(Corpus, "count_rows"):
    vars_ = {
        "has_conversations": False,
        "count_rows": lambda self, n, *, drop_last: (len(self) - 1) // n if drop_last else -(-(len(self) - 1) // n),
        "describe": lambda self, n: f"{len(self):,} tokens in {(len(self) - 1) // n:,} sequences",
    }
    for name, value in vars_.items():
        setattr(Corpus, name, value)
