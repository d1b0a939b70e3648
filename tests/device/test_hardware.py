"""Machines made of a folder for the PCI bus and one for /dev. The ids are those of pci.ids."""

import pytest
import torch

from classifiers.device import hardware, runtime
from classifiers.device.hardware import unusable_hardware
from classifiers.engine.job import prepare_job, read_config
from classifiers.engine.launch.launcher import Rank
from classifiers.utils.errors import UserError

H100, H100_AUDIO, NVSWITCH = (
    (0x10DE, 0x2330, 0x030200),
    (0x10DE, 0x22BA, 0x040300),
    (0x10DE, 0x22A3, 0x068000),
)
MI300X, RX_7900 = (0x1002, 0x74A1, 0x120000), (0x1002, 0x744C, 0x030000)
ARC_A770, ARC_B580 = (0x8086, 0x56A0, 0x030000), (0x8086, 0xE20B, 0x030000)
LUNAR_LAKE, UHD_630 = (0x8086, 0x64A0, 0x030000), (0x8086, 0x3E92, 0x030000)
ASPEED, ES1000 = (0x1A03, 0x2000, 0x030000), (0x1002, 0x515E, 0x030000)
RAPHAEL, GT_710 = (0x1002, 0x164E, 0x030000), (0x10DE, 0x128B, 0x030000)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(*cards, build=None, found=0, driver=None):
        for slot, card in enumerate(cards):
            (folder := tmp_path / f"pci/0000:{slot:02x}:00.0").mkdir(parents=True)
            for name, value in zip(("vendor", "device", "class"), card):
                (folder / name).write_text(f"{value:#06x}\n")
        if driver:
            (tmp_path / driver).touch()
        monkeypatch.setattr(hardware, "_PCI", tmp_path / "pci")
        monkeypatch.setattr(hardware, "_DEV", tmp_path)
        monkeypatch.setattr(runtime, "count_devices", lambda kind: found)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name in ("cuda", "hip", "xpu"):
            monkeypatch.setattr(torch.version, name, "1" if name == build else None)

    return make


@pytest.mark.parametrize(
    "cards, state, expected",
    [
        ([], {}, []),
        ([UHD_630, ASPEED, ES1000, RAPHAEL, GT_710, H100_AUDIO, NVSWITCH], {}, []),
        ([H100] * 8 + [NVSWITCH], {}, ["8 NVIDIA GPUs", "install the CUDA build", "nvidiactl"]),
        ([H100], {"build": "cuda"}, ["1 NVIDIA GPU ", "install the NVIDIA driver"]),
        ([H100], {"build": "cuda", "driver": "nvidiactl"}, ["too old"]),
        ([H100, LUNAR_LAKE], {"build": "cuda", "found": 1}, []),
        ([MI300X, RX_7900], {"build": "cuda", "driver": "kfd"}, ["2 AMD GPUs", "the ROCm build"]),
        ([MI300X], {"build": "hip", "found": 1}, []),
        ([H100, RX_7900], {"build": "hip", "found": 1}, ["1 NVIDIA GPU", "built for ROCm"]),
        ([ARC_A770, ARC_B580, UHD_630], {}, ["2 Intel GPUs", "the XPU build"]),
        ([LUNAR_LAKE], {}, ["1 Intel GPU"]),
        ([ARC_A770], {"build": "xpu", "found": 1}, []),
    ],
)
def test_gpus_that_pytorch_cannot_use_are_named_with_the_fix(machine, cards, state, expected):
    machine(*cards, **state)
    messages = unusable_hardware()
    assert len(messages) == bool(expected)
    assert all(words in messages[0] for words in expected), messages


def test_a_variable_that_hides_the_gpus_is_named(machine, monkeypatch):
    machine(H100, build="cuda", driver="nvidiactl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in unusable_hardware()[0]


def test_training_warns_unless_the_cpu_was_asked_for(machine, run):
    machine(H100)
    output = run.train("train.max_iter=1", "train.device=auto").output
    assert "1 NVIDIA GPU that PyTorch" in output and "runs on the CPU" in output
    assert "NVIDIA" not in run.sibling("cpu").train("train.max_iter=1").output


@pytest.mark.parametrize("rank", [Rank(3, 8, 3, 8), Rank(1, 2, 0, 1)], ids=["GPUs", "machines"])
def test_several_processes_stop_unless_the_cpu_was_asked_for(machine, rank):
    def device(name):
        return prepare_job(read_config("demo", [f"train.device={name}"]), rank).device.kind

    machine()
    assert device("auto") == "cpu"
    machine(*[H100] * 8)
    assert device("cpu") == "cpu"
    with pytest.raises(UserError, match=r"8 NVIDIA GPUs.*install the CUDA build.*train.device=cpu"):
        device("auto")
