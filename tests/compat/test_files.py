"""A release's checkpoints, config.yaml and packs mean today what they meant then."""

import json
from pathlib import Path

import onnxruntime
import pytest
import torch

from classifiers_runtime import Model
from tests.compat import jobs
from tests.compat.releases import OLD_DEFAULTS
from tests.compat.training import (
    EMA,
    SHORT,
    assert_includes,
    assert_same_scores,
    assert_same_training,
)
from tests.helpers import Runs, photo
from tests.runtime.agreement import assert_same_results

pytestmark = pytest.mark.compat

OWN = Path(__file__).with_name("own_config.py")
NARROW = ["model.model.options.width=8", "dataloader.crop_ratio=0.75"]
COLOURS = ["model.mean=[0.6,0.5,0.3]", "model.std=0.4"]
CASES = {
    "cropped": ("demo", [*NARROW, *COLOURS, "dataloader.interpolation=bicubic"]),
    "squashed": ("demo", [*NARROW, "dataloader.squash=true"]),  # which ignores the crop ratio
    "own network": (OWN, COLOURS),
    "vit": ("demo", ["model.model.name=timm/test_vit"]),  # built for another size than timm's
}


class Trained:
    """A finished run of one of `CASES`. Not to be changed."""

    def __init__(self, version, runs, case):
        self.config, overrides = CASES[case]
        self.arguments = [*SHORT, *EMA, *overrides]
        self.run = version.train(runs.new("trained", self.config), *self.arguments)
        self.checkpoint = self.run.folder / "model_final.pth"
        self.config_file = OWN if self.config == OWN else None


@pytest.fixture(scope="session")
def made_by_release(release, photos, tmp_path_factory):
    made = {}

    def get(case):
        if case not in made:
            made[case] = Trained(release, Runs(photos, tmp_path_factory.mktemp("old")), case)
        return made[case]

    return get


@pytest.fixture(params=CASES)
def old(request, made_by_release):
    return made_by_release(request.param)


@pytest.mark.parametrize("ema", [False, True], ids=["live", "ema"])
def test_a_checkpoint_predicts_the_same(release, today, old, photos, ema):
    job = jobs.predict, old.checkpoint, photos, old.config_file, ema
    expected = release.call(*job)
    assert len(expected) == 60 * 6
    assert today.call(*job) == pytest.approx(expected, abs=1e-6)


def test_a_checkpoint_scores_the_same(release, today, old, runs):
    # The preprocessing is not repeated: what the recipe leaves null comes from the checkpoint.
    network = [text for text in old.arguments if text.startswith("model.model.")]
    arguments = ["--eval-only", f"train.init_checkpoint={old.checkpoint}", *SHORT, *network]
    arguments.append("dataloader.crop_ratio=null")
    new_run, old_run = (v.train(runs.new(v.name, old.config), *arguments) for v in (today, release))
    assert_same_scores(new_run, old_run)
    assert_includes(new_run.predictions, old.run.predictions, "the run's own predictions.csv")


def test_a_checkpoint_starts_the_same_run(release, today, old, runs):
    arguments = [*old.arguments, f"train.init_checkpoint={old.checkpoint}", "train.max_iter=3"]
    old_run = release.train(runs.new("old_run", old.config), *arguments)
    old_defaults = OLD_DEFAULTS.get(
        (release.name, "finetune" if old.config == "finetune" else "demo"), []
    )
    new_run = today.train(runs.new("new_run", old.config), *old_defaults, *arguments)
    assert_same_training(new_run, old_run)


@pytest.mark.parametrize("case", ["cropped", "squashed"])
def test_a_config_yaml_makes_the_same_run(release, today, made_by_release, runs, case):
    old_run = made_by_release(case).run
    assert_same_training(
        today.train(
            runs.new("new_run", old_run.folder / "config.yaml"),
            *OLD_DEFAULTS.get((release.name, "demo"), []),
        ),
        old_run,
    )


def open_export(path, images):
    """Its metadata and its logits, without any code of this package."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        texts = session.get_modelmeta().custom_metadata_map
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        return {key: json.loads(text) for key, text in texts.items()}, torch.from_numpy(logits)
    files = {"metadata.json": ""}
    logits = torch.export.load(path, extra_files=files).module()(images)
    return json.loads(files["metadata.json"]), logits


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch.export.load's own
@pytest.mark.parametrize(
    "case, suffix, flags",
    [
        ("cropped", ".onnx", []),
        ("squashed", ".pt2", ["--ema"]),
        ("own network", ".pt2", ["--config-file", OWN]),
    ],
    ids=["cropped", "squashed", "own network"],
)
def test_an_export_is_the_same(release, today, made_by_release, tmp_path, case, suffix, flags):
    def export(version):
        path = tmp_path / f"{version.name}{suffix}"
        version.succeeds("export", made_by_release(case).checkpoint, "--output", path, *flags)
        return open_export(path, images)

    images = torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    (metadata, logits), (old_metadata, old_logits) = export(today), export(release)
    assert metadata["format_version"] == 3 > old_metadata.pop("format_version")
    assert_includes(metadata, old_metadata, "metadata")
    torch.testing.assert_close(logits, old_logits)
    if suffix == ".onnx":
        old, new = (Model(tmp_path / f"{each.name}.onnx")(photo()) for each in (release, today))
        assert_same_results(old, new)


@pytest.mark.parametrize(
    "flags", ["", "--short-side 48", "--short-side 48 --raw"], ids=["whole", "shrunk", "raw"]
)
def test_a_pack_holds_the_same(release, today, photos, tmp_path, flags):
    release.succeeds("pack", photos, tmp_path / "pack", *flags.split())
    for split in ("train", "val"):
        job = jobs.read_dataset, tmp_path / "pack", split
        expected = release.call(*job)
        assert expected and today.call(*job) == expected


def test_a_release_refuses_new_files(release, today, runs, photos):
    """Even the plainest: a file that uses nothing new has the current format too."""
    new = today.train(runs.new("new", "demo"), *SHORT)
    with pytest.raises(ValueError, match="checkpoint format 3, from a later release"):
        release.call(jobs.predict, new.folder / "model_final.pth", photos)

    again = runs.new("again", new.folder / "config.yaml")
    code, output = release.call(jobs.command, ["train", *again.arguments()])
    assert code and "config format 3, from a later release" in output

    today.succeeds("pack", photos, runs.folder / "pack")
    with pytest.raises(ValueError, match="format 3, from a later release"):
        release.call(jobs.read_dataset, runs.folder / "pack", "train")
