"""Decides which checkpoints `export --average_with` averages. It reads only their manifests."""

from collections.abc import Iterator, Sequence

from torchtitan.checkpoint.manifest import Manifest
from torchtitan.errors import refuse
from torchtitan.models.registry import saved_shape
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location


def distinct_checkpoints(folders: Sequence[Location]) -> list[Location]:
    """The folders in order, without repeats or copies. Refuses any whose model or tokenizer is not the first one's."""
    distinct: list[Location] = []
    manifests: list[Manifest] = []
    for folder in folders:
        manifest = Manifest.read(folder)
        if manifest in manifests:  # it has the checksums of all files
            logger.warning(f"{folder} repeats {distinct[manifests.index(manifest)]}, which counts only once.")
            continue
        distinct.append(folder)
        manifests.append(manifest)
        differences = _differences(manifest, manifests[0])
        refuse(f"{folder} cannot be averaged with {folders[0]}: {difference}." for difference in differences)
    logger.info(f"Exporting the mean of these steps: {', '.join(str(manifest.step) for manifest in manifests)}")
    return distinct


def _differences(other: Manifest, first: Manifest) -> Iterator[str]:
    family = first.run.architecture
    if other.run.architecture != family:
        yield f"its model.name is {other.run.architecture}, not {family}"
        return
    found, wanted = (saved_shape(family, manifest.run.shape).defining_values() for manifest in (other, first))
    for name in wanted:
        if found[name] != wanted[name]:
            yield f"its model.{name} is {found[name]}, not {wanted[name]}"
    if other.tokenizer_fingerprint != first.tokenizer_fingerprint:
        yield "it has another tokenizer, so its token ids stand for different text"
