import json
import shutil

import pytest
from omegaconf import OmegaConf
from scipy.stats import binom

from classifiers.config import dump_config, load_config
from classifiers.evaluation.compare import compare_runs
from classifiers.evaluation.settings import differing_settings
from tests.helpers import refused, succeeds, write


def fake_run(folder, root, right, lr=0.1):
    labels = ["cat" if n < 50 else "dog" for n in range(len(right))]
    rows = (
        f"{root}/{n}.jpg,{y},{y if hit else 'bird'},0.9\n"
        for n, (y, hit) in enumerate(zip(labels, right))
    )
    write(folder / "predictions.csv", "path,label,prediction,confidence\n" + "".join(rows))
    write(folder / "eval.json", json.dumps({"root": root}))
    write(folder / "config.yaml", f"optimizer:\n  lr: {lr}\n")
    return folder


def test_a_real_difference(tmp_path):
    a = fake_run(tmp_path / "a", "/here", [n >= 12 for n in range(100)])
    b = fake_run(tmp_path / "b", "/there", [n < 98 for n in range(101)], lr=0.2)
    output = succeeds("compare", a, b, "--json", tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["num_images"], result["num_left_out"], result["difference"]) == (100, 1, 0.1)
    assert result["p_value"] == pytest.approx(2 * binom.cdf(2, 14, 0.5))
    assert 0 < result["difference_ci95"][0] < 0.1 < result["difference_ci95"][1]
    assert list(result["classes"]) == ["cat", "dog"]
    assert "B is better by more than noise" in output and "optimizer.lr: 0.1 -> 0.2" in output


def test_settings_are_compared_by_value(trained, tmp_path, monkeypatch):
    def differences(*pairs):
        shutil.copytree(trained.folder, copy := tmp_path / "copy", dirs_exist_ok=True)
        cfg = OmegaConf.load(copy / "config.yaml")
        for key, value in pairs:
            OmegaConf.update(cfg, key, value, merge=False)
        OmegaConf.save(cfg, copy / "config.yaml")
        return compare_runs(trained.folder, copy)["config"]

    cfg = OmegaConf.load(trained.folder / "config.yaml")
    size, lr = cfg.dataloader.image_size, cfg.optimizer.lr
    assert not differences(
        ("dataloader.train_image_size", size),
        ("optimizer.lr", f"${{oc.select:suggested.lr,{lr}}}"),
        ("dataloader.train.dataset.root", "${oc.env:DATA,datasets}/digits"),
        ("model.model.num_classes", 10),
        ("train.seed", None),
    )
    assert differences(("dataloader.image_size", 99)) == {"dataloader.image_size": (size, 99)}
    monkeypatch.setenv("SECRET", "hidden")
    for text in ("${oc.env:SECRET}", "${optimizer.lr}"):
        assert differences(("optimizer.lr", text)) == {"optimizer.lr": (lr, text)}


def test_a_run_against_itself_and_against_nothing(trained, tmp_path):
    assert "could be noise" in succeeds("compare", trained.folder, trained.folder)
    assert "no evaluation" in refused("compare", trained.folder, tmp_path)
    assert "no image in common" in refused(
        "compare", trained.folder, fake_run(tmp_path, "/x", [True])
    )


def test_a_key_that_one_run_lacks_has_its_default(tmp_path):
    defaults = {"model.mixup": 0, "dataloader.train.dataset.layout": "auto", "optimizer.eps": 1e-8}
    for name, keys in (("fewshot", defaults), ("finetune", {})):
        write(tmp_path / name / "config.yaml", dump_config(load_config(name, keys)))
    differences = differing_settings(tmp_path / "fewshot", tmp_path / "finetune")
    assert differences["model.freeze_backbone"] == (True, False)
    assert not differences.keys() & defaults.keys()
