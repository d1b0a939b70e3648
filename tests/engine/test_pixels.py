"""The size, the padding and the intensity range, from training to prediction."""

import base64
import io
import random
import re

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from classifiers import Predictor, build_data_loader
from classifiers.checkpoint import Checkpoint, ModelCard, Network, Preprocessing
from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.data.splits import Split
from classifiers.modeling import ClassificationNet, build_model
from classifiers.reporting.preview import views_of
from classifiers_runtime import Model
from tests.helpers import TINY, Runs, refused, succeeds, write, write_photos

KEYS = ["dataloader.image_size=[24,40]", "dataloader.pad=true"]
KEYS += ["dataloader.intensity_range=[0,4080]"]
SMALL = ["model.model.options.width=8", "dataloader.train.batch_size=16"]


@pytest.fixture(scope="module")
def deep_digits(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    for file in digits.rglob("*.jpg"):
        target = root / file.relative_to(digits).with_suffix(".png")
        target.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(file).convert("L"), np.uint16) * 16).save(target)
    return root


@pytest.fixture(scope="module")
def deep_run(deep_digits, tmp_path_factory):
    run = Runs(deep_digits, tmp_path_factory.mktemp("deep_run")).new("run", config="demo")
    return run.train("train.epochs=4", *SMALL, *KEYS)


def pictures(page):
    found = re.findall(r'class="view".*?base64,([^"]*)', page.read_text(), re.DOTALL)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in found]


def test_prediction_follows_the_card(deep_run):
    assert "24 x 40 px with padding" in deep_run.output and "intensity" not in deep_run.output
    assert (
        (deep_run.folder / "config.yaml").read_text().startswith("# classifiers config, format 3")
    )
    predictor, row = Predictor(deep_run.folder / "model_final.pth"), deep_run.predictions[5]
    values = np.asarray(Image.open(row["path"]))
    inputs = [row["path"], Image.open(row["path"]), Image.fromarray(values), values]
    inputs += [values.astype(float), np.dstack([values] * 3), (values // 16).astype(np.uint8)]
    for result in predictor(inputs):
        assert result.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)


def test_scoring_follows_the_card(deep_run):
    weights = f"train.init_checkpoint={deep_run.folder}/model_final.pth"
    scored = deep_run.sibling("scored").train("--eval-only", weights, KEYS[0])
    assert scored.scores["loss"] == pytest.approx(deep_run.scores["loss"])
    assert "not that of the weights" not in scored.output
    scored.train("--eval-only", weights, KEYS[0], "dataloader.pad=false")
    assert "pad=False (theirs is True)" in scored.output


def test_the_runtime_follows_the_card(deep_run, tmp_path):
    model, row = deep_run.folder / "model_final.pth", deep_run.predictions[7]
    assert "3 x 24 x 40" in succeeds("export", model, "--output", tmp_path / "model.onnx")
    (result,) = Model(tmp_path / "model.onnx")(row["path"])
    assert result.prediction == row["prediction"]
    assert result.confidence == pytest.approx(float(row["confidence"]), abs=0.01)


def test_the_report_shows_inputs(deep_run):
    shown = pictures(deep_run.folder / "report.html")
    assert [image.shape for image in shown] == [(24, 40, 3)] * 12
    assert min(image.max() for image in shown) > 60


def test_a_config_without_the_keys_takes_them(trained, deep_digits, tmp_path):
    old = yaml.safe_load((trained.folder / "config.yaml").read_text())
    del old["dataloader"]["pad"], old["dataloader"]["intensity_range"]
    config, page = write(tmp_path / "old.yaml", yaml.safe_dump(old)), tmp_path / "page.html"
    arguments = ["--config-file", config, f"dataloader.train.dataset.root={deep_digits}"]
    assert "from 0 (black) to 4095" in succeeds("preview", *arguments, "--output", page)
    assert "warning" not in succeeds("preview", *arguments, "--output", page, *KEYS).lower()
    shown = np.array(pictures(page))
    assert shown.shape == (48, 24, 40, 3) and not shown[24:, :, :8].any()
    assert shown.max((1, 2, 3)).min() > 60


def test_an_own_transform_gets_the_range(run, deep_digits, tmp_path):
    run.runs.data, run.config = deep_digits, tmp_path / "own.py"
    run.config.write_text(
        "from detectron2.config import LazyCall as L\n"
        "from torchvision import transforms as T\n"
        "from classifiers import get_config\n"
        "globals().update(get_config('demo').items())\n"
        "dataloader.pad = 2\n"
        "steps = [L(T.Resize)(size=(16, 16)), L(T.Pad)(padding='${dataloader.pad}')]\n"
        "own = L(T.Compose)(transforms=[*steps, L(T.PILToTensor)()])\n"
        "dataloader.train.dataset.transform = dataloader.test.dataset.transform = own\n"
    )
    run.train("train.max_iter=2", "dataloader.train.num_workers=0", *SMALL, KEYS[2])
    assert min(image.max() for image in pictures(run.folder / "report.html")) > 60
    row = run.predictions[0]
    (result,) = Predictor(run.folder / "model_final.pth", run.config)(row["path"])
    assert result.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)


@pytest.mark.parametrize(
    "key", ["pad=true", "train.dataset.transform.pad=true", "intensity_range=[0,4095]"]
)
def test_a_key_that_would_have_no_effect_is_refused(key, run, trained, tmp_path):
    run.config = write(
        tmp_path / "own.py",
        "from detectron2.config import LazyCall as L\n"
        "from torchvision import datasets, transforms as T\n"
        "from classifiers import get_config\n"
        "globals().update(get_config('demo').items())\n"
        "def own(root, **keys):\n"
        "    return datasets.ImageFolder(root + '/val', T.PILToTensor())\n"
        "dataloader.test.dataset = L(own)(root='${...train.dataset.root}')\n"
        "dataloader.test.num_workers = 0\n",
    )
    weights = f"train.init_checkpoint={trained.folder}/model_final.pth"
    for more in ([], ["--eval-only", weights]):
        assert "would have no effect on dataloader.test" in run.refused(f"dataloader.{key}", *more)
    if key == "pad=true":
        passed = "dataloader.test.dataset.pad=${dataloader.pad}"
        assert "does not reach" not in run.train("train.max_iter=1", KEYS[1], passed).output


@pytest.mark.parametrize(
    "keys, cause",
    [
        (["dataloader.pad=3"], "dataloader.pad must be true or false"),
        (["dataloader.image_size=[3,4,5]"], "dataloader.image_size must be"),
        (["dataloader.intensity_range=[9,1]"], "intensity_range must be"),
        (["model.model.name=vit_b_16", KEYS[0]], "only squares"),
    ],
)
def test_mistakes_are_named(run, keys, cause):
    run.config = "demo"
    assert cause in run.refused(*keys)


@pytest.mark.parametrize("old, new", [((32, 128), 64), (64, (32, 128)), ((32, 64), (96, 48))])
def test_position_embeddings_keep_their_rows(old, new):
    def card(size):
        network = Network("timm/vit_tiny_patch16_224", 2, size, {"depth": 1})
        return ModelCard(("a", "b"), network, Preprocessing(size))

    weights, (rows, columns) = build_model(card(old)).state_dict(), np.broadcast_to(old, 2) // 16
    weights["model.pos_embed"][0, 1:] = torch.arange(rows).repeat_interleave(int(columns))[:, None]
    model = build_model(card(new), Checkpoint("old", weights, card=card(old)))
    grid = model.model.pos_embed[0, 1:, 0].view(*np.broadcast_to(new, 2) // 16)
    assert grid.std(1).max() < 1e-5 and grid[-1, 0] > grid[0, 0] + 0.5


def test_the_preview_is_what_the_loaders_give(digits, tmp_path):
    keys = [f"dataloader.train.dataset.root={digits}", "train.seed=3"]
    keys += ["dataloader.train.dataset.transform={scale:[0.5,1],ratio:[1,1],flip:0.5,shift:0}"]
    page = tmp_path / "page.html"
    succeeds("preview", "--config-file", TINY, *keys, "--count", 40, "--output", page)
    training = ImageDataset(digits, "train", TrainTransform(16, scale=(0.5, 1), ratio=(1, 1)))
    images, labels = next(iter(build_data_loader(training, 12, 0, seed=3)))
    assert np.array_equal(pictures(page)[:12], images.permute(0, 2, 3, 1))
    assert re.findall("<b>(.)</b>", page.read_text())[:12] == list(map(str, labels.tolist()))
    validation = ImageDataset(digits, "val", EvalTransform(16, crop_ratio=1))
    ((images, _),) = build_data_loader(validation, 64, 0, training=False)
    assert np.array_equal(pictures(page)[40:], images.permute(0, 2, 3, 1))
    assert "web page" in refused("preview", "--config-file", TINY, "--output", tmp_path / "a.png")


def test_views_are_mixed_as_labelled_and_leave_the_random_state(tmp_path):
    for name, level in (("black", 0), ("white", 255)):
        (tmp_path / name).mkdir()
        Image.new("L", (9, 9), level).save(tmp_path / name / "a.png")
    split = Split(build_data_loader(ImageDataset(tmp_path, "all", TrainTransform(16)), 6, seed=0))
    card = ModelCard(("black", "white"), None, Preprocessing())
    model = ClassificationNet(torch.nn.Identity(), mixup=1, cutmix=1)
    before = random.getstate(), torch.get_rng_state()
    views = views_of(split, card, 24, model)
    assert random.getstate() == before[0] and torch.get_rng_state().equal(before[1])
    assert any(len(view.labels) == 2 for view in views)
    for view in views:
        assert view.pixels.mean() / 255 == pytest.approx(
            dict(view.labels).get("white", 0), abs=0.01
        )
    model = ClassificationNet(torch.nn.Identity(), erasing=1)
    assert all((124, 116, 104) in view.pixels for view in views_of(split, card, 4, model))


def test_the_preview_of_several_labels(tmp_path):
    root, page = write_photos(tmp_path / "data", ["images"], 10), tmp_path / "page.html"
    rows = "".join(f"images/{n}.jpg,{'sea;<sun>' if n % 2 else 'sea'}\n" for n in range(10))
    table = write(root / "labels.csv", f"path,labels\n{rows}")
    keys = [f"dataloader.train.dataset.root={table}", "dataloader.train.dataset.label_separator=;"]
    succeeds("preview", "--config-file", "demo", *keys, "--output", page)
    captions = set(re.findall("<figcaption>(.*)</figcaption>", page.read_text()))
    assert captions == {"<b>sea</b>", "<b>&lt;sun&gt;</b>, <b>sea</b>"}
