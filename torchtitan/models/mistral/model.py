"""Mistral's block is Llama's. The decoder applies the sliding window."""

from torchtitan.models.llama.model import Llama
from torchtitan.models.mistral.family import MistralFormat, MistralShape


class Mistral(Llama):
    shape_type, hugging_face = MistralShape, MistralFormat
