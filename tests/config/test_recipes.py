from types import SimpleNamespace

import pytest
import torch
from detectron2.config import instantiate
from omegaconf import OmegaConf

from classifiers import build_data_loader, get_config
from classifiers.config import load_config, read_options
from classifiers.config.load import RECIPES
from classifiers.engine.hooks import LearningRate
from classifiers.engine.setup.length import run_length

NAMES = sorted(path.stem for path in RECIPES.glob("*.py"))
FIXED_KEYS = """
    dataloader.train.dataset.root dataloader.test.dataset.root dataloader.train.dataset.split
    dataloader.test.dataset.split dataloader.train.total_batch_size dataloader.train.batch_size
    dataloader.test.batch_size dataloader.evaluator dataloader.train.num_workers
    dataloader.test.num_workers dataloader.image_size dataloader.train_image_size model.model.name
    model.model.pretrained model.model.num_classes train.epochs train.max_iter train.eval_period
    train.log_period train.checkpointer.period train.device train.amp.enabled train.amp.dtype
    train.compile train.ipex train.accumulate train.seed train.output_dir train.init_checkpoint
    optimizer.lr lr_multiplier
"""


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_has_the_fixed_keys(name, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", "/data sets")
    cfg = get_config(name)
    assert [
        key for key in FIXED_KEYS.split() if OmegaConf.select(cfg, key, default=...) is ...
    ] == []
    assert cfg.dataloader.test.dataset.root.startswith("/data sets/")


def imagenet_schedule(name):
    cfg = load_config(name)
    loader = build_data_loader(
        range(1_281_167), total_batch_size=cfg.dataloader.train.total_batch_size
    )
    length = run_length(loader, read_options(cfg.train))
    optimizer = torch.optim.SGD([torch.zeros(1)], cfg.optimizer.lr)
    hook = LearningRate(instantiate(cfg.lr_multiplier))
    hook.trainer = SimpleNamespace(optimizer=optimizer, start_iter=0, max_iter=length.max_iter)
    hook.before_train()

    def lr_at(iteration):
        hook.trainer.iter = iteration
        hook.before_step()
        return optimizer.param_groups[0]["lr"]

    return length, lr_at


def test_imagenet_r50_schedule():
    length, lr_at = imagenet_schedule("imagenet_r50")
    assert length.max_iter == 500_455
    expected = {0: 0.01, 5005: 0.1, 150_135: 0.1, 150_136: 0.01, 300_272: 0.01, 300_273: 0.001}
    expected |= {450_408: 0.001, 450_409: 0.0001, 500_454: 0.0001}
    assert {iteration: lr_at(iteration) for iteration in expected} == pytest.approx(expected)
    assert lr_at(5004) < 0.1
    assert sum(length.is_due(iteration, None) for iteration in range(length.max_iter)) == 100


def test_imagenet_r50_model():
    net = instantiate(get_config("imagenet_r50").model).model
    assert sum(p.numel() for p in net.parameters()) == 25_557_032
    assert not net.layer1[0].bn3.weight.any()
