"""Two network namespaces, connected only to each other, act as two machines with addresses and names of their own."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, as_flags, read_metrics

pytestmark = pytest.mark.full

ADDRESSES = {"node0": "192.0.2.1", "node1": "192.0.2.2"}  # reserved for documentation
LINK = "link0"
# In namespaces of its own, so that the machine's name and /etc/hosts stay as they are.
BECOME_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && exec "${@:3}"'


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass
class Host:
    name: str
    namespace: str
    folder: Path

    def start(self, line, own_address=None):
        known = {"localhost": "127.0.0.1", **ADDRESSES, self.name: own_address or ADDRESSES[self.name]}
        hosts = self.folder / f"{self.name}.hosts"
        hosts.write_text("".join(f"{address} {name}\n" for name, address in known.items()))
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "bash", "-c", BECOME_HOST, "-"]
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with (self.folder / f"{self.name}.log").open("w") as log:
            return subprocess.Popen(
                [*enter, self.name, hosts, *line], cwd=ROOT, env=environment, stdout=log, stderr=log
            )

    @property
    def output(self):
        return (self.folder / f"{self.name}.log").read_text()

    def set_link(self, state):
        ip("-n", self.namespace, "link", "set", LINK, state)

    def remove(self):
        """Only this test has started processes in the namespace. The link goes with it."""
        for process in ip("netns", "pids", self.namespace).split():
            with suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)
        ip("netns", "delete", self.namespace)


@pytest.fixture
def hosts(tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    first, second = pair = [Host(name, f"torchtitan-{os.getpid()}-{name}", tmp_path) for name in ADDRESSES]
    with ExitStack() as undo:
        try:
            for host in pair:
                ip("netns", "add", host.namespace)
                undo.callback(host.remove)
            ip("-n", first.namespace, "link", "add", LINK, "type", "veth", "peer", LINK, "netns", second.namespace)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.strip()}")
        if first.start(["true"]).wait():
            pytest.skip(f"a namespace cannot have a host name of its own here: {first.output.strip()}")
        for host in pair:
            ip("-n", host.namespace, "address", "add", f"{ADDRESSES[host.name]}/24", "dev", LINK)
            ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
        yield pair


def torchrun(values, restarts):
    options = f"--nnodes 2 --max_restarts {restarts} --rdzv_backend c10d --rdzv_endpoint node0:29500 --rdzv_id job"
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options.split(),
        "-m",
        "torchtitan.train",
        *as_flags(values),
    ]


def wait_until(is_done, hosts):
    deadline = time.monotonic() + 300
    while not is_done():
        assert time.monotonic() < deadline, "\n".join(host.output for host in hosts)
        time.sleep(0.02)


def test_two_hosts_lose_their_link_and_resume_to_the_uninterrupted_run(jobs, hosts):
    changes = {"training.local_batch_size": 12, "training.steps": 40, "checkpoint.enable": True}
    timeouts = {"comm.train_timeout_seconds": 10, "comm.file_timeout_seconds": 20}
    values = jobs.values(changes | timeouts | {"checkpoint.interval": 5})
    dump = values["job.dump_folder"]

    agents = [host.start(torchrun(values, restarts=3)) for host in hosts]
    wait_until(lambda: (dump / "checkpoint/step-10").exists(), hosts)
    hosts[1].set_link("down")
    wait_until(lambda: any("did not answer within" in host.output for host in hosts), hosts)
    assert len(read_metrics(dump)) < 40
    hosts[1].set_link("up")
    wait_until(lambda: None not in [agent.poll() for agent in agents], hosts)

    assert [agent.returncode for agent in agents] == [0, 0], "\n".join(host.output for host in hosts)
    assert "Resumed from" in (dump / "train.log").read_text()
    assert [line["loss"] for line in read_metrics(dump)] == jobs.run(changes, ranks=2).column("loss")


def test_a_host_whose_name_resolves_to_loopback_is_named(jobs, hosts):
    line = torchrun(jobs.values({"training.local_batch_size": 12}), restarts=0)
    agents = [hosts[0].start(line), hosts[1].start(line, own_address="127.0.1.1")]
    wait_until(lambda: None not in [agent.poll() for agent in agents], hosts)
    assert all(agent.returncode for agent in agents)
    assert all("node1 resolves to 127.0.1.1" in host.output for host in hosts)
