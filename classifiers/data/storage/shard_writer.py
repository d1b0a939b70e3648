"""Writing tar shards in WebDataset's layout."""

import io
import os
import tarfile
from pathlib import Path
from typing import IO

from classifiers.data.storage.pack import OWNER


class ShardWriter:
    """Writes tar files member by member, so that the offset of each image is known."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.sizes: dict[str, int] = {}
        self._file: IO[bytes] = io.BytesIO()
        self._split = self._name = ""

    def begin_sample(self, split: str) -> None:
        if split != self._split or self._file.tell() >= self.limit:
            self.close()
            number = sum(name.startswith(f"{split}-") for name in self.sizes)
            self._split, self._name = split, f"{split}-{number:06d}.tar"
            self._file = open(self.folder / self._name, "wb")  # noqa: SIM115

    def add(self, name: str, data: bytes) -> tuple[int, int, int]:
        """Returns the shard's number, and the offset and size of the data."""
        member = tarfile.TarInfo(name)
        member.size, member.uname = len(data), OWNER
        self._file.write(member.tobuf())
        offset = self._file.tell()
        self._file.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
        return len(self.sizes), offset, len(data)

    def close(self) -> None:
        if self._name and not self._file.closed:
            with self._file as file:
                file.write(bytes(2 * tarfile.BLOCKSIZE))
                file.flush()
                os.fsync(file.fileno())
                self.sizes[self._name] = file.tell()
