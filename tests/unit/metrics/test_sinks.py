import json

from torchtitan.metrics.sinks import rewind


def lines(*steps, loss=1.0):
    return b"".join(json.dumps({"step": step, "loss": loss}).encode() + b"\n" for step in steps)


def test_a_resume_drops_later_and_incomplete_lines_and_a_new_run_keeps_the_old_file(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(lines(1, 2, 3, 3, 4) + b'{"step": 1')
    rewind(path, 3, lines(1, 2, 3), keep_later_lines=False)
    assert path.read_bytes() == lines(1, 2, 3, 3) and list(tmp_path.iterdir()) == [path]
    rewind(path, 0, None, keep_later_lines=True)
    assert (path.read_bytes(), (tmp_path / "metrics.jsonl.1").read_bytes()) == (b"", lines(1, 2, 3, 3))


def test_a_checkpoints_copy_replaces_another_runs_lines_and_they_are_kept(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(lines(1, 2, 3, loss=9.0))
    rewind(path, 2, lines(1, 2), keep_later_lines=False)
    assert (path.read_bytes(), (tmp_path / "metrics.jsonl.1").read_bytes()) == (lines(1, 2), lines(1, 2, 3, loss=9.0))
