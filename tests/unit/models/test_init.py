import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.models.init import Normal, fill_normal, initialize
from torchtitan.models.shape import Shape
from torchtitan.models.transformer import Llama

SHAPE = (100, 4500)


def initialized(name="w", seed=0, shape=SHAPE, dtype=torch.float32, limit=2.0):
    weight = torch.empty(shape, dtype=dtype)
    initialize(weight, name, Normal(0.02, limit), seed)
    return weight


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2).map(lambda ends: range(*sorted(ends)))


@given(spans(SHAPE[0]), spans(SHAPE[1]))
def test_any_shard_equals_its_slice_of_the_full_weight(rows, columns):
    shard = torch.empty(len(rows), len(columns))
    fill_normal(shard, [rows, columns], SHAPE, "w", Normal(0.02, 0.03), 0)
    assert torch.equal(shard, initialized(limit=0.03)[rows.start : rows.stop, columns.start : columns.stop])


def test_names_seeds_and_tiles_all_differ():
    starts = [
        initialized()[0, :9],
        initialized()[32, :9],
        initialized()[0, 2048:2057],
        initialized("v")[0, :9],
        initialized(seed=1)[0, :9],
    ]
    assert len(torch.cat(starts).unique()) == 45


def test_a_seed_means_the_same_weights_in_every_release():
    assert initialized()[0, :3].tolist() == pytest.approx([0.015469794, -0.025008023, 0.013800617], rel=1e-6)


def test_bfloat16_weights_are_not_concentrated_at_the_truncation_limit():
    weight = initialized(shape=(256, 256), dtype=torch.bfloat16).float()
    assert weight.abs().max() < 0.15 and weight.mean().abs() < 1e-3
    assert weight.std() == pytest.approx(0.02, rel=0.02)


@pytest.mark.parametrize("tied", [False, True])
def test_each_weight_has_its_standard_deviation(tied):
    with torch.device("meta"):
        model = Llama(Shape(256, 2, 4, 4, 256, 256, tie_embeddings=tied))
    model.materialize(torch.device("cpu"), 0)
    output_std = 0.9866 / 16  # of a normal distribution that is truncated at three sigma
    stds = {"output": output_std, "tok_embeddings": output_std if tied else 1, "layers.1.attention.wq": 0.02}
    stds |= {"layers.1.feed_forward.w3": 0.01, "layers.0.attention.wo": 0.02 / 2**0.5}
    for name, std in stds.items():
        assert model.get_submodule(name).weight.std().item() == pytest.approx(std, rel=0.01), name
    assert model.output.weight.abs().max() <= 3 / 16 and (model.norm.weight == 1).all()
    assert (model.output.weight is model.tok_embeddings.weight) == tied
