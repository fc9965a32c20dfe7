"""A layout that cannot work is refused with the numbers, and with the nearest values that would."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import ROOT
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.parallel.context import shard_positions
from torchtitan.parallel.stages import balance, read_schedule
from torchtitan.plan import make_plan
from torchtitan.run import Run

SHORTHAND = {
    "pp": "parallelism.pipeline_parallel_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
    "fsdp": "parallelism.data_parallel_shard_degree",
    "schedule": "parallelism.pipeline_parallel_schedule",
    "per_stage": "parallelism.pipeline_parallel_layers_per_stage",
    "points": "parallelism.pipeline_parallel_split_points",
    "microbatch": "parallelism.pipeline_parallel_microbatch_size",
    "rotate": "parallelism.context_parallel_rotate_method",
}


def plan(ranks, settings):
    pairs = (word.split("=") for word in settings.split())
    config = load_config([f"--{SHORTHAND.get(name, name)}={value}" for name, value in pairs])
    run = Run(config)
    assert run.inputs.tokenizer
    return make_plan(config, run.shape, ranks)


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (6, "tp=4", "multiple of 4 ranks, but the world size (NGPU) is 6. Nearest that work: 4 or 8."),
        (4, "fsdp=2", "exactly 2 ranks, but the world size (NGPU) is 4"),
        (3, "tp=3 training.seq_len=96", "16 heads and 16 KV heads. Nearest that work: 2 or 4."),
        (3, "cp=3 rotate=alltoall training.seq_len=96", "a rank's 16 heads. Nearest that work: 2 or 4."),
        (
            8,
            "cp=2 tp=4 training.seq_len=100",
            "multiple of 8 to split evenly under CP=2 × TP=4. Nearest that work: 96 or 104.",
        ),
        (
            2,
            "training.global_batch_size=24",
            "Nearest that work: 16 or 32. To keep it, set training.local_batch_size = 6.",
        ),
        (2, "pp=2 microbatch=3", "local_batch_size = 8. Nearest that work: 2 or 4."),
        (
            4,
            "pp=4 microbatch=4",
            "cannot run 2 microbatches of 4. Change training.local_batch_size = 8. Nearest that work: 16.",
        ),
        (2, "pp=2 schedule=Interleaved1F1B training.local_batch_size=5", "Nearest that work: 4 or 6."),
        (2, "pp=2 schedule=DualPipeV training.local_batch_size=3", "Nearest that work: 4."),
        (8, "pp=8 schedule=LoopedBFS", "16 stages, which need at least 14 layers; the model has 6."),
        (2, "pp=2 per_stage=3", "but 1F1B on 2 ranks needs 2. Nearest that work: 4."),
        (2, "pp=2 points=layers.2,layers.4", "gives 3 stages, but 1F1B on 2 ranks needs 2"),
        (2, "pp=2 points=layer.2", "Did you mean layers.2?"),
        (2, "pp=2 parallelism.module_fqns_per_model_part=tok_embeddings,norm", "each module once"),
        (1, "model.n_heads=6", "Nearest that work: 4 or 8."),
        (1, "model.vocab_size=100", "smaller than the 258 tokens"),
        (1, "model.flavor=8b", "Did you mean 8B?"),
    ],
)
def test_refusals(ranks, settings, message):
    with pytest.raises(UserError) as error:
        plan(ranks, settings)
    assert message in str(error.value)


def test_the_embedding_and_the_head_count_as_the_configured_number_of_layers():
    ends = " ".join(f"parallelism.pipeline_parallel_{end}_stage_less_layers={{}}" for end in ("first", "last"))
    assert plan(2, "pp=2 " + ends.format(0, 4)).stages.describe().endswith("5, 1 layers")
    assert plan(2, "pp=2 " + ends.format(3, 1)).stages.describe().endswith("2, 4 layers")


def test_stages_are_balanced_and_placed():
    stages = plan(16, "pp=16 model.flavor=405B training.local_batch_size=16").stages
    assert stages.describe() == "1F1B, 16 stages of 7, " + "8, " * 14 + "7 layers"
    assert plan(2, "pp=2 schedule=LoopedBFS per_stage=1").stages.ranks == [0, 1] * 4
    assert plan(3, "pp=3 schedule=zbvzerobubble").stages.ranks == [0, 1, 2, 2, 1, 0]


@given(st.integers(2, 20), st.integers(0, 100), st.integers(0, 3), st.integers(0, 3))
def test_no_stage_could_give_a_layer_to_a_lighter_one(count, spare, first, last):
    layers = balance(count - 2 + spare, count, first, last)
    loads = [layers[0] + first, *layers[1:-1], layers[-1] + last]
    assert sum(layers) == count - 2 + spare and all(layers[1:-1])
    assert all(load <= min(loads) + 1 for load, own in zip(loads, layers, strict=True) if own)


@given(st.integers(2, 8), st.integers(1, 600), st.sampled_from(["headtail", "ptrr"]))
def test_context_ranks_have_equal_causal_work(ranks, half, balancer):
    positions = shard_positions(2 * ranks * half, ranks, balancer)
    assert sorted(positions.flatten().tolist()) == list(range(2 * ranks * half))
    assert len(positions.sum(1).unique()) == 1


CLEAN = (ROOT / "tests/support/schedule.csv").read_text()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        ("\n" + CLEAN.replace(",", " , ").lower() + ",,,\n").encode("utf-16"),
        CLEAN.replace("0F0,", "0UNSHARD,0F0,0SEND_F0,").encode(),
    ],
)
def test_a_schedule_file_is_read_in_common_csv_dialects_and_encodings(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    schedule = read_schedule(tmp_path / "a.csv", 2, 4)
    assert schedule.rows == read_schedule(ROOT / "tests/support/schedule.csv", 2, 4).rows
    assert schedule.ranks == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0B0", "has 1 rows"),
        ("0F0,0B0\n1F0,1X0", "line 2: '1X0' is not an action"),
        ("0F0,0B0\n1F0,1I0", "stage 1 needs F and B, or F, I and W"),
        ("0F0,1B0\n1F0,0B0", "in two rows"),
        ("0F0,0B0,0F1\n1F0,1B0", "has 2 microbatches"),
        ("0B0,0F0\n1F0,1B0", "would hang: 0B0, 1F0"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_schedule(tmp_path / "a.csv", 2, 1)


@pytest.mark.parametrize(("ranks", "stays_whole"), [(2, False), (4, True)])
def test_resharding_keeps_backward_whole_only_under_fsdp(ranks, stays_whole):
    flags = ["--parallelism.pipeline_parallel_degree=2", "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble"]
    config = load_config([*flags, "--parallelism.fsdp_reshard_after_forward=always"])
    stages = make_plan(config, Run(config).shape, ranks, "cpu").stages
    assert bool(stages.why_backward_is_not_split) == stays_whole
