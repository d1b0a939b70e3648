"""A config for detectron2's own script, which uses nothing of ours and holds a live ResNet-50."""

import torch
import torchvision
from detectron2.config import LazyCall as L
from detectron2.data.samplers import InferenceSampler, TrainingSampler
from detectron2.evaluation import DatasetEvaluator
from detectron2.model_zoo import get_config
from detectron2.solver.build import get_default_optimizer_params
from detectron2.utils import comm
from fvcore.common.param_scheduler import ConstantParamScheduler
from omegaconf import OmegaConf
from torchvision import transforms as T


def make_loader(dataset, training):
    sampler = TrainingSampler(len(dataset)) if training else InferenceSampler(len(dataset))
    return torch.utils.data.DataLoader(dataset, 8, sampler=sampler)


def folder(root, split, transform):
    return torchvision.datasets.ImageFolder(f"{root}/{split}", transform)


class Wrapper(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, pair):
        logits = self.net(pair[0])
        if not self.training:
            return logits
        return {"loss_class": torch.nn.functional.cross_entropy(logits, pair[1])}


class Counter(DatasetEvaluator):
    def reset(self):
        self.seen = 0

    def process(self, inputs, outputs):
        self.seen += len(outputs)

    def evaluate(self):
        counts = comm.gather(self.seen)
        return {"counts": {"seen": sum(counts), "local": comm.get_local_size()}} if counts else None


_steps = L(T.Compose)(transforms=[L(T.Resize)(size=32), T.ToTensor()])
dataloader = OmegaConf.create()
dataloader.train = L(make_loader)(
    dataset=L(folder)(root="", split="train", transform=_steps), training=True
)
dataloader.test = L(make_loader)(
    dataset=L(folder)(root="${...train.dataset.root}", split="val", transform=_steps),
    training=False,
)
dataloader.evaluator = L(Counter)()
model = L(Wrapper)(net=torchvision.models.resnet50())
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=0.001)
lr_multiplier = L(ConstantParamScheduler)(value=1.0)
train = get_config("common/train.py").train
train.init_checkpoint = None
train.max_iter = 2
