import csv
import json

import pytest

from torchtitan.cli import compare
from torchtitan.errors import UserError
from torchtitan.tools.compare.plot import figure_of
from torchtitan.tools.compare.ranking import rank
from torchtitan.tools.compare.runs import read_run, x_coordinates


def write_run(folder, changes=(), steps=range(1, 201), end="\n"):
    lines = [{"step": step, "loss": 9 / step, "grad_norm": 1.0, **dict(changes).get(step, {})} for step in steps]
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"step": 9, "validation_loss": 2}])) + end)
    return str(folder)


def test_the_first_step_where_runs_diverge_is_named(tmp_path, capsys):
    runs = [
        write_run(tmp_path / "a $x^$ [b]"),
        write_run(tmp_path / "same", {5: {"loss": 1.80005}}, range(5, 100, 5), end='\n{"step": 1'),
        write_run(tmp_path / "loss", {77: {"loss": 0.2}, 90: {"loss": 5}}),
        write_run(tmp_path / "skipped", {13: {"grad_norm": None}}),
        write_run(tmp_path / "later", steps=[300]),
    ]
    compare.main([*runs, "--plot", str(tmp_path / "plot.PNG")])
    output = capsys.readouterr().out
    verdicts = [
        "2 agree on all 19",
        "3 diverge at step 77: loss",
        "4 diverge at step 13: grad_norm",
        "5 have no logged",
    ]
    for verdict in verdicts:
        assert f"Runs 1 and {verdict}" in output
    assert "0.20000" in output and (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_runs_name_stays_on_its_line_and_has_control_characters_escaped(tmp_path, capsys):
    compare.main([write_run(tmp_path / "é\x1b[2J\n2: b\u202e"), "--plot", str(tmp_path / "plot.svg")])
    shown = r"é\x1b[2J\n2: b\u202e"
    assert capsys.readouterr().out.split("\n")[0] == f"1: {tmp_path}/{shown}"
    assert shown in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_validation_loss_and_the_keys_that_differ_are_shown(tmp_path, capsys):
    runs = [
        write_run(tmp_path / name, {50: {"validation_loss": loss}})
        for name, loss in {"a": 3.25, "b": 4.5, "c": 1}.items()
    ]
    (tmp_path / "a/config.toml").write_text('[job]\ndump_folder = "a"\n[training]\nsteps = 100\n[mine]\n"\\u001b" = 1')
    (tmp_path / "b/config.toml").write_text("[training]\nsteps = 5")  # the user's own
    (tmp_path / "b/config.resolved.toml").write_text('[job]\ndump_folder = "b"\n[optimizer]\nlr = 0.5')
    compare.main(runs)
    output = capsys.readouterr().out
    keys = "Keys that differ:\n  optimizer.lr  1: 0.0008, 2: 0.5\n  mine.\\x1b  1: 1, 2: unset\n       step"
    assert f"No config.toml describes run 3.\n{keys}" in output
    assert ["50", "3.25000", "4.50000", "1.00000"] in [line.split() for line in output.split("\n")]


def test_a_plot_against_tokens_or_time_follows_the_logged_throughput(tmp_path):
    logged = {1: (10, 5), 10: (100, 90), 20: (500, 100), 22: (580, 40), 23: (620, 0)}
    changes = {step: {"tokens_seen": seen, "tokens_per_second": rate} for step, (seen, rate) in logged.items()}
    for step in (22, 23):
        changes[step] |= {"skipped_listed": True, "loss": None}
    folder = write_run(tmp_path / "a", changes, steps=logged)
    run = read_run(tmp_path / "a")
    assert x_coordinates(run, [1, 9, 15, 20], "tokens") == [10, 90, 300, 500]
    assert x_coordinates(run, [1, 10, 15, 20, 22, 23], "time") == [2, 3, 5, 7, 8, 8]
    compare.main([folder, "--plot", str(tmp_path / "plot.svg"), "--against", "time"])
    assert "seconds of training" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="lack tokens_seen"):
        compare.main([write_run(tmp_path / "b"), "--plot", str(tmp_path / "plot.svg"), "--against", "tokens"])
    with pytest.raises(UserError, match="Add --plot"):
        compare.main([folder, "--against", "time"])


def test_a_folder_or_file_without_valid_metrics_is_refused(tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        compare.main([str(tmp_path)])
    with pytest.raises(UserError, match="line 202"):
        compare.main([write_run(tmp_path / "a", end="\n[1]\n")])
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match="has no training step"):
        compare.main([str(tmp_path / "empty")])


def write_trial(folder, loss, config="", changes=(), last_step=200, **final):
    """A run of 200 steps that ends near this loss, and has the `final` metrics at its last step."""
    lines = [
        {"step": step, "loss": loss + 1 / step, "grad_norm": 1, "tokens_seen": 10 * step, "tokens_per_second": 5}
        | {"flops_seen": 1e17 * step, "parameters": 1234, "total_steps": 200, **dict(changes).get(step, {})}
        for step in range(1, last_step + 1)
    ]
    lines.append({"step": last_step, **(final or {"validation_loss": loss})})
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.toml").write_text(f'job.dump_folder = "{folder.name}"\n{config}')
    return str(folder)


def csv_of(tmp_path, *arguments):
    compare.main([*arguments, "--csv", str(tmp_path / "out.csv")])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        return {row["run"].rpartition("/")[2]: row for row in csv.DictReader(file)}


def test_only_runs_that_finished_well_get_a_rank(tmp_path, capsys):
    blown_up = {step: {"loss": 9} for step in range(150, 201)}
    runs = [
        write_trial(tmp_path / "unfinished", 1, last_step=100),
        write_trial(tmp_path / "blown-up", 1, changes=blown_up),
        write_trial(tmp_path / "nan", 1, changes={step: {"loss": None} for step in range(190, 201)}, last_step=195),
        write_trial(tmp_path / "bad-validation", 1, validation_loss=None),
        write_trial(tmp_path / "stale", 1, changes={50: {"validation_loss": 1}}, other=0),
        write_trial(tmp_path / "never", 1, other=0),
        write_trial(tmp_path / "one-spike", 4, changes={200: {"loss": 50}}),
        write_trial(tmp_path / "skips", 3, changes={s: {"loss": None, "skipped_listed": True} for s in blown_up}),
        write_trial(tmp_path / "tie", 3),
        str(tmp_path / "crashed"),
    ]
    (tmp_path / "crashed").mkdir()
    (tmp_path / "crashed/train.log").touch()
    rows = csv_of(tmp_path, *runs, "--plot", str(tmp_path / "plot.svg"), "--against", "flops")
    assert [(name, row["rank"], row["status"]) for name, row in rows.items()] == [
        ("skips", "1", "finished"),
        ("tie", "1", "finished"),
        ("one-spike", "3", "finished"),
        ("unfinished", "", "unfinished, at step 100 of 200"),
        ("stale", "", "last logged at step 50 of 200"),
        ("bad-validation", "", "not finite"),
        ("never", "", "not logged"),
        ("crashed", "", "no step"),
        ("blown-up", "", "diverged"),
        ("nan", "", "diverged"),
    ]
    assert ["-", "1.00000", "blown-up", "(diverged)"] in [line.split() for line in capsys.readouterr().out.split("\n")]


def test_a_metric_is_ranked_in_its_own_direction(tmp_path):
    names = ["validation_loss_ema", "tasks/loss_quiz/acc_norm", "tasks/acc/word_perplexity", "mine"]
    runs = [write_trial(tmp_path / str(value), 3 - value, **dict.fromkeys(names, value)) for value in (1, 2)]

    def winner(*options):
        return next(iter(csv_of(tmp_path, *runs, *options)))

    assert winner() == "2"  # by the training loss
    assert [winner("--metric", name) for name in names[:3]] == ["1", "2", "1"]
    assert [winner("--metric", "mine", "--best", best) for best in ("lowest", "highest")] == ["1", "2"]
    with pytest.raises(UserError, match="add --best"):
        winner("--metric", "mine")
    with pytest.raises(UserError, match=r"No run has logged acc\. They have loss, validation_loss_ema, tasks/"):
        winner("--metric", "acc")


def test_the_csv_has_full_precision_and_the_users_text(tmp_path, capsys):
    config = 'job.description = "é, \\"x\\"\\ny"\ntraining.seq_len = 8\nmodel.frozen = ["a"]'
    runs = [write_trial(tmp_path / "a", 1 / 3, config), write_trial(tmp_path / "b", 2)]
    assert csv_of(tmp_path, *runs)["a"] == {
        **{"run": runs[0], "rank": "1", "status": "finished", "job.description": 'é, "x"\ny', "model.frozen": '["a"]'},
        **{"training.seq_len": "8", "step": "200", "parameters": "1234", "tokens_seen": "2000", "flops_seen": "2e+19"},
        **{"loss": repr(1 / 3 + 1 / 200), "validation_loss": repr(1 / 3)},
    }
    assert "may not be comparable, as the runs differ in training.seq_len." in capsys.readouterr().out
    with pytest.raises(UserError, match="would overwrite"):
        compare.main(["--csv", *(f"{run}/metrics.jsonl" for run in runs)])


def test_runs_of_earlier_releases_take_their_length_from_the_config(tmp_path, capsys):
    configs = {"done": "steps = 200", "stopped": "steps = 300", "epochs": "epochs = 1"}
    runs = [write_run(tmp_path / name) for name in configs]
    for name, config in configs.items():
        (tmp_path / name / "config.toml").write_text(f"training.{config}")
    rows = csv_of(tmp_path, *runs, "--metric", "loss")
    assert [row["status"] for row in rows.values()] == [
        "finished",
        "of unknown length",
        "unfinished, at step 200 of 300",
    ]
    assert rows["done"]["flops_seen"] == rows["done"]["parameters"] == ""
    assert "may be unfinished: epochs." in capsys.readouterr().out
    with pytest.raises(UserError, match="did not log flops_seen"):
        compare.main([*runs, "--plot", str(tmp_path / "plot.svg"), "--against", "flops"])


@pytest.fixture
def grid(tmp_path):
    runs = []
    for dim in (64, 128, 256, 512, 1024):
        for lr in (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2):
            config = f"model.dim = {dim}\nmodel.n_heads = {dim // 16}\noptimizer.lr = {lr}\n"
            config += f'job.description = "_$x^$ [b]{dim}"'
            changes = {step: {"loss": 1e6} for step in range(50, 201) if lr == 3e-2}
            runs.append(write_trial(tmp_path / f"[red]{dim}-{lr}", 2 + 64 / dim + abs(lr - 1e-3), config, changes))
    return runs


def test_a_sweep_fits_the_terminal_and_keeps_the_users_text(grid, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    compare.main([*grid, "--plot", str(tmp_path / "plot.svg")])
    output = capsys.readouterr().out
    assert max(map(len, output.split("\n"))) <= 80
    assert "1 2.06250 [red]1024-0.001 description=_$x^$ [b]1024 dim=1024 n_heads=64 lr=0.001 2" in " ".join(
        output.split()
    )
    assert "description=_$x^$ [b]64" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_a_grid_has_a_panel_for_each_group_that_diverged_runs_do_not_stretch(grid, tmp_path):
    runs = [read_run(tmp_path / folder) for folder in grid]
    final, best, *panels = figure_of(rank(runs), runs, "flops").axes
    assert len(panels) == 5 and all(panel.get_xscale() == "log" for panel in (best, *panels))
    assert all(1.9 < panel.get_ylim()[0] < panel.get_ylim()[1] < 3.3 for panel in (final, best, *panels))
    assert sorted(line.get_ydata()[0] for line in final.lines if line.get_marker() == "*") == [
        2.0625,
        2.125,
        2.25,
        2.5,
        3,
    ]
    assert x_coordinates(runs[0], [1, 200], "flops") == [1e17, 2e19]


def test_an_ablation_is_labelled_by_the_one_key_that_each_run_changes(tmp_path, capsys):
    runs = [write_trial(tmp_path / f"run{n}", 20 - n, f"mine.key{n} = true") for n in range(12)]
    compare.main([*runs, "--plot", str(tmp_path / "plot.svg")])
    output, picture = capsys.readouterr().out, (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert "run11  key11=True\n" in output and "Where not shown: key0=unset key1=unset" in output
    assert "1: run11  key11=True" in picture and "the other 2" in picture and "key0" not in picture
