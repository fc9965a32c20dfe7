import pytest
import torch

from torchtitan.models import attention as module
from torchtitan.models.attention import attention, block_visibility, visibility
from torchtitan.parallel.context import deal_positions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("masked", [False, True])
def test_the_gpus_block_mask_hides_what_the_dense_mask_hides(monkeypatch, masked):
    monkeypatch.setattr(module, "_compiled", lambda function: function)  # FlexAttention's eager form runs anywhere
    torch.manual_seed(0)
    positions = deal_positions(1024, 2, "headtail")
    documents = (torch.rand(2, 1024) < 0.01).cumsum(1) if masked else None
    tensors = torch.randn(2, 512, 4, 16), torch.randn(2, 1024, 2, 16), torch.randn(2, 1024, 2, 16)
    dense, blocks = (make(positions[1], positions.flatten(), documents) for make in (visibility, block_visibility))
    torch.testing.assert_close(attention(*tensors, blocks), attention(*tensors, dense))
    assert blocks.sparsity() > 40


@needs_gpu
def test_context_parallel_attention_takes_linear_memory():
    def peak(length):
        positions = deal_positions(length, 2, "headtail").cuda()
        torch.cuda.reset_peak_memory_stats()
        q, k, v = (
            torch.randn(1, size, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for size in (length // 2, length, length)
        )
        attention(q, k, v, visibility(positions[0], positions.flatten(), None)).sum().backward()
        return torch.cuda.max_memory_allocated()

    assert peak(65536) < 5 * peak(16384)
