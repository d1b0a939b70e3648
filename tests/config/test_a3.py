"""imagenet_r50_a3 against timm's own parts, put together as its train.py does."""

import copy

import pytest
import timm
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from timm.data.mixup import mixup_target
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2

from classifiers import get_config
from classifiers.device import CPU, Precision
from classifiers.engine.hooks import LearningRate
from classifiers.engine.train import build_trainer
from classifiers.modeling import classification_net
from classifiers.modeling.batch_transforms import mix
from tests.config.test_recipes import imagenet_schedule
from tests.parts import tiny_net


def timms_solver(network, epochs):
    optimizer = create_optimizer_v2(network, "lamb", lr=8e-3, weight_decay=0.02)
    schedule = dict(num_epochs=epochs, warmup_epochs=5, warmup_lr=1e-4, min_lr=1e-6)
    return optimizer, create_scheduler_v2(optimizer, "cosine", **schedule)[0]


def test_each_epoch_has_timms_rate():
    length, lr_at = imagenet_schedule("imagenet_r50_a3")
    optimizer, scheduler = timms_solver(tiny_net(), 100)
    steps = length.max_iter / 100
    for epoch in range(100):
        scheduler.step(epoch)
        ours = [lr_at(int(step)) for step in (epoch * steps + 1, (epoch + 1) * steps - 1)]
        assert ours == pytest.approx([optimizer.param_groups[0]["lr"]] * 2)


def test_the_losses_and_updates_are_timms(monkeypatch):
    cfg, mixed = get_config("imagenet_r50_a3"), []
    cfg.model.model, cfg.train.epochs, cfg.train.channels_last = L(tiny_net)(dropout=0), 12, False
    torch.manual_seed(0)
    model = instantiate(cfg.model)
    theirs = copy.deepcopy(model.model)
    batches = [(torch.randn(8, 3, 16, 16), torch.randint(10, (8,))) for _ in range(24)]
    monkeypatch.setattr(
        classification_net, "mix", lambda *given: mixed.append(mix(*given)) or mixed[-1]
    )
    trainer, _ = build_trainer(model, batches, cfg.optimizer, cfg.train, Precision(CPU), False)
    trainer.register_hooks([LearningRate(instantiate(cfg.lr_multiplier))])
    trainer.train(0, 24)

    optimizer, scheduler = timms_solver(theirs, 12)
    criterion, losses = BinaryCrossEntropy(smoothing=0.0, target_threshold=0.2), []
    for step, ((images, blend), (_, labels)) in enumerate(zip(mixed, batches, strict=True)):
        # timm mixes each image with the one at the other end of the batch, and we with the last.
        pairs = torch.cat([labels, labels.roll(1).flip(0)])
        loss = criterion(theirs(images), mixup_target(pairs, 10, float(blend.share))[:8])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step((step + 1) // 2)
        losses.append(loss.item())
    shares = [float(blend.share) for _, blend in mixed]
    assert any(0.2 < share < 0.8 for share in shares) and any(0.8 < share < 1 for share in shares)
    assert trainer.take_losses()["total_loss"] == pytest.approx(sum(losses) / 24, rel=1e-6)
    torch.testing.assert_close(model.model.state_dict(), theirs.state_dict())


def test_the_network_is_timms_resnet50():
    with torch.device("meta"):
        networks = (
            instantiate(get_config("imagenet_r50_a3").model.model),
            timm.create_model("resnet50"),
        )
    ours, theirs = (
        {
            name: (m.weight.shape, getattr(m, "stride", 0))
            for name, m in net.named_modules()
            if hasattr(m, "weight")
        }
        for net in networks
    )
    assert ours == theirs


def test_it_trains_and_resumes_exactly(run):
    run.config = "imagenet_r50_a3"
    small = "model.model.name=smallresnet model.model.options.width=4 train.epochs=2 train.seed=1"
    small += " dataloader.image_size=16 dataloader.train_image_size=12"
    keys = [*small.split(), "dataloader.train.total_batch_size=40"]
    again = run.sibling("again").train(*keys)
    run.train(*keys)
    for name in ("model_final.pth", "model_0000007.pth"):
        (again.folder / name).unlink()
    again.train(*keys, "--resume").assert_equals(run)
    assert "Resum" in again.output
