import itertools

import pytest

from torchtitan.config.layout import resolve_layout
from torchtitan.config.manager import load_config
from torchtitan.config.schema import CLIPPING_ROUTES, KEYS
from torchtitan.optim.clipping.routes import ROUTES, decide_clipping
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.rules.registry import BUILT_IN


def decide(flags):
    config = load_config(["--optimizer.early_step_in_backward", *flags.split()])
    layout = resolve_layout(config, config.parallelism.pipeline_parallel_degree)
    return decide_clipping(ParamGroups(config), config.training, layout)


@pytest.mark.parametrize(
    ("flags", "route", "words"),
    [
        ("", "exact", "Gain: memory"),
        ("--parallelism.pipeline_parallel_degree 2", "exact", "Gain: overlap"),
        ("--training.enable_cpu_offload", "exact", "Gain: overlap"),
        ("--training.global_batch_size 16", "exact", "keeps every gradient. training.local_batch_size = 16 would free"),
        ("--optimizer.name Muon --optimizer.state_dtype bfloat16", "exact", "Gain: memory"),
        ("--optimizer.name Muon --optimizer.momentum 0", "deferred", "a momentum under"),
        ("--optimizer.early_step_clipping deferred", "deferred", "Gain: nothing"),
        ("--optimizer.early_step_clipping off", "off", "NO CLIPPING"),
        ("--optimizer.implementation foreach", "exact", "fused in place of foreach"),
        ("--training.dtype bfloat16", "deferred", "because bfloat16 master weights"),
        ("--optimizer.beta1 0", "deferred", "a beta under"),
        ("--optimizer.beta2 0.8", "deferred", "beta1²"),
        ("--optimizer.lr 9", "deferred", "lr × weight_decay"),
        ("--optimizer.param_groups [{pattern='*',weight_decay=1000}]", "deferred", "lr × weight_decay"),
        ("--optimizer.early_step_clipping value --training.max_norm 0", "off", "max_norm = 0 turns clipping off"),
        ("--optimizer.early_step_clipping adaptive --training.dtype bfloat16", "adaptive", "100 deferred steps"),
    ],
)
def test_one_line_says_what_runs_why_and_what_it_gains(flags, route, words):
    clipping = decide(flags)
    assert clipping.route == route and words in clipping.description and "\n" not in clipping.description


def test_no_combination_is_changed_in_silence():
    names = ("optimizer.early_step_clipping", "optimizer.name", "optimizer.implementation", "training.dtype")
    for values in itertools.product(CLIPPING_ROUTES, BUILT_IN, *(KEYS[name].choices for name in names[2:])):
        clipping = decide(" ".join(f"--{name} {value}" for name, value in zip(names, values, strict=True)))
        assert clipping.route in ROUTES
        assert (clipping.route != values[0]) == ("rerouted" in clipping.description)
        assert (clipping.implementation != values[2]) == ("fused in place" in clipping.description)
