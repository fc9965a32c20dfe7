import json

import pytest

from torchtitan.cli import compare
from torchtitan.errors import UserError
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
