import signal
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT
from torchtitan.distributed.launcher import launch

PRELUDE = """
import os, signal, sys, time
from torchtitan.distributed.launcher import end_with_launcher, report_failure
from torchtitan.errors import UserError
rank = int(os.environ["RANK"])
"""


@pytest.mark.parametrize(
    ("rank_1", "status", "message"),
    [
        ("report_failure(UserError('the cause'), 1); time.sleep(60)", 2, "error: the cause\n"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 139, "error: Rank 1 was killed by SIGSEGV.\n"),
        ("os._exit(7)", 7, "error: Rank 1 exited with status 7.\n"),
    ],
)
def test_only_the_first_failure_is_shown_and_all_ranks_end(capfd, monkeypatch, rank_1, status, message):
    monkeypatch.chdir(ROOT)
    script = f"if rank == 1: {rank_1}\ntime.sleep(1 + 999 * rank)\nsys.exit(report_failure(OSError('peer'), rank))"
    assert launch([sys.executable, "-c", PRELUDE + script], 3) == status
    assert capfd.readouterr().err == message


def test_ranks_end_when_the_launcher_is_killed():
    rank = PRELUDE + "end_with_launcher(); print('up', flush=True); time.sleep(999)"
    script = f"from torchtitan.distributed.launcher import launch; launch([{sys.executable!r}, '-c', {rank!r}], 2)"
    launcher = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE)
    assert b"up" in launcher.stdout.readline() and launcher.stdout.readline()
    launcher.send_signal(signal.SIGKILL)
    launcher.communicate(timeout=30)  # returns once no rank holds the pipe open
