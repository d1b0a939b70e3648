"""WebDataset's `.cls` is a position among the outputs, so class 10 is not the third class."""

import pytest
import torch
import torchvision
import webdataset
from safetensors.torch import save_file

from classifiers.data.packing.write import pack_dataset
from tests.helpers import encode, photo


def shards(root, numbers):
    root.mkdir()
    for split in ("train", "val"):
        with webdataset.TarWriter(str(root / f"{split}-0.tar")) as writer:
            for n, number in enumerate(numbers, 1000 * (split == "val")):
                writer.write({"__key__": f"{n}", "jpg": encode(photo(seed=n)), "cls": number})
    return root


def always(answer, outputs):
    """The weights of a ResNet-18 that gives one answer."""
    network = torchvision.models.resnet18(num_classes=outputs)
    torch.nn.init.zeros_(network.fc.weight)
    network.fc.bias.data = torch.eye(outputs)[answer]
    return network.state_dict()


@pytest.mark.parametrize("numbers, packed", [(range(12), False), ([2, 10], False), ([10], True)])
def test_weights_without_names(run, tmp_path, numbers, packed):
    run.config, run.runs.data = "demo", shards(tmp_path / "shards", numbers)
    if packed:
        pack_dataset(str(run.runs.data), str(tmp_path / "pack"))
        run.runs.data = tmp_path / "pack"
    save_file(always(10, 12), weights := tmp_path / "start.safetensors")
    network = ["model.model.name=resnet18", "model.model.options=null"]
    run.train("--eval-only", *network, f"train.init_checkpoint={weights}")
    assert {row["prediction"] for row in run.predictions} == {"10"}
    assert run.scores["accuracy"] == pytest.approx(1 / len(numbers))


def test_published_weights(run, tmp_path, monkeypatch):
    weights = torchvision.models.ResNet18_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: always(207, 1000))
    run.config, run.runs.data = "demo", shards(tmp_path / "shards", [3, 207, 207, 999])
    network = ["model.model.name=resnet18", "model.model.options=null"]
    arguments = ["--eval-only", *network, "model.model.pretrained=true"]
    assert run.train(*arguments).scores["accuracy"] == 0.5
    run.runs.data = shards(tmp_path / "from one", [1, 1000])
    assert "class 1000" in run.refused(*arguments)


def test_a_checkpoint_keeps_the_order_of_its_names(run, tmp_path):
    run.runs.data = shards(tmp_path / "shards", [*range(12)] * 2)
    predictions = run.train("train.max_iter=2").predictions
    assert run.checkpoint()["class_names"] == sorted(map(str, range(12)))
    assert run.train("--eval-only", "--resume").predictions == predictions
