"""Pretrained weights from a hub on loopback: its cache, its refusals, and hostile files on it."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import transformers

from classifiers.modeling import build_network
from classifiers.modeling.networks import pretrained_classes
from classifiers.modeling.providers import provider_named
from classifiers.utils.errors import UserError
from tests.helpers import published_preprocessing, write, write_hf_model
from tests.modeling.mock_hub import mock_hub  # noqa: F401

pytestmark = pytest.mark.usefixtures("mock_hub")
NAME, TIMM_NAME = "hf/someone/model", "timm/test_resnet.r160_in1k"
MEAN = [0.25, 0.5, 0.75]


@pytest.fixture
def hub(request):
    return request.getfixturevalue("mock_hub")


@pytest.fixture
def folder(hub, tmp_path):
    """The repository of `NAME`."""
    folder = hub.repositories["someone/model"] = tmp_path / "repository"
    write_hf_model(folder, "vit")
    transformers.ViTImageProcessor(size=32, image_mean=MEAN).save_pretrained(folder)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def store_weights(folder, weights, suffix, shards):
    whole = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}[suffix]
    names = [f"part-{n}.{suffix}" for n in range(shards)] if shards > 1 else [whole]
    weight_map = {key: names[n % shards] for n, key in enumerate(weights)}
    save = torch.save if suffix == "bin" else safetensors.torch.save_file
    for name in names:
        save({key: weights[key] for key in weights if weight_map[key] == name}, folder / name)
    if shards > 1:
        write(folder / f"{whole}.index.json", json.dumps({"weight_map": weight_map}))


def take_weights(folder):
    """Removes the weights. Returns them as stored, and as transformers loads them."""
    loaded = transformers.AutoModelForImageClassification.from_pretrained(folder).state_dict()
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    return stored, loaded


def hf_download(hub, repository="someone/model", lists_files=True, **options):
    """Fills a cache as `hf download` does, and copies it here as if from another machine.

    Args:
        lists_files: earlier versions of the hub's client stored no list of a repository's files.
    """
    cache = huggingface_hub.constants.HF_HUB_CACHE
    elsewhere = f"{cache}_elsewhere"
    huggingface_hub.snapshot_download(repository, endpoint=hub.url, cache_dir=elsewhere, **options)
    left_out = None if lists_files else shutil.ignore_patterns("trees")
    shutil.copytree(elsewhere, cache, symlinks=True, ignore=left_out, dirs_exist_ok=True)
    hub.requests.clear()


@pytest.mark.parametrize("cache", ["empty", "hf download", "hf download, with no list of files"])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("shards", [1, 3])
def test_cached_weights_of_any_form_are_used_without_the_hub(cache, suffix, shards, hub, folder):
    stored, expected = take_weights(folder)
    store_weights(folder, stored, suffix, shards)
    if cache == "empty":
        published_preprocessing(NAME, True)
        build_network(NAME, True)
        hub.requests.clear()
    elif cache == "hf download":
        hf_download(hub)
    else:
        hf_download(hub, lists_files=False)
    torch.testing.assert_close(build_network(NAME, True).state_dict(), expected, atol=0, rtol=0)
    assert published_preprocessing(NAME, True)["mean"] == MEAN
    assert hub.requests == []


def test_a_complete_set_of_weights_is_preferred_to_an_index_without_its_shards(hub, folder):
    stored, expected = take_weights(folder)
    store_weights(folder, stored, "safetensors", 2)
    store_weights(folder, stored, "bin", 1)
    hf_download(hub, ignore_patterns="*.safetensors")
    torch.testing.assert_close(build_network(NAME, True).state_dict(), expected)
    assert hub.requests == []


def test_only_the_shards_that_the_cache_lacks_are_downloaded(hub, folder):
    stored, expected = take_weights(folder)
    store_weights(folder, stored, "bin", 3)
    hf_download(hub, ignore_patterns="part-1.bin")
    torch.testing.assert_close(build_network(NAME, True).state_dict(), expected)
    assert {path.rpartition("/")[2] for path in hub.requests} == {"part-1.bin"}


def test_a_mirrors_plain_404_leads_to_the_next_form_of_weights(hub, folder):
    stored, expected = take_weights(folder)
    store_weights(folder, stored, "bin", 1)
    hub.is_mirror = True
    torch.testing.assert_close(build_network(NAME, True).state_dict(), expected)


def test_a_missing_shard_is_named(folder):
    store_weights(folder, take_weights(folder)[0], "safetensors", 3)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks part-1\.safetensors"):
        build_network(f"hf/{folder}", True)


def test_a_cached_model_that_has_no_processor_needs_no_hub(hub, folder):
    (folder / "preprocessor_config.json").unlink()
    hf_download(hub)
    assert published_preprocessing(NAME, True) == {"image_size": 32}
    assert hub.requests == []


def test_a_processor_inside_the_combined_file_needs_no_hub(hub, folder):
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    write(folder / "processor_config.json", json.dumps({"image_processor": settings}))
    hf_download(hub, lists_files=False)
    assert published_preprocessing(NAME, True)["mean"] == MEAN
    assert hub.requests == []


def test_a_processor_that_was_not_downloaded_is_not_taken_for_absent(hub, folder, monkeypatch):
    hf_download(hub, ignore_patterns="preprocessor_config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)HF_HUB_OFFLINE.*model.model.name=hf/.*snapshots"):
        published_preprocessing(NAME, True)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_timms_cached_weights_are_used_without_the_hub(suffix, hub, tmp_path):
    folder = hub.repositories[TIMM_NAME] = tmp_path / "repository"
    folder.mkdir()
    published = timm.create_model("test_resnet").state_dict()
    store_weights(folder, published, suffix, 1)
    hf_download(hub, TIMM_NAME)
    torch.testing.assert_close(build_network(TIMM_NAME, True).state_dict(), published)
    resized = build_network(TIMM_NAME, True, num_classes=3)
    assert resized.fc.out_features == 3
    assert torch.equal(resized.conv1[0].weight, published["conv1.0.weight"])
    assert hub.requests == []


@pytest.mark.parametrize("name", [NAME, TIMM_NAME])
@pytest.mark.parametrize(
    "status, code, message, advice",
    [
        (401, "GatedRepo", "Access is restricted. Please log in.", "Ask for access"),
        (403, "GatedRepo", "You are not in the authorized list.", "Ask for access"),
        (401, "RepoNotFound", "Invalid username or password.", "is private"),
        (401, "", "Invalid credentials in Authorization header", "has expired"),
        (403, "", "Please enable access to public gated repositories", "has expired"),
    ],
)
def test_a_refusal_keeps_the_hubs_words_and_says_how_to_log_in(
    name, status, code, message, advice, hub
):
    hub.refusal = status, {"X-Error-Code": code, "X-Error-Message": message}
    with pytest.raises(UserError, match=f"(?s){message}.*{advice}.*hf auth login.*HF_TOKEN"):
        build_network(name, True)


def hostile_values(marker):
    call = {"_target_": "os.mkdir", "path": str(marker)}
    return [call, [call], "${oc.env:HOME}", ["${oc.env:HOME}"], {"height": "${oc.env:HOME}"}, "???"]


@pytest.mark.parametrize("family", ["vit", "clip", "resnet"])
def test_no_setting_in_config_json_puts_a_call_or_an_interpolation_in_our_config(family, tmp_path):
    settings = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    name, refused = f"hf/{tmp_path}", 0
    for value in hostile_values(tmp_path / "marker"):
        changes = [{key: value} for key in [*settings, "num_labels", "_target_"]]
        changes += [{"vision_config": {key: value}} for key in settings.get("vision_config", ())]
        for change in changes:
            write(tmp_path / "config.json", json.dumps(settings | {"id2label": None} | change))
            try:
                architecture = json.dumps(provider_named(name).architecture(name))
            except UserError:
                refused += 1
            else:
                assert not any(text in architecture for text in ("_target_", "${", "???")), change
    assert refused


def test_labels_of_any_type_give_no_traceback(folder):
    for value in hostile_values("marker"):
        edit(folder / "config.json", id2label={"0": value})
        assert pretrained_classes(f"hf/{folder}", True) is None


def test_no_setting_of_a_processor_puts_text_in_our_config(folder, tmp_path):
    file, name = folder / "preprocessor_config.json", f"hf/{folder}"
    settings, expected = json.loads(file.read_text()), published_preprocessing(name, True)
    for key in [*settings, "crop_size", "crop_pct", "auto_map", "_target_"]:
        for value in [*hostile_values(tmp_path / "marker"), float("nan")]:
            write(file, json.dumps(settings | {key: value}))
            try:
                assert published_preprocessing(name, True) == expected
            except UserError as error:
                assert "image processor" in str(error)


def test_a_processor_cannot_download_or_construct_what_it_names(hub, folder):
    file, name = folder / "preprocessor_config.json", f"hf/{folder}"
    expected = published_preprocessing(name, True)
    download = {"repo_path": "someone/else", "class_info_file": "classes.json"}
    edit(file, image_processor_type="OneFormerImageProcessor", **download)
    assert published_preprocessing(name, True) == expected
    edit(file, image_processor_type="BertConfig")
    with pytest.raises(UserError, match="own code is never run"):
        published_preprocessing(name, True)
    assert hub.requests == []


def test_an_index_cannot_name_files_outside_the_folder(hub, folder, tmp_path):
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    shards = ["../outside.safetensors", str(outside), "..\\outside.safetensors", "..", "", 1, [1]]
    for weight_map in [*({"weight": shard} for shard in shards), {}, [], None]:
        write(folder / "model.safetensors.index.json", json.dumps({"weight_map": weight_map}))
        with pytest.raises(UserError, match="must name files in the model's own folder"):
            build_network(f"hf/{folder}", True)


def test_deeply_nested_json_is_refused(folder):
    write(folder / "config.json", "[" * 100_000)
    with pytest.raises(UserError, match="Could not read"):
        build_network(f"hf/{folder}", True)
