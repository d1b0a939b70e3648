"""Reserves a loopback port for a server that another process will start."""

import socket


class ReservedPort(socket.socket):
    """A free port that the system gives to no one else until this socket is closed.

    A process takes seconds to start, and a port that was merely free before that may be taken by
    then. The server can still listen on this port, since this socket does not.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.bind(("127.0.0.1", 0))
        self.number: int = self.getsockname()[1]
        self.url = f"tcp://127.0.0.1:{self.number}"
