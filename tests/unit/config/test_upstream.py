import json

import jsonschema
import pytest
import tomli

from tests.support import upstream
from tests.support.jobs import ROOT, as_flags
from torchtitan.config.manager import load_config, resolve
from torchtitan.config.render import json_schema, reference, to_table, to_toml
from torchtitan.errors import UserError


@pytest.mark.parametrize("version", upstream.VERSIONS)
def test_every_key_of_a_version_loads_from_a_file_and_from_flags(tmp_path, version):
    (tmp_path / "old.toml").write_text(upstream.as_toml(version))
    config, notices = resolve([f"--job.config_file={tmp_path}/old.toml"])
    assert len(notices) == (version != "v0.2.2")
    assert (config.training.local_batch_size, config.lr_scheduler.warmup_steps, config.debug.seed) == (4, 2, 7)
    assert config.checkpoint.enable and config.job.print_config
    assert to_table(load_config(as_flags(upstream.as_values(version)))) == to_table(config)
    (tmp_path / "new.toml").write_text(to_toml(config))
    migrated, notices = resolve([f"--job.config_file={tmp_path}/new.toml"])
    assert to_table(migrated) == to_table(config) and not notices


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--optimizer.fused false", "optimizer.implementation", "foreach"),
        ("--metrics.no_rank_0_only", "metrics.save_for_all_ranks", True),
        ("--float8.enable_float8_linear", "model.converters", ["quantize.linear.float8"]),
        ("--validation.enabled", "validation.enable", True),
        ("--quantize.dense.float8.filter_fqns wq", "quantize.linear.float8.filter_fqns", ["wq"]),
        ("--model.converters quantize.dense.float8", "model.converters", ["quantize.linear.float8"]),
        ("--model.converters float8", "model.converters", ["quantize.linear.float8"]),
        (
            "--experimental.pipeline_parallel_microbatches 2 --training.batch_size 6",
            "parallelism.pipeline_parallel_microbatch_size",
            3,
        ),
        ("--checkpoint.interval_type seconds --checkpoint.interval 90", "checkpoint.interval_seconds", 90),
        ("--model.flavor 8B_flex", "training.mask_documents", True),
        ("--model.flavor 8B_flex --training.no-mask_documents", "training.mask_documents", False),
        ("--checkpoint.interval_type seconds --checkpoint.interval_seconds 6", "checkpoint.interval_seconds", 6),
        ("--training.dataset c4_test --training.dataset_path x", "training.dataset", "local"),
        ("--parallelism.context-parallel-load-balancer None", "parallelism.context_parallel_load_balancer", "none"),
        ("--training.seed 5 --debug.seed None", "debug.seed", 0),
        (
            "--experimental.pipeline_parallel_schedule PipelineScheduleMulti "
            "--experimental.pipeline_parallel_schedule_csv a",
            "parallelism.pipeline_parallel_schedule_csv",
            "a",
        ),
    ],
)
def test_keys_that_changed_meaning_are_converted(flags, name, value):
    assert load_config(flags.split()).value_of(name) == value


@pytest.mark.parametrize(
    "flags",
    [
        "--parallelism.expert_tensor_parallel_degree 2",
        "--fault_tolerance.enable",
        "--model.norm_type layernorm",
        "--float8.scaling_type_input delayed",
        "--memory_estimation.enabled",
        "--model.converters mx",
        "--model.converters quantize.grouped_mm.float8",
        "--comm.mode local_tensor",
        "--experimental.pipeline_parallel_microbatches 3",
    ],
)
def test_an_unsupported_feature_is_refused_by_name(flags):
    with pytest.raises(UserError, match=flags.split()[0][2:]):
        load_config(flags.split())


def test_experts_that_no_converter_would_quantize_are_accepted_with_a_notice():
    config, notices = resolve(["--quantize.grouped_mm.float8.fqns", "experts"])
    assert to_table(config) == to_table(load_config()) and "float8.fqns has no effect" in notices[0]


def test_a_microbatch_count_and_size_override_or_contradict_each_other(tmp_path):
    def size(text, *flags):
        (tmp_path / "a.toml").write_text(f"[parallelism]\n{text}")
        return load_config(
            [f"--job.config_file={tmp_path}/a.toml", *flags]
        ).parallelism.pipeline_parallel_microbatch_size

    assert size("pipeline_parallel_microbatches = 2", "--parallelism.pipeline_parallel_microbatch_size=2") == 2
    assert size("pipeline_parallel_microbatch_size = 2", "--experimental.pipeline_parallel_microbatches=2") == 4
    with pytest.raises(UserError, match="disagrees"):
        size("pipeline_parallel_microbatches = 2\npipeline_parallel_microbatch_size = 2")


@pytest.mark.parametrize("path", sorted((ROOT / "train_configs").glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_configs_load_by_name_and_fit_the_json_schema(path):
    assert to_table(load_config([f"--job.config_file={path.stem}"])) == to_table(
        load_config([f"--job.config_file={path}"])
    )
    jsonschema.validate(tomli.loads(path.read_text()), json.loads(json_schema()))


@pytest.mark.parametrize("table", [{"training": {"stpes": 1}}, {"training": {"steps": 0}}, {"model": {"dim": 0}}])
def test_the_json_schema_rejects_what_we_reject(table):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(table, json.loads(json_schema()))


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference(), "run: torchtitan config --reference"


def test_no_op_keys_and_empty_tables_from_between_the_releases_load(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[quantize.dense.float8]\n[quantize.dense.mx]\nfilter_fqns = ['output']\n[quantize.moe]\n"
        "[float8]\nmoe_fqns_prototype = []\n[training]\ndebug_moe_force_load_balance = false"
    )
    assert to_table(load_config([f"--job.config_file={tmp_path}/a.toml"])) == to_table(load_config())


def test_the_advice_on_rope_names_the_release_that_began_to_scale_it():
    assert "Upstream has scaled RoPE, as we do, since v0.2.0" in " ".join(
        (ROOT / "docs/upstream.md").read_text().split()
    )
