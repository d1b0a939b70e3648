"""What the test configs are built from: a tiny network, and ways to disturb a run."""

import os
import signal
import time
from pathlib import Path

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from classifiers import ClassificationAcc


def tiny_net(num_classes=10, batch_norm=True, dropout=0.2, ballast=0):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8) if batch_norm else nn.Identity(),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(128, num_classes),
    )
    net.register_buffer("ballast", torch.zeros(ballast))  # makes saving take a while
    return net


# The faults take their orders from the environment, so that they are no change to the config.
def _ordered(name, value):
    return os.environ.get(name) == str(value)


class Faults(HookBase):
    def before_step(self):
        iteration, is_last_rank = self.trainer.iter, comm.get_rank() == comm.get_world_size() - 1
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        if _ordered("STOP_AT", iteration) and is_last_rank:
            signal.raise_signal(signal.SIGTERM)
        if _ordered("HANG_AT", iteration):
            print("hanging", flush=True)
            time.sleep(600)
        if _ordered("CRASH_AT", iteration) and is_last_rank:
            raise KeyError("a planted bug")
        if _ordered("NAN_GRADIENT_AT", iteration):
            next(self.trainer.net.parameters()).register_hook(lambda grad: grad * float("nan"))


class RecordBatches(HookBase):
    """Writes a checksum of every image that the model is trained on."""

    def before_train(self):
        if folder := os.environ.get("RECORD_BATCHES"):
            file = Path(folder, f"rank{comm.get_rank()}")
            self.trainer.net.register_forward_pre_hook(lambda net, args: self.note(net, args, file))

    def note(self, net, args, file):
        if net.training:
            with file.open("a") as lines:
                for image, label in zip(*args[0]):
                    checksum = (image.flatten().long() * torch.arange(image.numel())).sum()
                    print(self.trainer.iter, int(label), int(checksum), file=lines)


class FaultyAcc(ClassificationAcc):
    def process(self, inputs, outputs):
        if os.environ.get("STOP_IN_EVALUATION"):
            signal.raise_signal(signal.SIGTERM)
        if os.environ.get("CRASH_IN_EVALUATION"):
            raise KeyError("a planted bug")
        if seconds := os.environ.get("EVALUATION_SECONDS"):
            print("evaluating", flush=True)
            time.sleep(float(seconds))
        super().process(inputs, outputs)


class HeadFirst(nn.Module):
    """Declares its head before its body, and takes only images of 16 x 16."""

    def __init__(self, num_classes):
        super().__init__()
        self.head, self.body = nn.Linear(8, num_classes), nn.Linear(768, 8)

    def forward(self, images):
        return self.head(self.body(images.flatten(1)).tanh())


class Focal(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.register_buffer("gamma", torch.tensor(gamma))

    def forward(self, logits, labels):
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return (1 - (-losses).exp()) ** self.gamma * losses


class Mistakes(ClassificationAcc):
    def evaluate(self):
        wrong = 1 - super().evaluate()["accuracy"]
        return {"error_rate": wrong, "cost": wrong}
