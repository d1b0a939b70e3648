import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import ListConfig

from classifiers.checkpoint import FORMAT_VERSION, read_checkpoint, write_checkpoint
from classifiers.utils.errors import UserError


def test_what_is_written_loads_with_weights_only(tmp_path):
    content = {
        "betas": ListConfig([0.9, 0.99]),
        "best": np.float32(0.5),
        "at": Path("x"),
        "torch": torch.__version__,
    }
    write_checkpoint(tmp_path / "a.pth", content)
    assert torch.load(tmp_path / "a.pth", weights_only=True) == {
        "format_version": FORMAT_VERSION,
        "betas": [0.9, 0.99],
        "best": 0.5,
        "at": "x",
        "torch": str(torch.__version__),
    }


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_checkpoint(tmp_path / "a.pth", {"model": {"w": torch.ones(3)}})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not write .*a\.pth: File too large"):
            write_checkpoint(tmp_path / "a.pth", {"model": {"w": torch.zeros(1 << 21)}})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["a.pth"]
    assert read_checkpoint(tmp_path / "a.pth")["model"]["w"].tolist() == [1, 1, 1]


def test_data_reaches_the_disk_before_the_name_does(tmp_path, monkeypatch):
    named_when_synced = []
    monkeypatch.setattr(
        os, "fsync", lambda _: named_when_synced.append((tmp_path / "a.pth").exists())
    )
    write_checkpoint(tmp_path / "a.pth", {})
    assert named_when_synced == [False, True]  # the file, and then its folder


@pytest.mark.parametrize(
    "save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_pickled_code_never_runs(tmp_path, save):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"model": Payload()}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="never loaded"):
        read_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused(tmp_path):
    torch.save({"format_version": FORMAT_VERSION + 1}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="later release"):
        read_checkpoint(tmp_path / "a.pth")
