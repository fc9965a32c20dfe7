"""Mixtral's block is the shared sparse one."""

from torchtitan.models.mixtral.family import MixtralFormat, MixtralShape
from torchtitan.models.sparse.model import SparseLlama


class Mixtral(SparseLlama):
    shape_type, hugging_face = MixtralShape, MixtralFormat
