import copy

import pytest
import timm
import torch
from torchvision import models

from classifiers.modeling import ClassificationNet
from classifiers.modeling.gradient_checkpointing import checkpoint_gradients
from tests.helpers import assert_same

VIT = dict(img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2, drop_path_rate=0.3)
NETWORKS = {
    "timm's ResNet": lambda: timm.create_model("test_resnet", zero_init_last=False),
    "timm's BatchNormAct": lambda: timm.create_model("test_efficientnet", drop_path_rate=0.3),
    "timm's ViT": lambda: timm.models.VisionTransformer(**VIT),
    "torchvision's ResNet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1]),
    "torchvision's MobileNet": lambda: models.mobilenet_v2(width_mult=0.1),
}


def step(model, batch):
    """Returns the number of values that were kept for the backward pass."""
    kept = []
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        loss = model(batch)
    loss.backward()
    return sum(kept)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_keeps_less_for_the_same_gradients_and_statistics(name):
    plain = ClassificationNet(NETWORKS[name]())
    saving, batch = copy.deepcopy(plain), (torch.randn(4, 3, 32, 32), torch.arange(4))
    checkpoint_gradients(saving)
    assert step(saving, batch) < 0.8 * step(plain, batch)
    assert_same(*({k: p.grad for k, p in net.named_parameters()} for net in (plain, saving)))
    assert_same(plain.state_dict(), saving.state_dict())


def test_a_network_without_it_is_refused(run):
    assert "train.accumulate" in run.refused("train.gradient_checkpointing=true")
    with torch.device("meta"), pytest.raises(ValueError, match="has no gradient checkpointing"):
        checkpoint_gradients(timm.create_model("dla46_c"))


@pytest.mark.drill
def test_two_processes_train_to_the_same_weights(run):
    run.config = "imagenet_r50"
    keys = "--num-gpus 2 model.model.name=timm/test_resnet dataloader.image_size=32 train.seed=1"
    keys += " train.max_iter=3 dataloader.train.total_batch_size=16 train.accumulate=2"
    saving = run.sibling("saving").spawn(*keys.split(), "train.gradient_checkpointing=true")
    saving.assert_equals(run.spawn(*keys.split()))
