import os
import sys

import pytest
import torch.distributed as dist

from classifiers.device import CPU, network
from classifiers.device.distributed import join_job
from classifiers.utils.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere gloo chooses")


@pytest.mark.parametrize(
    "url, given, expected",
    [
        ("tcp://127.0.1.1:1", "", "lo"),
        ("env://", "", "lo"),
        ("tcp://127.0.0.1:1", "ib0", "ib0"),
        ("file:///shared/meeting", "", ""),
    ],
)
def test_the_interface_follows_the_route_unless_the_user_names_one(
    monkeypatch, url, given, expected
):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", given)
    network.choose_interface(dist.HashStore(), url, 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_a_wrong_interface_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(dist.distributed_c10d._world, "group_count", 0)  # a failure advances it
    with pytest.raises(UserError, match=r"set GLOO_SOCKET_IFNAME .* absent0 here"):
        join_job(CPU, f"file://{tmp_path}/meeting", 0, 1, 1)
