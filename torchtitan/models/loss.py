# TRANSITIONAL
from torchtitan.models.head import OutputHead, VocabularyShard

__all__ = ["OutputHead", "VocabularyShard"]
