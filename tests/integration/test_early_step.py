"""Stepping in backward gives the same training run as stepping after it."""

import math
import statistics
import threading
import weakref

import pytest
import torch

from tests.support import reference
from tests.support.jobs import read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import SCHEDULES, assert_same_training, full, run_scenario
from torchtitan.optim import container

FIRST, LAST, MIDDLE = "output.weight", "tok_embeddings.weight", "layers.2.feed_forward.w1.weight"
# A spike of each size in the first gradient to arrive, in the last, and in rows that only one rank holds.
SPIKES = tuple(
    Spike(2 + 4 * (3 * kind + place), name, factor, first_row)
    for kind, factor in enumerate((30, 10_000, math.nan))
    for place, (name, first_row) in enumerate([(FIRST, 0), (LAST, 0), (MIDDLE, 60)])
)
ONE_PASS = ("value", "running", "median", "adaptive", "off")


def route(name):
    options = {
        "value": {"optimizer.clip_value": 0.005},
        "median": {"optimizer.clip_window": 3},
        "adaptive": {"optimizer.clip_warmup": 3},
    }.get(name, {})
    return {"optimizer.early_step_in_backward": True, "optimizer.early_step_clipping": name, **options}


@pytest.mark.parametrize("scenario", ["single", "fsdp=2 tied", "pp=2 Interleaved1F1B", *full("tp=2", "offload")])
def test_with_nothing_clipped_exact_is_ordinary_training_bit_for_bit(jobs, scenario):
    limits = {"training.max_norm": 100, "training.steps": 4}
    ordinary, early = (run_scenario(jobs, scenario + word, limits) for word in ("", " early"))
    assert not any(early.column("clipped") + early.column("replayed"))
    for key in ("weights", "exp_avg", "exp_avg_sq", "step"):
        torch.testing.assert_close(early.whole(key), ordinary.whole(key), rtol=0, atol=0)
    assert all(early.column(key) == ordinary.column(key) for key in ("loss", "grad_norm"))


@pytest.mark.parametrize(
    "scenario",
    [
        *("single", "pp=2 ZBVZeroBubble"),
        *full("fsdp=2", "offload"),
        *full(*(f"pp=2 {schedule}" for schedule in SCHEDULES if schedule != "ZBVZeroBubble")),
        *full("ddp=2 fsdp=2", "tp=2", "inf-norm ac", "fsdp=2 accumulate", "adam groups"),
        *full("pp=2 fsdp=2 tp=2", "fsdp=2 tp=2 compile", "ddp=2 offload", "cp=2 3-norm"),
    ],
)
def test_exact_follows_ordinary_clipping_through_spikes(jobs, scenario):
    job = run_scenario(jobs, f"{scenario} early", {"training.steps": 50}, spikes=SPIKES)
    assert_same_training(jobs, job, SPIKES)
    clipped, replayed = job.column("clipped"), job.column("replayed")
    assert 6 < sum(clipped) < 40 and sum(job.column("skipped")) == 3
    if any(word in scenario for word in ("pp=", "offload", "accumulate")):
        assert not any(replayed)
    else:
        assert all(replayed[index] for index, flag in enumerate(clipped) if flag) and sum(replayed) < 43
    assert f"clipped {sum(clipped)} ({2 * sum(clipped)}.0%), replayed {sum(replayed)} " in job.output


@pytest.mark.parametrize("scenario", ["bf16", *full("fsdp=2 bf16", "tp=2 ac bf16")])
def test_in_bfloat16_a_replay_repairs_a_spike_and_a_nan(jobs, scenario):
    """The spikes are in the last gradient, so all other weights have stepped and must be undone."""
    spikes = (Spike(2, LAST, 1e6), Spike(3, LAST, math.nan))
    limits = {"training.max_norm": 100, "training.steps": 3}
    ordinary, early = (run_scenario(jobs, scenario + word, limits, spikes=spikes) for word in ("", " early"))
    assert early.column("replayed") == [False, True, True] and early.column("skipped") == [False, False, True]
    assert_same_training(jobs, early, spikes)

    def flat(job, key):
        return torch.cat([tensor.flatten() for name, tensor in sorted(job.whole(key).items()) if name != LAST])

    # An undone weight may be one float32 ulp off, and so round to another bfloat16 in the replay.
    for key in ("exp_avg", "exp_avg_sq"):
        assert (flat(early, key) - flat(ordinary, key)).norm() < 1e-2 * flat(ordinary, key).norm()
    # Not by the norm: where the first gradient was tiny beside the second, the undo loses it, in float32 too.
    error, moved = (flat(ordinary, "weights") - flat(early, key) for key in ("weights", "initial"))
    assert error.abs().quantile(0.95) < 1e-2 * moved.abs().median()


@pytest.mark.parametrize(
    "scenario", ["ddp=2 accumulate", "pp=2 ZBVZeroBubble tied", *full("fsdp=2", "pp=2 Interleaved1F1B")]
)
def test_each_weight_moves_once_by_a_clipped_gradient(jobs, scenario):
    job = run_scenario(jobs, f"{scenario} early", {"training.max_norm": 0.01, "training.steps": 3})
    assert_same_training(jobs, job)
    # Adam's update hides the clip factor, but its first moment shows it.
    job = run_scenario(jobs, f"{scenario} early", {"training.max_norm": 0.01, "training.steps": 1})
    oracle = jobs.baseline(job.values)[1]
    expected = {name: 0.1 * 0.01 / oracle.norms[0] * gradient for name, gradient in oracle.gradients.items()}
    torch.testing.assert_close(job.whole("exp_avg"), expected, rtol=1e-4, atol=1e-9)


def test_frequent_replays_cause_one_warning(jobs):
    job = run_scenario(jobs, "early", {"training.max_norm": 0.01, "training.steps": 25})
    assert job.output.count("20 of the last 20 steps clipped") == 1
    assert "steps clipped, and" not in run_scenario(jobs, "early").output


def reference_rule(name, max_norm):
    """A plain implementation of the route. Its function returns the names of the tensors to skip."""
    history, averages = [], {}

    def clip(gradients):
        norms = {key: gradient.double().norm().item() for key, gradient in gradients.items()}
        total, skipped = math.hypot(*norms.values()), [key for key in norms if not math.isfinite(norms[key])]
        warming = len(history) < {"median": 1, "adaptive": 3}.get(name, 0)
        for key in norms.keys() - skipped:
            if warming:
                gradients[key] *= min(1, max_norm / total)
                averages[key] = min(averages.get(key, math.inf), gradients[key].norm().item())
            elif name == "value":
                gradients[key].clamp_(-0.005, 0.005)
            elif name == "median":
                gradients[key] *= min(1, max_norm / statistics.median(history[-3:]))
            elif name == "adaptive":
                gradients[key] *= min(1, 1.04 * averages[key] / norms[key])
                averages[key] = 0.99 * averages[key] + 0.01 * gradients[key].norm().item()
        history.extend([] if skipped else [total])
        return skipped

    return clip


ROUTE_SPIKES = (Spike(5, MIDDLE, 30), Spike(7, MIDDLE, math.nan, 60), Spike(9, LAST, math.inf))


@pytest.mark.parametrize("scenario", ["single", *full("fsdp=2", "pp=2 fsdp=2", "ddp=2 tp=2", "fsdp=2 offload")])
@pytest.mark.parametrize("name", ["value", "median", "adaptive", "off"])
def test_a_one_pass_route_follows_its_rule_in_every_layout(jobs, name, scenario):
    job = run_scenario(jobs, scenario, route(name) | {"training.steps": 12}, spikes=ROUTE_SPIKES)
    rule = reference_rule(name, job.values["training.max_norm"])
    oracle = reference.train(job.whole("initial"), job.batches, job.values, ROUTE_SPIKES, clip=rule)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(oracle.norms, rel=1e-3, nan_ok=True)
    assert [line["step"] for line in read_metrics(job.dump) if line["partial"]] == [7, 9]
    assert {key: count for key, count in job.whole("step").items() if count != 12} == {MIDDLE: 11, LAST: 11}
    assert all(tensor.isfinite().all() for key in ("weights", "exp_avg_sq") for tensor in job.whole(key).values())
    assert any(job.column("clipped")) == (name != "off")


def test_running_scales_by_the_norm_so_far(jobs):
    job = jobs.run(route("running") | {"training.steps": 1})
    gradients, moments = job.whole("gradients"), job.whole("exp_avg")  # in the order of their arrival
    squares, elements, total = 0, 0, sum(gradient.numel() for gradient in gradients.values())
    for name, gradient in gradients.items():
        squares, elements = squares + gradient.square().sum(), elements + gradient.numel()
        factor = min(1, job.values["training.max_norm"] / (squares * total / elements).sqrt())
        torch.testing.assert_close(moments[name], 0.1 * factor * gradient, rtol=1e-4, atol=1e-10)
    assert job.column("clipped") == [True]


@pytest.mark.parametrize("scenario", ["pp=2 tied", *full("ddp=2 tp=2")])
def test_running_keeps_replicas_identical_and_finite(jobs, scenario):
    limits = {"training.steps": 10, "training.max_norm": 0.5}
    job = run_scenario(jobs, scenario, route("running") | limits, spikes=ROUTE_SPIKES)
    assert all(tensor.isfinite().all() for key in ("weights", "exp_avg_sq") for tensor in job.whole(key).values())
    assert job.column("grad_norm")[0] == pytest.approx(jobs.baseline(job.values)[1].norms[0], rel=1e-5)


def test_deferred_is_ordinary_training_bit_for_bit(jobs):
    job = jobs.run(route("deferred") | {"training.steps": 10}, spikes=ROUTE_SPIKES)
    ordinary = jobs.baseline(job.values, ROUTE_SPIKES)[0]
    torch.testing.assert_close(job.whole("weights"), ordinary.whole("weights"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["median", *full("adaptive")])
def test_a_routes_history_is_in_the_checkpoint(jobs, name):
    settings = route(name) | {"lr_scheduler.total_steps": 10, "checkpoint.enable": True, "training.steps": 10}
    unbroken = jobs.run(settings)
    settings["job.dump_folder"] = jobs.run(settings | {"training.steps": 5, "checkpoint.interval": 2}).dump
    elsewhere = run_scenario(jobs, "pp=2", settings | {"checkpoint.load_only": True})
    for step in (5, 2):
        resumed = jobs.run(settings | {"checkpoint.load_step": step})
        torch.testing.assert_close(resumed.whole("weights"), unbroken.whole("weights"), rtol=0, atol=0)
    assert elsewhere.column("loss") == pytest.approx(unbroken.column("loss")[5:], rel=0, abs=1e-5)


@pytest.mark.parametrize("name", ["median", "adaptive"])
def test_a_history_of_another_norm_type_is_reset(jobs, name):
    settings = route(name) | {"checkpoint.enable": True, "model.n_layers": 1, "training.max_norm": 5}
    settings["job.dump_folder"] = jobs.run(settings | {"training.steps": 3}).dump
    resumed = jobs.run(settings | {"training.steps": 4, "training.norm_type": 1})
    assert resumed.column("replayed") == [True]  # as in a first step, which has no history


def report_arrivals():
    """Prints, as each gradient arrives, the thread's name and how many earlier gradients are still alive."""
    real, storages = container.local_shard, []

    def watched(gradient):
        piece = real(gradient)
        alive = sum(storage() is not None for storage in storages)
        print(f"arrival {threading.current_thread().name} {alive}", flush=True)
        storages.append(weakref.ref(piece.untyped_storage()))
        return piece

    container.local_shard = watched


def arrivals(jobs, scenario):
    job = run_scenario(jobs, scenario, {"training.steps": 2}, prepare=report_arrivals)
    return [line.split()[1:] for line in job.output.splitlines() if line.startswith("arrival")]


@pytest.mark.parametrize("scenario", ["single", "fsdp=2", "ddp=2"])
def test_gradients_are_freed_as_they_arrive(jobs, scenario):
    assert max(int(alive) for _, alive in arrivals(jobs, scenario)) == 47
    assert max(int(alive) for _, alive in arrivals(jobs, f"{scenario} early")) < 10  # FSDP frees by the block


def test_with_offload_the_step_runs_on_a_worker_thread(jobs):
    assert {thread for thread, _ in arrivals(jobs, "offload early")} == {"optimizer_0"}
