import pytest
import torch

from torchtitan.distributed.device import fastest_attention
from torchtitan.models import attention as module
from torchtitan.models.attention import attention, attention_mask, block_mask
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
    dense, blocks = (make(positions[1], positions.flatten(), documents) for make in (attention_mask, block_mask))
    torch.testing.assert_close(attention(*tensors, blocks), attention(*tensors, dense))
    assert blocks.sparsity() > 40


@pytest.mark.parametrize(("dtype", "kernel_kv_heads"), [(torch.float32, 6), (torch.bfloat16, 2)])
def test_a_gpu_repeats_kv_heads_only_in_float32_and_to_the_same_result(monkeypatch, dtype, kernel_kv_heads):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 24, heads, 16, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]

    def output_and_gradients():
        output = attention(*tensors, None)
        return output, *torch.autograd.grad(output.sin().sum(), tensors)

    expected, fused, seen = output_and_gradients(), module._fused, []
    monkeypatch.setattr(module, "_takes_gpu_path", lambda tensor: True)
    monkeypatch.setattr(module, "_fused", lambda q, k, v, mask: seen.append(k.shape[1]) or fused(q, k, v, mask))
    torch.testing.assert_close(output_and_gradients(), expected)
    assert seen == [kernel_kv_heads]


def test_a_gpu_tries_cudnns_kernel_first_and_only_during_a_step():
    before = torch._C._get_sdp_priority_order()
    with fastest_attention(torch.device("cuda")):
        assert torch._C._get_sdp_priority_order()[0] == int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)
    assert torch._C._get_sdp_priority_order() == before


@needs_gpu
def test_context_parallel_attention_takes_linear_memory():
    def peak(length):
        positions = deal_positions(length, 2, "headtail").cuda()
        torch.cuda.reset_peak_memory_stats()
        q, k, v = (
            torch.randn(1, size, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for size in (length // 2, length, length)
        )
        attention(q, k, v, attention_mask(positions[0], positions.flatten(), None)).sum().backward()
        return torch.cuda.max_memory_allocated()

    assert peak(65536) < 5 * peak(16384)
