"""Noticing that a file or folder has changed, without reading it."""

import os


def stamp(path: str) -> list[int]:
    """The time of change, the size and the inode, or zeros if `path` does not exist.

    It changes when a file is written or replaced, and when a folder gains or loses an entry.
    """
    try:
        status = os.stat(path)
    except OSError:
        return [0, 0, 0]
    return [max(status.st_mtime_ns, status.st_ctime_ns), status.st_size, status.st_ino]
