"""Chooses the network interface over which gloo connects the ranks. GPU jobs use gloo too."""

import contextlib
import fcntl
import os
import socket
import struct
import sys
from urllib.parse import urlsplit

import torch.distributed as dist

_SIOCGIFADDR = 0x8915
_LOOPBACK = "127.0.0.1"


def choose_interface(store: dist.Store, url: str, rank: int, world_size: int) -> None:
    """Sets GLOO_SOCKET_IFNAME, if it is unset, to the interface that reaches machine 0.

    Every rank must call this. By default, gloo gives its peers the address that the host name
    resolves to, which on stock Ubuntu is the unreachable 127.0.1.1. For the same reason, machine 0
    may reach itself through loopback. It then uses the interface that reaches another machine.
    """
    host = os.environ.get("MASTER_ADDR") if url.startswith("env:") else urlsplit(url).hostname
    address = _address_towards(host or "")
    store.set(f"address/{rank}", address)
    if address == _LOOPBACK:
        peers = (store.get(f"address/{peer}").decode() for peer in range(world_size))
        address = _address_towards(next((peer for peer in peers if peer != _LOOPBACK), _LOOPBACK))
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (name := _interfaces().get(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def _address_towards(host: str) -> str:
    """Returns this machine's address on the route to `host`, or "" if there is no IPv4 route."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        if host:
            probe.connect((host, 1))  # sends nothing
            return probe.getsockname()[0]
    return ""


def _interfaces() -> dict[str, str]:
    """Maps each interface's first IPv4 address, which is the one that gloo uses, to its name."""
    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with contextlib.suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                names[socket.inet_ntoa(reply[20:24])] = name
    return names
