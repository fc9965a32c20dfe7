"""One seed, one run: every scenario matches one process and the reference loop, stepping in backward or not."""

import itertools

import pytest

from tests.support.scenarios import SCHEDULES, assert_same_training, full_rows, run_scenario, settings_of

ALONE = [
    *("single", "fsdp=2", "ddp=2", "tp=2", "cp=2", "cp=2 alltoall"),
    *(f"pp=2 {schedule}" for schedule in SCHEDULES),
    *("accumulate", "tied", "offload", "masked", "bf16", "ac", "ac-op", "compile"),
    *("pp=2 csv", "groups", "foreach", "unclipped"),
]
RARER_SETTINGS = [
    *("fsdp=3", "cp=3 ptrr", "cp=2 unbalanced", "pp=2 lists", "pp=2 points", "pp=2 Interleaved1F1B per-stage"),
    *("bf16-weights", "fsdp=2 always", "fsdp=2 never", "ac-nth", "compile ac-budget", "for-loop"),
    *("fsdp=2 1-norm", "tp=2 3-norm", "pp=2 inf-norm", "tp=2 whole-logits", "adam", "constants"),
]
# A scenario takes at most one value from each row.
FEATURES = [
    [f"pp=2 {schedule}" for schedule in SCHEDULES],
    ["ddp=2 fsdp=2", "fsdp=2", "ddp=2"],
    ["tp=2"],
    ["cp=2 alltoall", "cp=2"],
    ["ac-nth", "ac-op", "ac"],
    ["always", "never"],
    *([word] for word in ("accumulate", "compile", "tied", "offload", "bf16", "masked")),
]
PAIRS = [
    "pp=2 LoopedBFS cp=2 ac-nth",
    "pp=2 ZBVZeroBubble cp=2 alltoall",
    "pp=2 InterleavedZeroBubble fsdp=2",
    "pp=2 Interleaved1F1B ddp=2",
    "pp=2 DualPipeV fsdp=2 cp=2 ac-nth never",
    "pp=2 Interleaved1F1B ddp=2 fsdp=2 ac never",
    "pp=2 1F1B fsdp=2 cp=2 alltoall ac always",
    "pp=2 LoopedBFS ddp=2 cp=2 alltoall ac always",
    "pp=2 GPipe fsdp=2 cp=2 ac always",
    "pp=2 ZBVZeroBubble ddp=2 fsdp=2 ac-op",
    "pp=2 InterleavedZeroBubble ddp=2 cp=2 ac-op",
    "pp=2 GPipe ddp=2 fsdp=2 ac-op",
    "pp=2 1F1B ddp=2 fsdp=2",
    "ddp=2 fsdp=2 cp=2",
    "pp=2 DualPipeV ddp=2 fsdp=2",
    "pp=2 LoopedBFS ddp=2 fsdp=2",
    "ddp=2 fsdp=2 cp=2 alltoall",
    "pp=2 1F1B tp=2 ac-nth",
    "pp=2 DualPipeV tp=2 ac-op",
    "pp=2 GPipe tp=2",
    "pp=2 ZBVZeroBubble fsdp=2 cp=2 accumulate ac compile tied offload always bf16 masked",
    "pp=2 GPipe ddp=2 cp=2 alltoall accumulate ac-nth compile tied offload never bf16 masked",
    "pp=2 DualPipeV ddp=2 cp=2 alltoall accumulate ac compile tied offload always bf16 masked",
    "pp=2 InterleavedZeroBubble ddp=2 fsdp=2 accumulate ac-nth compile tied offload always bf16 masked",
    "pp=2 Interleaved1F1B fsdp=2 cp=2 alltoall accumulate ac-op compile tied offload always bf16 masked",
    "pp=2 1F1B ddp=2 cp=2 accumulate ac-op compile tied offload never bf16 masked",
    "pp=2 InterleavedZeroBubble tp=2 cp=2 alltoall ac never",
    "pp=2 Interleaved1F1B tp=2 cp=2 ac-nth always",
    "pp=2 ZBVZeroBubble ddp=2 tp=2 ac-nth never",
    "ddp=2 fsdp=2 tp=2",
    "pp=2 LoopedBFS fsdp=2 tp=2 accumulate ac-op compile tied offload never bf16 masked",
]
# bfloat16's tolerance could hide a bug, so those scenarios also run in float32, uncompiled.
PAIRS_IN_FLOAT32 = [scenario.replace(" bf16", "").replace(" compile", "") for scenario in PAIRS if "bf16" in scenario]
# Those of upstream's integration tests that the lists above lack.
UPSTREAM = [
    *("fsdp=4 tensorboard", "fsdp=2 inductor ac-op", "fsdp=2 tp=2", "ddp=4", "cp=4", "cp=4 alltoall"),
    *("fsdp=2 cp=2", "ddp=2 cp=2", "fsdp=2 workers", "pp=2 fsdp=2 1F1B", "pp=2 fsdp=2 GPipe", "pp=2 tp=2"),
    *("ddp=2 fsdp=2", "fsdp=2 tp=2 cp=2 offload", "pp=2 fsdp=2 offload"),
]
# A split backward with each kind of sharding. Activation checkpointing or compiling would prevent the split.
SPLIT_BACKWARD = [
    "pp=2 InterleavedZeroBubble ddp=2",
    "pp=2 ZBVZeroBubble fsdp=2 tied",
    "pp=2 ZBVZeroBubble cp=2 masked",
]
USUAL_KERNELS = ["fastest bf16 ac-op", "fastest bf16 compile", "fastest bf16 pp=2 DualPipeV masked"]
THREE_DIMENSIONS = "pp=2 fsdp=2 tp=2"


QUICK = [*ALONE, SPLIT_BACKWARD[0]]
SLOW = [
    THREE_DIMENSIONS,
    *SPLIT_BACKWARD[1:],
    *RARER_SETTINGS,
    *PAIRS,
    *PAIRS_IN_FLOAT32,
    *UPSTREAM,
    *USUAL_KERNELS,
    "pp=2 DualPipeV tp=2",
    "fsdp=2 bf16-weights",
]
# On many ranks, one launch covers both stepping modes: the run switches between them at a resume.
WIDE = [scenario for scenario in SLOW if settings_of(scenario)[1] >= 4]
# A resume would compile again on all eight ranks. Their float32 twins run all 20 steps in both modes.
WIDE_COMPILED = [scenario for scenario in WIDE if "compile" in scenario]
WIDE_EAGER = [scenario for scenario in WIDE if scenario not in WIDE_COMPILED]
BOTH_WAYS = [f"{each}{stepping}" for each in (*QUICK, *SLOW) if each not in WIDE for stepping in ("", " early")]
# The default suite runs each quick scenario in one of the two modes, alternating.
DEFAULT = [f"{scenario}{' early' * (index % 2)}" for index, scenario in enumerate(QUICK)]
# Long enough for steps that clip and steps that do not.
SHORT_RUNS = [(scenario, 20 if "tied" in scenario else 7) for scenario in DEFAULT]
LONG_RUNS = [(scenario, 20) for scenario in BOTH_WAYS if (scenario, 20) not in SHORT_RUNS]


@pytest.mark.parametrize(("scenario", "steps"), [*SHORT_RUNS, *full_rows(*LONG_RUNS)])
def test_matches_the_reference(jobs, scenario, steps):
    job = run_scenario(jobs, scenario, {"training.steps": steps})
    assert_same_training(jobs, job)
    assert any(job.column("clipped")) == ("unclipped" not in scenario)
    assert scenario not in DEFAULT or not all(job.column("clipped"))


@pytest.mark.full
@pytest.mark.parametrize(("scenario", "starts_early"), list(zip(WIDE_EAGER, itertools.cycle([False, True]))))
def test_matches_the_reference_through_a_resume_that_switches_the_stepping_mode(jobs, scenario, starts_early):
    switch = 10 if "tied" in scenario else 6  # so that some steps clip on each side
    saving = {"checkpoint.enable": True, "lr_scheduler.total_steps": 20}
    legs = [
        saving | {"training.steps": steps, "optimizer.early_step_in_backward": is_early}
        for steps, is_early in ((switch, starts_early), (20, not starts_early))
    ]
    job = run_scenario(jobs, scenario, legs=legs)
    assert_same_training(jobs, job)
    assert any(job.column("clipped")[:switch]) and any(job.column("clipped")[switch:])


@pytest.mark.full
@pytest.mark.parametrize("scenario", WIDE_COMPILED)
def test_matches_the_reference_when_compiled_in_a_wide_layout(jobs, scenario):
    job = run_scenario(jobs, f"{scenario} early", {"training.steps": 4, "training.max_norm": 2.15})
    assert_same_training(jobs, job)
    assert any(job.column("clipped"))


def test_the_table_has_every_pair_of_features():
    def chosen(scenario):
        return [next((value for value in row if f" {value} " in f" {scenario} "), None) for row in FEATURES]

    covered = {pair for scenario in PAIRS for pair in itertools.combinations(chosen(scenario), 2)}
    wanted = {pair for rows in itertools.combinations(FEATURES, 2) for pair in itertools.product(*rows)}
    assert not wanted - covered
