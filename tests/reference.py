"""What a run should give, worked out with plain PyTorch, Pillow and scikit-learn."""

import contextlib

import torch
from sklearn.metrics import log_loss
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tests.parts import tiny_net


def plain_loss(weights, folder, sample_weight=None, **net_options):
    """The loss of a checkpoint's `tiny_net` on a folder of classes."""
    steps = [v2.Resize(16), v2.CenterCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    dataset = ImageFolder(folder, v2.Compose([*steps, normalize]))
    net = tiny_net(len(dataset.classes), **net_options).eval()
    net.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
    with torch.no_grad():
        logits = net(torch.stack([image for image, _ in dataset]))
    return log_loss(dataset.targets, logits.double().softmax(1), sample_weight=sample_weight)


@contextlib.contextmanager
def on_training_pass(call):
    """Gives `call` the output of each convolution that this process trains."""

    def hook(module, inputs, output):
        if isinstance(module, nn.Conv2d) and module.training and output.requires_grad:
            call(output.detach())

    with nn.modules.module.register_module_forward_hook(hook):
        yield
