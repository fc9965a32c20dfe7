"""Which clipping route a configuration gets, and what the log says about it."""

import itertools

import pytest

from torchtitan.config.layout import resolve_layout
from torchtitan.config.manager import load_config
from torchtitan.config.routes import ROUTE_TRAITS
from torchtitan.config.schema import KEYS
from torchtitan.errors import UserError
from torchtitan.optim.clipping.exact import Exact
from torchtitan.optim.clipping.one_pass import OnePass
from torchtitan.optim.clipping.routes import ROUTES, decide_clipping, register_route
from torchtitan.optim.groups import ParamGroups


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


def test_no_combination_is_changed_silently():
    names = ("optimizer.early_step_clipping", "optimizer.name", "optimizer.implementation", "training.dtype")
    routes = filter(ROUTES.is_built_in, ROUTES)
    for values in itertools.product(routes, ("AdamW", "Adam", "Muon"), *(KEYS[name].choices for name in names[2:])):
        clipping = decide(" ".join(f"--{name} {value}" for name, value in zip(names, values, strict=True)))
        assert clipping.route in ROUTES
        assert (clipping.route != values[0]) == ("rerouted" in clipping.description)
        assert (clipping.implementation != values[2]) == ("fused in place" in clipping.description)


def test_each_built_in_route_has_the_traits_that_the_config_checks_see():
    assert {name: route.traits for name, route in ROUTES.items()} == ROUTE_TRAITS


@pytest.fixture
def register_mine():
    yield lambda base: register_route("mine", type("Mine", (base,), {}))
    del ROUTES["mine"], ROUTE_TRAITS["mine"]


def test_a_users_route_is_taken_for_a_one_pass_route_by_default(register_mine):
    register_mine(OnePass)
    clipping = decide("--optimizer.early_step_clipping mine --training.dtype bfloat16")
    assert clipping.route == "mine" and clipping.frees_gradients and not clipping.replays
    assert decide("--optimizer.early_step_clipping mine --training.max_norm 0").route == "off"
    with pytest.raises(UserError, match="spike_sigma"):
        decide("--optimizer.early_step_clipping mine --training.spike_sigma 6")


def test_a_users_route_that_declares_the_traits_of_exact_is_treated_like_it(register_mine):
    register_mine(Exact)
    clipping = decide("--optimizer.early_step_clipping mine --training.max_norm 0 --training.spike_sigma 6")
    assert clipping.route == "mine" and clipping.replays
    assert decide("--optimizer.early_step_clipping mine --training.dtype bfloat16").route == "deferred"
