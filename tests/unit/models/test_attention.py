import pytest
import torch

from torchtitan.models import attention as module
from torchtitan.models.attention import attention, attention_mask, block_mask
from torchtitan.parallel.context import shard_positions


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("masked", [False, True])
def test_the_gpus_block_mask_hides_what_the_dense_mask_hides(monkeypatch, masked):
    monkeypatch.setattr(module, "_compiled", lambda function: function)  # FlexAttention's eager form runs anywhere
    torch.manual_seed(0)
    positions = shard_positions(1024, 2, "headtail")
    documents = (torch.rand(2, 1024) < 0.01).cumsum(1) if masked else None
    tensors = torch.randn(2, 512, 4, 16), torch.randn(2, 1024, 2, 16), torch.randn(2, 1024, 2, 16)
    dense, blocks = (make(positions[1], positions.flatten(), documents) for make in (attention_mask, block_mask))
    torch.testing.assert_close(attention(*tensors, blocks), attention(*tensors, dense))
    assert blocks.sparsity() > 40


@pytest.mark.parametrize(("dtype", "kernel_kv_heads"), [(torch.float32, 6), (torch.bfloat16, 2)])
def test_a_gpu_repeats_kv_heads_only_in_float32_with_the_same_result(monkeypatch, dtype, kernel_kv_heads):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 24, heads, 16, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]

    def output_and_gradients():
        output = attention(*tensors, None)
        return output, *torch.autograd.grad(output.sin().sum(), tensors)

    expected, fused, seen = output_and_gradients(), module._fused, []
    monkeypatch.setattr(module, "_takes_gpu_path", lambda tensor: True)
    monkeypatch.setattr(module, "_fused", lambda q, k, *rest: seen.append(k.shape[1]) or fused(q, k, *rest))
    torch.testing.assert_close(output_and_gradients(), expected)
    assert seen == [kernel_kv_heads]


def test_a_single_query_without_a_mask_sees_every_key():
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(1, 5, heads, 16) for heads in (4, 2, 2))
    expected = attention(queries, keys, values, None)[:, -1:]
    torch.testing.assert_close(attention(queries[:, -1:], keys, values, None), expected)
