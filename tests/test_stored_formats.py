"""Files as format 1 defines them, built by hand. Every later release must open these unchanged."""

import json
import struct
import zlib

import torch

from classifiers import Predictor
from classifiers.data import ImageDataset
from classifiers.data.index.catalog import CatalogBuilder
from classifiers.modeling import SmallResNet
from tests.helpers import encode, photo, write

CONFIG = """# classifiers config, format 1
dataloader:
  image_size: 16
  train:
    _target_: classifiers.build_data_loader
    dataset:
      _target_: classifiers.data.ImageDataset
      root: somewhere
      transform: {_target_: classifiers.data.TrainTransform, size: '${....image_size}'}
    total_batch_size: 4
lr_multiplier:
  _target_: classifiers.solver.with_warmup
  epochs: ${train.epochs}
  scheduler: {_target_: fvcore.common.param_scheduler.ConstantParamScheduler, value: 1.0}
  warmup_epochs: 1
model:
  _target_: classifiers.ClassificationNet
  model: {_target_: classifiers.modeling.build_network, name: smallresnet, options: {width: 2}}
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  params: {_target_: classifiers.solver.parameter_groups, base_lr: '${..lr}'}
train: {max_iter: 4}
"""


def test_a_config_and_a_checkpoint(run, digits):
    run.config = write(run.folder / "config.yaml", CONFIG)
    net = SmallResNet(10, width=2)
    group = {"lr": 0.1, "momentum": 0, "params": list(range(17))}
    content = {
        "format_version": 1,
        "iteration": 1,
        "status": "running",
        "model": {f"model.{key}": weight for key, weight in net.state_dict().items()},
        "ema": None,
        "trainer": {
            "iteration": 1,
            "optimizer": {"state": {}, "param_groups": [group]},
            "grad_scaler": {},
            "unlogged": {"sums": {"total_loss": 4.0}, "count": 2, "lr": 0.1},
        },
        "class_names": list("0123456789"),
        "network": {
            "name": "smallresnet",
            "num_classes": 10,
            "image_size": 16,
            "options": {"width": 2},
        },
        "preprocessing": {
            "image_size": 16,
            "crop_ratio": 0.875,
            "interpolation": "bilinear",
            "squash": False,
            "mean": [0.5] * 3,
            "std": [0.5] * 3,
        },
        "seed": 0,
        "total_batch_size": 4,
        "dataset": {
            "root": "somewhere",
            "split": "train",
            "holdout": 0.0,
            "catalog": "",
            "fingerprint": "",
            "size": 160,
        },
        "config": CONFIG,
        "inherited": {},
    }
    torch.save(content, run.folder / "model_0000001.pth")
    assert len(Predictor(run.folder / "model_0000001.pth")(digits / "val")) == 40
    assert "at iteration 2" in run.train("--resume", "train.allow_changed_data=true").output


def test_a_pack(tmp_path):
    image = encode(photo())
    write(tmp_path / "train-000000.tar", bytes(512) + image)
    header = {
        "layout": "a pack",
        "base": "/photos",
        "classes": ["cat"],
        "fingerprint": "f",
        "warnings": [],
        "problems": {},
        "watched": {},
        "shard_folder": "",
        "shards": {"train-000000.tar": 512 + len(image)},
    }
    header |= {
        "names": 9,
        "bounds": 2,
        "labels": 1,
        "splits": 1,
        "draws": 1,
        "places": 3,
        "checksums": 1,
    }
    pieces = [b"classifiers index, format 1\n%s\n" % json.dumps(header).encode(), b"cat/a.jpg"]
    pieces += [struct.pack("<2q", 0, 9), bytes(4), bytes(1), bytes(4)]
    pieces += [struct.pack("<3q", 0, 512, len(image)), struct.pack("<I", zlib.crc32(image))]
    index = b"".join(piece + bytes(-len(piece) % 8) for piece in pieces)
    write(tmp_path / "classifiers.index", index + struct.pack("<I", zlib.crc32(index)))
    dataset = ImageDataset(tmp_path, "all")
    assert (dataset.path(0), dataset.read(0), dataset.classes) == (
        "/photos/cat/a.jpg",
        image,
        ["cat"],
    )


def test_the_hashes_that_checkpoints_record(tmp_path):
    """If these change, hold-outs move and earlier runs refuse to resume."""
    builder = CatalogBuilder("")
    builder.add(["cat/a.jpg"], "cat")
    write(tmp_path / "cat/a.jpg", b"123")
    hashes = (
        builder.build("").draws.tolist(),
        builder.build("").fingerprint,
        ImageDataset(tmp_path).fingerprint(),
    )
    assert hashes == ([352047642], "9cb34474c69fc27b", "49fea68f41934496")
