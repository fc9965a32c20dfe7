"""Whether a model can be written to a Hugging Face folder, or read from one."""

from collections.abc import Iterator

from torchtitan.errors import refuse
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.registry import BUILT_IN, Architecture, architecture, is_registered
from torchtitan.models.shape import Shape


def hugging_face_format(name: str, shape: Shape) -> HuggingFaceFormat:
    """Refuses a model that cannot be exported."""
    refuse(f"{name} cannot be exported: {problem}" for problem in export_problems(name, shape))
    format_type = architecture(name).hugging_face
    assert format_type is not None
    return format_type(shape)


def export_problems(name: str, shape: Shape) -> Iterator[str]:
    yield from mapping_problems(name, shape)
    if format_type := architecture(name).hugging_face:
        yield from format_type(shape).problems()


def mapping_problems(name: str, shape: Shape) -> Iterator[str]:
    """Where a user's model has other weights than its format maps. Only such a model is built, and needs torch."""
    family = architecture(name)
    if family.hugging_face is None:
        yield "Its class has no Hugging Face format. Set its `hugging_face` to a subclass of HuggingFaceFormat."
        return
    if not is_registered(name):
        return
    sizes, mapped = _saved_sizes(family, shape), family.hugging_face(shape).names
    original = next((each for each in BUILT_IN.values() if each.hugging_face is family.hugging_face), None)
    expected = _saved_sizes(original, shape) if original else sizes
    differences = [
        *(f"has {weight}" for weight in sizes if weight not in mapped),
        *(f"lacks {weight}" for weight in mapped if weight not in sizes and not _is_tied(weight, shape)),
        *(f"has a {weight} of another size" for weight, size in sizes.items() if expected.get(weight, size) != size),
    ]
    if differences:
        yield (
            f"Unlike {family.hugging_face.class_name}, it {differences[0]}. Override its class's `hugging_face` with "
            f"a subclass of {family.hugging_face.__name__} whose block_names and top_level_names map its weights."
        )


def _is_tied(weight: str, shape: Shape) -> bool:
    return shape.tie_embeddings and weight == "output.weight"


def _saved_sizes(family: Architecture, shape: Shape) -> dict[str, tuple[int, ...]]:
    import torch

    with torch.device("meta"):
        return dict(family.build(shape).saved_sizes())
