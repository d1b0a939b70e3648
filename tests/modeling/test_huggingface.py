"""Hugging Face's networks, against transformers' own models, processors and pipeline."""

import json
import logging
import os
import shutil
import subprocess
import sys

import huggingface_hub
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

from classifiers import Predictor
from classifiers.data.images.picture import open_picture
from classifiers.data.preprocessing import eval_transform
from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.gradient_checkpointing import checkpoint_gradients
from classifiers.modeling.networks import pretrained_classes
from classifiers.modeling.providers import provider_named, provider_of
from classifiers.utils.errors import UserError
from classifiers.utils.sizes import shape_of
from tests.helpers import (
    HF_SETTINGS,
    encode,
    photo,
    published_preprocessing,
    succeeds,
    write,
    write_hf_model,
)

Auto = transformers.AutoModelForImageClassification
SHORT = ("train.max_iter=2", "dataloader.train.total_batch_size=4", "train.seed=0")


@pytest.fixture(autouse=True)
def asked(request, monkeypatch, tmp_path):
    """The files that the hub was asked for. It is out of reach, and the cache is empty."""
    files = []

    def download(repo, file, **_):
        files.append(file)
        raise LocalEntryNotFoundError("No connection")

    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    return files


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def prepared(name, file):
    """The network's input for an image, as `predict` makes it."""
    known = provider_named(name).preprocessing(name, True)
    pixels = torch.empty(3, *shape_of(known.image_size), dtype=torch.uint8)
    eval_transform(known).draw(open_picture(file.read_bytes()), 0, pixels.numpy())
    return ClassificationNet(torch.nn.Identity(), known.mean, known.std).normalize(pixels[None])


@pytest.mark.parametrize("family", HF_SETTINGS)
def test_the_logits_are_transformers_own_at_any_size(family, tmp_path):
    ours = ClassificationNet(build_network(write_hf_model(tmp_path, family), True)).eval()
    theirs = Auto.from_pretrained(tmp_path)
    for shape in ((32, 32), (16, 64), (48, 48)):
        images = torch.randn(2, 3, *shape)
        more = {"interpolate_pos_encoding": True} if family == "vit" else {}
        logits = theirs(images, **more).logits
        torch.testing.assert_close(ours.logits(images), logits)
        head = ours.model.get_submodule(*ours.head_names)
        torch.testing.assert_close(head(ours.features(images)), logits)


def test_a_bare_backbone_gets_a_head_on_its_class_token_and_mean_patch(tmp_path, capfd):
    backbone = transformers.Dinov2Model(transformers.Dinov2Config(**HF_SETTINGS["dinov2"])).eval()
    backbone.half().save_pretrained(tmp_path)
    capfd.readouterr()
    level = logging.getLogger("transformers").level
    model = ClassificationNet(build_network(f"hf/{tmp_path}", True, 3)).eval()
    assert capfd.readouterr().err == ""
    assert logging.getLogger("transformers").level == level
    assert transformers.logging.set_tqdm_hook(None) is None
    tokens = backbone.float()(images := torch.randn(2, 3, 32, 32)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(model.features(images), expected)
    assert model.logits(images).shape == (2, 3)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("Bit", dict(size={"shortest_edge": 40}, crop_size=32)),
        ("Bit", dict(size={"shortest_edge": 24}, crop_size=24, do_normalize=False)),
        ("ViT", dict(size={"height": 32, "width": 48})),
        ("ViT", dict(size=32, do_rescale=False, image_mean=[120, 110, 100], image_std=[60] * 3)),
        ("Levit", dict(size={"shortest_edge": 56}, crop_size=56)),
        ("Donut", dict(size={"height": 48, "width": 36})),
        ("DeiT", dict(size=40, crop_size=32)),
        ("ConvNext", dict(size=32, crop_pct=0.8)),
        ("ConvNext", dict(size=384)),
        ("PoolFormer", dict(size=32, crop_size=32, crop_pct=0.8)),
        ("EfficientNet", dict(size=32, resample=2, rescale_offset=True, rescale_factor=1 / 127.5)),
    ],
)
def test_preprocessing_is_the_processors(kind, settings, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    file = write(tmp_path / "a.png", encode(image := photo(120, 80), "PNG"))
    theirs = processor(image, return_tensors="pt").pixel_values
    ours = prepared(f"hf/{tmp_path}", file)
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().mean() < 0.02 * theirs.std()


def test_a_folder_without_a_processor_has_only_its_size(tmp_path):
    name = write_hf_model(tmp_path, has_processor=False)
    assert published_preprocessing(name, True) == {"image_size": 32}


def test_mobilevit_is_given_bgr(tmp_path):
    small = dict(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, initializer_range=0.5)
    name = write_hf_model(tmp_path, "mobilevit", **small)
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)
    images = torch.randn(2, 3, 64, 64)
    theirs = Auto.from_pretrained(tmp_path)(images.flip(1)).logits
    assert torch.equal(build_network(name, True).eval()(images).logits, theirs)


@pytest.mark.parametrize("family, blocks", [("dinov2", 2), ("vit", 2), ("resnet", 3)])
def test_layer_groups_are_the_embeddings_each_block_and_the_head(family, blocks, tmp_path):
    name = write_hf_model(tmp_path, family)
    with torch.device("meta"):
        network = build_network(name)
    depths = provider_of(network).layer_groups(network)
    assert list(depths.values()) == sorted(depths.values())
    assert set(depths.values()) == set(range(blocks + 2))
    for key, depth in depths.items():
        assert (depth == 0) == ("embed" in key)
        assert (depth == blocks + 1) == key.startswith("classifier")


@pytest.mark.parametrize("family", HF_SETTINGS)
def test_gradient_checkpointing_saves_less_and_gives_every_gradient(family, tmp_path):
    name, batch = write_hf_model(tmp_path, family), (torch.randn(2, 3, 32, 32), torch.arange(2))
    plain, lean = (ClassificationNet(build_network(name, True)) for _ in range(2))
    checkpoint_gradients(lean)
    counts = []
    for model in (plain, lean):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            loss = model(batch)
        loss.backward()
        counts.append(len(saved))
    assert counts[1] < counts[0]
    for one, other in zip(plain.parameters(), lean.parameters()):
        assert one.grad is not None
        torch.testing.assert_close(one.grad, other.grad)
    torch.testing.assert_close(plain.state_dict(), lean.state_dict())


def test_a_model_that_was_saved_with_a_teacher_keeps_both_heads(tmp_path):
    config = transformers.DeiTConfig(image_size=32, **HF_SETTINGS["vit"])
    theirs = transformers.DeiTForImageClassificationWithTeacher(config).eval()
    theirs.save_pretrained(tmp_path)
    images = torch.randn(2, 3, 32, 32)
    ours = build_network(f"hf/{tmp_path}", True).eval()
    torch.testing.assert_close(ours(images).logits, theirs(images).logits)


def test_options_override_the_config(tmp_path):
    name = write_hf_model(tmp_path)
    assert (
        len(build_network(name, True, options={"num_hidden_layers": 1}).dinov2.encoder.layer) == 1
    )
    for options, message in [
        ({"num_hidden_layers": 3}, "do not fit the model"),
        ({"hidden_sise": 8}, "Did you mean hidden_size"),
        ({"hidden_size": "wide"}, "does not take"),
        ({"attn_implementation": "someone/kernel"}, "has no option"),
    ]:
        with pytest.raises(UserError, match=message):
            build_network(name, True, options=options)


def test_a_checkpoint_needs_neither_the_folder_nor_the_hub(run, digits, tmp_path, asked):
    name = f"model.model.name={write_hf_model(tmp_path / 'hf')}"
    run.config = "finetune"
    run.train(name, *SHORT, "dataloader.image_size=[32,48]")
    shutil.rmtree(tmp_path / "hf")
    file, scores = run.folder / "model_final.pth", run.scores
    assert run.checkpoint()["format_version"] == 3

    predictor = Predictor(file, device="cpu")
    rows = predictor(digits / "val/0")
    assert [row.confidence for row in rows] == pytest.approx(
        [float(row["confidence"]) for row in run.predictions[: len(rows)]], abs=1e-4
    )
    scored = run.sibling("scored").train("--eval-only", f"train.init_checkpoint={file}")
    assert scored.scores["accuracy"] == scores["accuracy"]
    second = run.sibling("second").train(name, *SHORT, f"train.init_checkpoint={file}")
    assert second.checkpoint()["network"] == run.checkpoint()["network"]
    run.train("--resume", name, *SHORT, "dataloader.image_size=[32,48]", "train.max_iter=3")
    assert run.checkpoint()["iteration"] > second.checkpoint()["iteration"]
    assert not asked


@pytest.mark.families
def test_a_checkpoint_exports_without_the_folder(run, tmp_path, asked):
    run.config = "finetune"
    name = write_hf_model(tmp_path / "hf")
    run.train(f"model.model.name={name}", *SHORT, "dataloader.image_size=[32,48]")
    shutil.rmtree(tmp_path / "hf")
    file, images = run.folder / "model_final.pth", torch.randint(256, (3, 3, 32, 48)).byte()
    expected = Predictor(file, device="cpu").model.logits(images).detach()
    for suffix in ("onnx", "pt2"):
        succeeds("export", file, "--output", tmp_path / f"model.{suffix}")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-3, rtol=1e-3)
    program = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(program(images), expected, atol=1e-4, rtol=1e-4)
    assert not asked


def test_settings_name_no_code_kernel_or_file(tmp_path, asked):
    name = write_hf_model(tmp_path)
    write(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    foreign = {
        "auto_map": {"AutoConfig": "own.Own", "AutoModelForImageClassification": "own.Own"},
        "attn_implementation": "someone/kernel",
        "_attn_implementation": "someone/kernel",
        "backbone": "someone/backbone",
        "transformers_weights": "other.safetensors",
        "quantization_config": {"quant_method": "bitsandbytes"},
    }
    edit_config(tmp_path, **foreign)
    stored = provider_named(name).architecture(name)
    assert stored.keys().isdisjoint(foreign)
    for network in (
        build_network(name, True),
        build_network("hf/a/b", architecture=stored | foreign),
    ):
        assert network.config.to_dict().keys().isdisjoint(foreign)
        assert network.config._attn_implementation == "sdpa"
    with pytest.raises(UserError, match="timm/"):
        build_network("hf/a/b", architecture={"model_type": "timm_wrapper"})
    assert not asked and not (tmp_path / "ran").exists()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_gives_only_tensors(tmp_path):
    name = write_hf_model(tmp_path, "resnet")
    weights = Auto.from_pretrained(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(build_network(name, True).state_dict(), weights)
    torch.save({"a": MakesFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Could not read the weights"):
        build_network(name, True)
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_named(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    transformers.BertConfig().save_pretrained(tmp_path / "text")
    transformers.ViTConfig().save_pretrained(tmp_path / "bare")
    write(tmp_path / "broken/config.json", "{")
    for name, message in [
        ("facebook/dinov2-small", "write hf/facebook/dinov2-small"),
        ("hf/facebook/dinov2-small", "could not be downloaded.*No connection"),
        ("hf/", "neither a folder nor"),
        (f"hf/{tmp_path}/absent", "neither a folder nor"),
        (f"hf/{tmp_path}/empty", "has no config.json"),
        (f"hf/{tmp_path}/broken", "Could not read"),
        (f"hf/{tmp_path}/text", "of the type 'bert'"),
        (f"hf/{tmp_path}/bare", "has no model.safetensors"),
    ]:
        with pytest.raises(UserError, match=message):
            build_network(name, True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"transformers is not installed.*hf"):
        published_preprocessing("hf/facebook/dinov2-small", True)


@pytest.mark.families
def test_other_networks_do_not_import_transformers():
    script = (
        "import sys; from classifiers.modeling import *; "
        "ClassificationNet(build_network('resnet18')).head_names; "
        "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_the_logits_are_those_of_the_pipeline(repo, tmp_path, monkeypatch):
    name, image = f"hf/{repo}", photo(384, 256)
    network = build_network(name, True).eval()
    pipeline = transformers.pipeline("image-classification", repo, device="cpu")
    if "dinov2" in repo:  # it has no head
        pipeline.model.classifier = network.classifier
    else:
        assert pretrained_classes(name, True)[0] == "n01440764"
    inputs = pipeline.preprocess(image)
    theirs = pipeline.forward(inputs).logits
    with torch.no_grad():
        torch.testing.assert_close(network(inputs["pixel_values"]).logits, theirs)
    ours = prepared(name, write(tmp_path / "a.png", encode(image, "PNG")))
    levels = (ours - inputs["pixel_values"]).abs() * 255 * max(pipeline.image_processor.image_std)
    assert levels.max() < 2.5 and levels.mean() < 0.5  # resizing may round another way

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # all is in the cache by now
    build_network(name, True)
