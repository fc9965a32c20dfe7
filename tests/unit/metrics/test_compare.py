import json

import pytest

from torchtitan.commands import compare
from torchtitan.errors import UserError


def write_run(folder, changes=(), steps=range(1, 201), end="\n"):
    lines = [{"step": step, "loss": 9 / step, "grad_norm": 1.0, **dict(changes).get(step, {})} for step in steps]
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"step": 9, "validation_loss": 2}])) + end)
    return str(folder)


def test_the_first_step_where_runs_part_is_named(tmp_path, capsys):
    runs = [
        write_run(tmp_path / "a $x^$ [b]"),
        write_run(tmp_path / "same", {5: {"loss": 1.80005}}, range(5, 100, 5), end='\n{"step": 1'),
        write_run(tmp_path / "loss", {77: {"loss": 0.2}, 90: {"loss": 5}}),
        write_run(tmp_path / "skipped", {13: {"grad_norm": None}}),
        write_run(tmp_path / "later", steps=[300]),
    ]
    compare.main([*runs, "--plot", str(tmp_path / "plot.PNG")])
    output = capsys.readouterr().out
    for verdict in ("2 agree on all 19", "3 part at step 77: loss", "4 part at step 13: grad_norm", "5 have no logged"):
        assert f"Runs 1 and {verdict}" in output
    assert "0.20000" in output and (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_runs_name_stays_on_its_line_and_cannot_drive_the_terminal(tmp_path, capsys):
    compare.main([write_run(tmp_path / "é\x1b[2J\n2: b\u202e"), "--plot", str(tmp_path / "plot.svg")])
    shown = r"é\x1b[2J\n2: b\u202e"
    assert capsys.readouterr().out.split("\n")[0] == f"1: {tmp_path}/{shown}"
    assert shown in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        compare.main([str(tmp_path)])
    with pytest.raises(UserError, match="line 202"):
        compare.main([write_run(tmp_path / "a", end="\n[1]\n")])
