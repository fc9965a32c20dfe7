# TRANSITIONAL
from torchtitan.models.registry import export_problems, hugging_face_format, mapping_problems

__all__ = ["export_problems", "hugging_face_format", "mapping_problems"]
