"""A small member of many families goes through all that a user does with a network."""

import onnxruntime
import pytest
import torch
import yaml

from classifiers import Predictor
from classifiers.deploy.export import export
from classifiers.modeling import build_network
from classifiers.modeling.weights import head_names
from tests.helpers import write_hf_model
from tests.marks import slow_except

# The smallest image that each takes, and options that shrink it.
FAMILIES = {
    "resnet18": (32, ""),
    "squeezenet1_1": (48, ""),
    "mobilenet_v3_small": (32, ""),
    "shufflenet_v2_x0_5": (32, ""),
    "regnet_y_400mf": (32, ""),
    "efficientnet_b0": (32, ""),
    "googlenet": (64, "{aux_logits:true}"),
    "timm/test_vit": (32, ""),
    "timm/test_convnext": (32, ""),
    "timm/test_efficientnet": (32, ""),
    "timm/test_nfnet": (32, ""),
    "timm/test_byobnet": (32, ""),
    "timm/test_mambaout": (32, ""),
    "timm/deit_tiny_distilled_patch16_224": (32, "{depth:1}"),
    "timm/swin_tiny_patch4_window7_224": (64, "{embed_dim:24,depths:[1,1,1,1]}"),
    "timm/eva02_tiny_patch14_224": (28, "{depth:1}"),
    "timm/mixer_s32_224": (64, ""),
    "timm/levit_128s": (64, "{depth:[1,1,1]}"),
    "timm/mobilevit_xxs": (64, ""),
    "hf/dinov2": (48, ""),
    "hf/resnet": (32, ""),
}
LARGE = {
    "hf/vit": (48, "{num_hidden_layers:1}"),
    "hf/convnext": (32, ""),
    "convnext_tiny": (32, ""),
    "vit_b_32": (64, ""),
    "timm/inception_v3": (299, "{aux_logits:true}"),
    "timm/xcit_nano_12_p16_224": (32, "{depth:1}"),
    "timm/beit_base_patch16_224": (32, "{depth:1}"),
}

# The rest are left to `make test-slow`.
IN_CI = ["squeezenet1_1", "mobilenet_v3_small", "googlenet", "timm/test_vit", "timm/test_convnext"]
IN_CI += ["timm/test_nfnet", "timm/deit_tiny_distilled_patch16_224", "hf/dinov2"]


def fine_tune(run, tmp_path, name, size, options):
    """From a file for 7 classes to the 10 digits, training only the head."""
    if name.startswith("hf/"):
        name = write_hf_model(tmp_path / "hf", name.removeprefix("hf/"))
    torch.manual_seed(0)
    start = build_network(name, False, 7, size, options=yaml.safe_load(options.replace(":", ": ")))
    with torch.no_grad():
        start(torch.randn(4, 3, size, size))  # gives BatchNorm statistics
    torch.save(start.state_dict(), tmp_path / "start.pth")
    run.config = "finetune"
    run.train(
        *(f"model.model.name={name}", f"model.model.options={options or 'null'}"),
        *("model.model.pretrained=false", f"train.init_checkpoint={tmp_path}/start.pth"),
        *(f"dataloader.image_size={size}", "dataloader.train.total_batch_size=4"),
        *("model.freeze_backbone=true", "train.max_iter=2", "train.seed=0"),
    )
    return start.state_dict(), Predictor(run.folder / "model_final.pth", device="cpu")


def check(run, digits, start, predictor, size):
    model = predictor.model
    heads = tuple(f"{name}." for name in head_names(model))
    for key, weight in model.state_dict().items():
        if key.startswith(heads):
            assert len(weight) == 10, key
        else:
            assert torch.equal(weight, start[key.removeprefix("model.")]), key
    trained = run.checkpoint()["trainer"]["optimizer"]["state"].values()
    assert trained and all(len(state["exp_avg"]) == 10 for state in trained)

    rows = predictor(digits / "val/0")
    assert [row.confidence for row in rows] == pytest.approx(
        [float(row["confidence"]) for row in run.predictions[: len(rows)]], abs=1e-4
    )
    images = torch.randint(256, (3, 3, size, size), dtype=torch.uint8)
    with torch.no_grad():
        features, logits = model.features(images), model.logits(images)
    head = model.get_submodule(head_names(model)[0])
    assert features.shape == (3, head.weight.shape[1]) and logits.shape == (3, 10)
    if len(heads) == 1 and isinstance(head, torch.nn.Linear):
        torch.testing.assert_close(head(features), logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "timm/test_vit", "hf/dinov2"])
def test_a_family_from_head_to_prediction(run, digits, tmp_path, name):
    check(run, digits, *fine_tune(run, tmp_path, name, *FAMILIES[name]), FAMILIES[name][0])


@pytest.mark.families
@pytest.mark.parametrize("name", slow_except([*FAMILIES, *LARGE], *IN_CI))
def test_a_family_exports(run, digits, tmp_path, name):
    size, options = (FAMILIES | LARGE)[name]
    start, predictor = fine_tune(run, tmp_path, name, size, options)
    check(run, digits, start, predictor, size)
    export(predictor.restored, tmp_path / "model.onnx")
    images = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"images": images.numpy()}
    )
    expected = predictor.model.logits(images).detach().numpy()
    assert abs(logits - expected).max() <= 1e-3 * max(abs(expected).max(), 1)
    for file in [*tmp_path.rglob("*.pth"), tmp_path / "model.onnx"]:
        file.unlink()
