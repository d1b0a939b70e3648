"""torchvision's dataset and transforms under our loader."""

from detectron2.config import LazyCall as L
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from .tiny import dataloader, lr_multiplier, model, optimizer, train

dataloader.train.dataset = L(lambda root, transform: ImageFolder(f"{root}/train", transform))(
    root="",
    transform=T.Compose([T.RandomResizedCrop(16), T.ColorJitter(0.3), T.ToTensor()]),
)
dataloader.test.dataset = L(lambda root, transform: ImageFolder(f"{root}/val", transform))(
    root="${...train.dataset.root}", transform=T.Compose([T.Resize(16), T.ToTensor()])
)
