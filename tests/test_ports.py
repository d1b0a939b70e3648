import socket

import pytest
import torch.distributed as dist

from classifiers.utils.ports import ReservedPort


def test_a_reserved_port_is_in_use_but_rank_0_can_listen_on_it():
    with ReservedPort() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port.number))
        server = dist.TCPStore("127.0.0.1", port.number, is_master=True)
        dist.TCPStore("127.0.0.1", port.number).set("key", "value")
        assert server.get("key") == b"value"
