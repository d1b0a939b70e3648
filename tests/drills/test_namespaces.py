"""Two machines, as network namespaces joined by a cable, each with stock Ubuntu's /etc/hosts."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import write

pytestmark = pytest.mark.drill

EXEC = "import os, sys; del os.environ['GLOO_SOCKET_IFNAME']; os.execvp(sys.argv[1], sys.argv[1:])"
BECOME = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture
def machines(tmp_path):
    """For node0 and node1, the arguments that make Python start again on that machine."""
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    spaces = [f"classifiers-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for space in spaces:
                ip(f"netns add {space}")
                stack.callback(ip, f"netns delete {space}")
            ip(f"-n {spaces[0]} link add cable0 type veth peer name cable1 netns {spaces[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode()}")
        launchers = []
        for own, space in enumerate(spaces):
            ip(f"-n {space} address add 192.0.2.{own + 1}/24 dev cable{own}")
            ip(f"-n {space} link set cable{own} up")
            ip(f"-n {space} link set lo up")
            names = f"127.0.0.1 localhost\n127.0.1.1 node{own}\n192.0.2.{2 - own} node{1 - own}\n"
            hosts = write(tmp_path / f"hosts{own}", names)
            enter = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount"]
            become = ["sh", "-c", BECOME, "sh", f"node{own}", hosts]
            launchers.append(["-c", EXEC, *enter, *become, sys.executable])
        yield launchers


@pytest.mark.parametrize("with_torchrun", [False, True], ids=["ours", "torchrun"])
def test_machines_whose_names_map_to_loopback_train_together(machines, run, with_torchrun):
    processes = []
    for rank, launcher in enumerate(machines):
        flags = ["--num-machines=2", f"--machine-rank={rank}", "--dist-url=tcp://node0:29500"]
        if with_torchrun:
            place = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=node0"]
            launcher, flags = [*launcher, "-m", "torch.distributed.run", *place], []
        processes.append(run.start(*flags, "train.max_iter=2", launcher=launcher))
    for process in processes:
        result = process.wait(120)
        assert result.code == 0, result.output
    assert "2 CPU processes" in processes[0].output and run.checkpoint()["iteration"] == 1
