import pytest
import torch
from detectron2.config import instantiate

from classifiers import get_config
from classifiers.solver import MovingAverage, parameter_groups
from tests.config.test_recipes import imagenet_schedule
from tests.parts import tiny_net


def test_the_v2_schedule_is_torchs_at_each_epoch():
    length, lr_at = imagenet_schedule("imagenet_r50_v2")
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], 0.5), torch.optim.lr_scheduler
    stages = [
        schedulers.LinearLR(optimizer, 0.01, total_iters=5),
        schedulers.CosineAnnealingLR(optimizer, 595),
    ]
    schedule = schedulers.SequentialLR(optimizer, stages, [5])
    for epoch in range(600):
        assert lr_at(epoch * length.max_iter / 600) == pytest.approx(
            schedule.get_last_lr()[0], rel=1e-3
        )
        optimizer.step()
        schedule.step()


def test_the_v2_recipe_has_torchvisions_values():
    cfg = get_config("imagenet_r50_v2")
    train, test = (
        instantiate(cfg.dataloader[name].dataset.transform) for name in ("train", "test")
    )
    assert (train.size, test.resize, test.size) == (176, 232, 224)
    assert cfg.train.ema.decay == pytest.approx(1 - (1 - 0.99998) * 1024 * 32 / 600, abs=1e-5)
    cfg.optimizer.params.model = tiny_net()
    groups = instantiate(cfg.optimizer).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [
        (4, 2e-5),
        (2, 0),
    ]


def test_the_average_warms_up_and_includes_buffers():
    net = torch.nn.BatchNorm1d(1)
    average, expected = MovingAverage(net, 0.5), 1.0
    for step in range(20):
        for tensor in net.state_dict().values():
            tensor.fill_(step)
        average.update(net)
        decay = min(0.5, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * step
    model = average.model
    assert (model.weight.item(), model.running_var.item()) == pytest.approx((expected, expected))
    assert model.num_batches_tracked == 19


def test_the_backbone_gets_its_own_rate():
    net = tiny_net()
    groups = parameter_groups(net, 0.1, backbone_lr_factor=0.1, weight_decay_norm=0)
    rates = {
        name: g["lr"]
        for name, p in net.named_parameters()
        for g in groups
        if any(p is q for q in g["params"])
    }
    assert rates == pytest.approx(
        {name: 0.1 if name[0] == "6" else 0.01 for name, _ in net.named_parameters()}
    )


def test_the_average_of_a_net_with_sync_bn():
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    assert (
        MovingAverage(torch.nn.SyncBatchNorm(2, process_group=group), 0.5).model.process_group
        is group
    )


def test_earlier_layers_get_lower_rates():
    net = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(5)))
    groups = parameter_groups(net, 1.0, backbone_lr_factor=0.5, depth_decay=0.5)
    assert [group["lr"] for group in groups] == [1, 0.5, 0.25, 0.125, 0.0625]
    assert all(group["params"][0] is layer.weight for group, layer in zip(groups, net[::-1]))
