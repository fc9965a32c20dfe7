"""Values that no run could use are refused with the key's name, and never with a traceback."""

from pathlib import Path

import pytest

from torchtitan.cli.arguments import Parser
from torchtitan.config.manager import load_config, resolve
from torchtitan.errors import UserError
from torchtitan.plan import make_plan
from torchtitan.run import Run

LOCAL_PATHS = [
    *("job.dump_folder", "job.save_config_file", "job.config_file", "model.tokenizer_path", "model.hf_assets_path"),
    *("training.dataset_path", "validation.dataset_path", "training.data_cache_path", "checkpoint.folder"),
    *("checkpoint.initial_load_path", "metrics.save_tb_folder", "profiling.save_traces_folder"),
    *("profiling.save_memory_snapshot_folder", "comm.save_traces_folder", "comm.save_traces_file_prefix"),
    *("parallelism.pipeline_parallel_schedule_csv", "experimental.custom_import"),
]
INVALID_PATHS = {
    "s3://b/run": "is a URL",
    "simplecache::gs://b": "is a URL",
    "a/" + "é" * 150: "a name of 300 bytes",
    "ab/" * 1500: "4,500 bytes long",
}


@pytest.mark.parametrize("key", LOCAL_PATHS)
def test_an_invalid_local_path_is_refused_with_its_key(key):
    for path, cause in INVALID_PATHS.items():
        if cause == "is a URL" and key in ("checkpoint.folder", "checkpoint.initial_load_path"):
            continue
        if key.endswith("dataset_path") and path.startswith("s3:"):
            continue  # token files may be in a bucket
        with pytest.raises(UserError, match=f"{key}.*{cause}"):
            load_config([f"--{key}", path])


def test_paths_in_sources_in_extends_and_of_commands_are_checked_too(tmp_path):
    parser = Parser("export", "")
    parser.add_argument("out", type=Path)
    for path, cause in INVALID_PATHS.items():
        with pytest.raises(UserError, match=f"sources.0.dataset_path.*{cause}"):
            load_config(overrides={"training.sources": [{"dataset_path": path.replace("s3:", "https:")}]})
        (tmp_path / "a.toml").write_text(f"extends = '{path}'", encoding="utf-8")
        with pytest.raises(UserError, match=f"extends.*{cause}"):
            load_config([f"--job.config_file={tmp_path}/a.toml"])
        with pytest.raises(UserError, match=f"out.*{cause}"):
            parser.parse_args([path])


def test_streams_take_urls_and_a_local_name_may_have_a_colon():
    load_config(["--training.dataset=hf:json", "--training.dataset_path=s3://b/" + "x" * 300])
    for folder in ("./s3://b/run", "s3:/b/run", "12:30", "x" * 255):
        assert load_config(["--job.dump_folder", folder]).job.dump_folder == folder


@pytest.mark.parametrize(
    "flag",
    [
        *("model.dim=1e12", "model.ffn_hidden_dim=1e18", "model.vocab_size=1e18", "training.norm_type=0.05"),
        *(f"comm.{kind}_timeout_seconds=1e15" for kind in ("init", "train", "file")),
        *("optimizer.lr=1e300", "optimizer.weight_decay=1e300", "training.dataloader.prefetch_factor=1e15"),
        "optimizer.param_groups=[{pattern = '*', lr = 1e300}]",
    ],
)
def test_a_number_that_would_overflow_is_refused_with_its_key(flag):
    with pytest.raises(UserError, match=flag.partition("=")[0]):
        config = load_config([f"--{flag}"])
        make_plan(config, Run(config).shape, 1)


def test_a_timeout_of_centuries_is_capped():
    config, (notice,) = resolve(["--comm.train_timeout_seconds=1e12"])
    assert config.comm.train_timeout_seconds == 10**9 and "comm.train_timeout_seconds" in notice


@pytest.mark.parametrize("flags", ["--training.norm_type=0.1", "--training.norm_type=0.05 --training.max_norm=0"])
def test_a_small_norm_type_that_may_work_is_accepted(flags):
    assert load_config(flags.split()).training.norm_type < 1
