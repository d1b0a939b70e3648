import re

import pytest
from detectron2.config import LazyConfig
from omegaconf import OmegaConf

from classifiers.config import differences, dump_config, load_config
from classifiers.utils.errors import UserError
from tests.helpers import ROOT, TINY, write


def value_after(key, text):
    value = OmegaConf.select(load_config("imagenet_r50", [f"{key}={text}"]), key)
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


@pytest.mark.parametrize(
    "path",
    [
        "my photos",
        "a,b",
        "lr=0.1",
        "~/data",
        "#1",
        "Blüten/花",
        "2024_01",
        "1e5",
        "true",
        "[x]",
        "a: b",
        "it's",
        r"C:\x",
        "${oops",
        "50%",
        "a${b}",
    ],
)
def test_any_path_survives_an_override_and_saving(path, tmp_path):
    for key in ("dataloader.train.dataset.root", "train.output_dir"):
        assert value_after(key, path) == path
    cfg = load_config("imagenet_r50", [f"dataloader.train.dataset.root={path}"])
    saved = write(tmp_path / "config.yaml", dump_config(cfg))
    assert load_config(saved).dataloader.test.dataset.root == path


@pytest.mark.parametrize(
    "key, text, expected",
    [
        ("train.max_iter", "1_000", 1000),
        ("train.max_iter", "1e3", 1000),
        ("train.epochs", "0.5", 0.5),
        ("train.epochs", "None", None),
        ("train.init_checkpoint", "null", None),
        ("train.output_dir", "'quoted, as for hydra'", "quoted, as for hydra"),
        ("train.amp.enabled", "True", True),
        ("train.amp", "{enabled:true}", {"enabled": True, "dtype": "auto"}),
        ("optimizer.lr", "1e-3", 0.001),
        ("optimizer.nesterov", "true", True),
        ("optimizer.params.weight_decay_norm", "0", 0),
        ("model.mean", "0.5", 0.5),
        ("model.mean", "[0.5, 4e-1,.3]", [0.5, 0.4, 0.3]),
        ("model.model.pretrained", "false", False),
        ("model.model.pretrained", "IMAGENET1K_V2", "IMAGENET1K_V2"),
        ("model.model.options.drop_rate", "0.1", 0.1),
        ("dataloader.train.dataset.transform.scale", "(0.5,1)", [0.5, 1]),
        ("dataloader.train_image_size", "176", 176),
        ("dataloader.test.batch_size", "${dataloader.train.total_batch_size}", 256),
        ("lr_multiplier.scheduler.milestones[0]", "20", 20),
    ],
)
def test_values(key, text, expected):
    value = value_after(key, text)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.max_itr=3", "Did you mean train.max_iter?"),
        ("train.lr=3", "Did you mean optimizer.lr?"),
        ("trian.epochs=3", "Did you mean train.epochs?"),
        ("optimizer.nestrov=true", "Did you mean optimizer.nesterov?"),
        ("model.model.nmae=resnet18", "Did you mean model.model.name?"),
        ("train.max_iter=abc", "train.max_iter must be a whole number"),
        ("train.max_iter=2.5", "train.max_iter must be a whole number"),
        ("train.log_period=null", "must be a whole number"),
        ("train.amp=True", "train.amp.enabled"),
        ("train.compile=yes", "true or false"),
        ("optimizer.lr=fast", "optimizer.lr must be a number"),
        ("model.mean=[a,b,c]", "must be a number"),
        ("dataloader.crop_ratio=big", "crop_ratio must be a number"),
        ("dataloader.image_size=1.5", "must be a whole number"),
        ("train.epochs.x=1", "plain value"),
        ("train.epochs", "key=value"),
        ("train.epochs=${train.nothing}", "has no value"),
    ],
)
def test_mistakes(override, message):
    with pytest.raises(UserError) as error:
        load_config("imagenet_r50", [override])
    assert message in str(error.value)


def test_a_saved_config_loads_in_detectron2_and_is_unchanged_by_it(tmp_path):
    text = dump_config(load_config("imagenet_r50"))
    assert dump_config(LazyConfig.load(str(write(tmp_path / "config.yaml", text)))) == text
    changed = dump_config(load_config(tmp_path / "config.yaml", ["optimizer.lr=0.2"]))
    assert differences(text, changed) == {"optimizer.lr": (0.1, 0.2)}


def test_live_objects_are_only_named(tmp_path):
    text = dump_config(load_config(ROOT / "tests/configs/stock.py"))
    assert "<live ResNet>" in text and len(text) < 5000
    with pytest.raises(UserError, match="Python config"):
        load_config(write(tmp_path / "config.yaml", text))


def test_a_later_format_is_refused(tmp_path):
    text = re.sub(r"format \d", "format 99", dump_config(load_config("demo")), count=1)
    with pytest.raises(UserError, match="later release"):
        load_config(write(tmp_path / "config.yaml", text))


def test_a_missing_config_names_the_nearest_recipe():
    with pytest.raises(UserError, match=r"Did you mean imagenet_r50\?"):
        load_config("configs/imagenet_r5.py")


def test_a_mistyped_argument_in_a_file_is_reported_before_any_data_is_read(run, tmp_path):
    run.config, run.runs.data = tmp_path / "own.py", "/nowhere"
    run.config.write_text(TINY.read_text() + "optimizer.momentun = 0.5\n")
    assert (
        "optimizer.momentun is not an argument of its call. Did you mean momentum?" in run.refused()
    )
