import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import as_flags
from torchtitan.config.checks import idle_options
from torchtitan.config.layout import fewest_ranks, resolve_layout
from torchtitan.config.manager import load_config, resolve
from torchtitan.config.render import flags_help, to_table, to_toml
from torchtitan.config.schema import KEYS
from torchtitan.errors import UserError


@pytest.fixture
def load(tmp_path):
    def load(text, *flags, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return load_config(["--job.config_file", str(tmp_path / "job.toml"), *flags])

    return load


def test_flags_override_the_file_which_overrides_the_defaults(load):
    training = load("[training]\nsteps = 5\nseq_len = 7", "--training.seq-len=9").training
    assert (training.steps, training.seq_len, training.local_batch_size) == (5, 9, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nstpes = 3", "job.toml: training.stpes is not a known key. Did you mean training.steps?"),
        ("[trainig]\nsteps = 3", "trainig.steps is not a known key. Did you mean training.steps?"),
        ("[nonsense]", "nonsense is not a known key"),
        ("[training]\nlr = 1", "Did you mean optimizer.lr?"),
        ("training = 3", "It is a section"),
        ("[training]\nsteps = 'many'", "training.steps should be a valid integer, not 'many'"),
        ("[training]\nsteps = 1.5", "should be a valid integer"),
        ("[training]\nsteps = true", "should be a valid integer"),
        ("[optimizer]\nlr = nan", "finite"),
        ("[training]\nnorm_type = nan", "greater than 0"),
        ("[optimizer]\nname = 'AdamV'", "Did you mean Adam"),
        ("[[optimizer.param_groups]]\npattern = '*'\nwieght_decay = 0", "Did you mean weight_decay?"),
        ("[[optimizer.param_groups]]\nlr = 0", "param_groups.0.pattern is missing"),
        ("[checkpoint]\nenable = True", "line 2"),
        ("[checkpoint]\nkeep_latest_k = 1", "at least 2"),
        ("[checkpoint]\nload_step = 3", "needs --checkpoint.enable"),
        ("[training]\ndataset = 'local'", "needs training.dataset_path"),
        ("x = " + "[" * 5000 + "]" * 5000, "nested"),
        ("a" + ".a" * 40 + " = 1", "nested"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_cause(load, text, message):
    with pytest.raises(UserError) as error:
        load(text)
    assert message in str(error.value)


def test_all_errors_are_reported_at_once_with_their_origins(load):
    with pytest.raises(
        UserError, match=r"(?s)4 problems.*job.toml: job.x.*--model.dim needs a value.*--training.steps.*keep"
    ):
        load("[job]\nx = 1", "--model.dim", "--training.steps", "0", "--checkpoint.keep_latest_k=1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_common_encodings_and_line_endings_load(load, encoding):
    config = load("[optimizer]\r\nlr = 1\r\n[training]\r\nsteps = 1e4", encoding=encoding)
    assert (config.optimizer.lr, config.training.steps) == (1.0, 10_000)


@pytest.mark.parametrize(
    "flags",
    [
        "--compile.no-enable",
        "--compile.no_enable",
        "--no-compile.enable",
        "--compile.enable false",
        "--compile.enable=False",
        "--compile.enable 0",
        "--compile.enable off",
        "--compile.enable --compile.enable=no",
    ],
)
def test_a_boolean_is_turned_off(load, flags):
    assert load("[compile]\nenable = true", *flags.split()).compile.enable is False


def test_lists_and_unsetting(load):
    flags = "--model.dim None --compile.components loss --parallelism.module_fqns_per_model_part a,b c"
    config = load("[model]\ndim = 8", *flags.split())
    assert (config.model.dim, config.compile.components) == (None, ["loss"])
    assert config.parallelism.module_fqns_per_model_part == [["a", "b"], ["c"]]
    with pytest.raises(UserError, match="join a list with commas"):
        load("", "--compile.components", "model", "loss")


def test_an_older_name_works_and_is_noted(load):
    config, notices = resolve(["--experimental.pipeline_parallel_degree", "2"])
    assert config.parallelism.pipeline_parallel_degree == 2
    assert len(notices) == 1 and "parallelism.pipeline_parallel_degree" in notices[0]
    file = "[parallelism]\npipeline_parallel_degree = 4\n"
    assert load(file, "--experimental.pipeline_parallel_degree=2").parallelism.pipeline_parallel_degree == 2
    with pytest.raises(UserError, match="disagrees"):
        load(file + "[experimental]\npipeline_parallel_degree = 2")


def test_a_file_extends_another_but_not_in_a_cycle(load, tmp_path):
    (tmp_path / "base.toml").write_text("[training]\nsteps = 5\nseq_len = 7")
    training = load("extends = 'base.toml'\n[training]\nsteps = 6").training
    assert (training.steps, training.seq_len) == (6, 7)
    (tmp_path / "base.toml").write_text("extends = 'job.toml'")
    with pytest.raises(UserError, match="cycle"):
        load("extends = 'base.toml'")


def no_effect_warnings(flags, ranks=1, device_type="cpu"):
    config = load_config(flags.split())
    return list(idle_options(config, resolve_layout(config, ranks), device_type))


@pytest.mark.parametrize(
    ("option", "switch"),
    [
        ("optimizer.early_step_clipping value", "optimizer.early_step_in_backward"),
        ("optimizer.clip_value 1", "optimizer.early_step_in_backward --optimizer.early_step_clipping value"),
        ("parallelism.pipeline_parallel_last_stage_less_layers 2", "parallelism.pipeline_parallel_degree 2"),
        ("parallelism.context_parallel_load_balancer ptrr", "parallelism.context_parallel_degree 2"),
        ("parallelism.disable_loss_parallel", "parallelism.tensor_parallel_degree 2"),
        ("parallelism.fsdp_reshard_after_forward never", "parallelism.data_parallel_shard_degree 2"),
        ("comm.trace_buf_size 5", "parallelism.data_parallel_shard_degree 2"),
        ("training.dataloader.pin_memory", "job.description on-a-gpu"),
        ("activation_checkpoint.debug", "activation_checkpoint.mode full"),
        ("quantize.linear.float8.filter_fqns wq", "model.converters float8"),
        ("validation.freq 3", "validation.enable"),
        ("training.stream_lanes 3", "training.dataset c4"),
        ("training.dataloader.prefetch_factor 3", "training.dataloader.num_workers 1"),
        ("checkpoint.interval_seconds 3", "checkpoint.enable"),
        ("checkpoint.branch b", "checkpoint.enable --checkpoint.load_step 3"),
        ("metrics.save_tb_folder x", "metrics.enable_tensorboard"),
        ("profiling.profile_freq 7", "profiling.enable_profiling"),
        ("profiling.save_memory_snapshot_folder x", "profiling.enable_memory_snapshot"),
    ],
)
def test_an_option_without_effect_is_named_once(option, switch):
    (notice,) = no_effect_warnings(f"--{option}")
    assert notice.endswith(f": {option.split()[0]}.")
    assert not no_effect_warnings(f"--{option} --{switch}", ranks=2, device_type="cuda")


def test_an_ema_that_is_neither_saved_nor_validated_is_named():
    flags = "--ema.decay 0.9 --checkpoint.enable"
    (notice,) = no_effect_warnings(f"{flags} --checkpoint.load_only")
    assert notice.endswith("checkpoint.load_only is on: ema.decay.")
    assert not no_effect_warnings(flags)
    assert not no_effect_warnings(f"{flags} --checkpoint.load_only --validation.enable")


def test_help_documents_every_key():
    text = " ".join(flags_help().split())
    assert all(key.description and f"--{name} " in text and key.description[:20] in text for name, key in KEYS.items())


@given(
    st.fixed_dictionaries(
        {
            "job.description": st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(
                lambda text: not text.startswith("--")
            ),
            "optimizer.lr": st.floats(0, 1e30),
            "debug.seed": st.integers(0, 2**63 - 1),
            "training.norm_type": st.sampled_from([0.5, 2, math.inf]),
            "model.tie_embeddings": st.booleans(),
        }
    )
)
def test_values_survive_flags_and_printing(tmp_path, values):
    config = load_config(as_flags(values))
    assert {name: config.value_of(name) for name in values} == values
    (tmp_path / "printed.toml").write_bytes(to_toml(config).encode())
    assert to_table(load_config([f"--job.config_file={tmp_path / 'printed.toml'}"])) == to_table(config)


@given(st.lists(st.sampled_from([f"--{name}" for name in KEYS]) | st.text(max_size=6) | st.just("1e999"), max_size=5))
def test_any_flags_load_or_are_refused(flags):
    try:
        assert load_config(flags).training.steps > 0
    except UserError as error:
        assert str(error)


def test_control_characters_are_printed_as_escapes_that_load_back(load):
    text = "a\x1b[2J\x9b\x85\t\n\r\u202e\u2066\u2028\U000e0041\\u202e é 日本"
    config = load_config(overrides={"job.description": text, "optimizer.param_groups": [{"pattern": text}]})
    printed = to_toml(config)
    assert printed.replace("\n", "").isprintable() and "é 日本" in printed
    assert to_table(load(printed)) == to_table(config)


def test_bytes_that_are_not_text_are_refused_in_lists_and_tables_too():
    for flag in ("quantize.linear.float8.filter_fqns=a\udcff", "optimizer.param_groups=[{pattern = '\udcff'}]"):
        with pytest.raises(UserError, match="not UTF-8"):
            load_config([f"--{flag}"])


ONE_DATASET = "[training]\ndataset = 'hf:json'\ndataset_path = 'one'\ntext_field = 'body'\n"
A_MIX = "[[training.sources]]\ndataset_path = 'mixed'\n"


@pytest.mark.parametrize(
    ("base", "own", "flags", "expected"),
    [
        (ONE_DATASET, A_MIX, [], ("local", "mixed", "text")),
        (ONE_DATASET, "", ["--training.sources=[{dataset_path = 'flag'}]"], ("local", "flag", "text")),
        (ONE_DATASET, "[training]\nsources = []", [], ("hf:json", "one", "body")),
        (A_MIX, ONE_DATASET, [], ("hf:json", "one", "body")),
        (A_MIX, "", ["--training.dataset=builtin"], ("builtin", None, "text")),
        (A_MIX, "", ["--training.dataset_path=None"], ("local", "mixed", "text")),
        (ONE_DATASET, A_MIX, ["--training.dataset_path=flag"], ("local", "flag", "text")),
        ("[training]\ndataset = 'builtin'\n" + A_MIX, "", ["--training.dataset_path=flag"], ("local", "flag", "text")),
    ],
)
def test_a_mix_and_a_single_dataset_replace_each_other(load, tmp_path, base, own, flags, expected):
    (tmp_path / "base.toml").write_text(base)
    config = load(f"extends = 'base.toml'\n{own}", *flags)
    assert [(data.dataset, data.dataset_path, data.text_field) for data in config.training.datasets] == [expected]
    assert to_table(load(to_toml(config))) == to_table(config)


def test_replaced_data_is_noted_and_a_mix_with_a_single_dataset_in_one_layer_is_refused(load, tmp_path):
    with pytest.raises(UserError, match=r"Move training.dataset, training.dataset_path, training.text_field into"):
        load(ONE_DATASET + A_MIX)
    load(A_MIX)
    (notice,) = resolve([f"--job.config_file={tmp_path}/job.toml", "--training.dataset_path=flag"])[1]
    assert notice == "--training.dataset_path replaces the inherited training.sources."


@pytest.mark.parametrize(("tensor", "shard", "ranks"), [(1, -1, 4), (2, -1, 4), (3, -1, 12), (8, -1, 8), (1, 8, 8)])
def test_the_fewest_ranks_can_divide_the_experts(tensor, shard, ranks):
    degrees = {"expert_parallel_degree": 4, "tensor_parallel_degree": tensor, "data_parallel_shard_degree": shard}
    assert fewest_ranks(load_config(overrides={"parallelism": degrees})) == ranks
