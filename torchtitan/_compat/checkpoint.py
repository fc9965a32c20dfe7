"""Where DCP takes a DTensor's piece to lie."""

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor


def placed_at(tensor: Tensor, ranges: list[range]) -> Tensor:
    """An alias of the tensor that tells DCP which indices its local piece covers.

    DTensor's own answer is wrong where FSDP cuts a tensor-parallel piece and the sizes do not divide.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    offsets, sizes = torch.Size(span.start for span in ranges), torch.Size(map(len, ranges))
    chunks = [ChunkStorageMetadata(offsets, sizes)] if all(sizes) else []
    properties = TensorProperties.create_from_tensor(tensor.to_local())
    data = [TensorWriteData(chunk, properties, tensor.size()) for chunk in chunks]
    alias = tensor.detach()
    vars(alias).update(
        __create_chunk_list__=lambda: chunks,
        __create_write_items__=lambda name, _: [
            WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=piece) for piece in data
        ],
    )
    return alias
