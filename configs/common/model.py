"""The model that all recipes start from."""

from detectron2.config import LazyCall as L

from classifiers.modeling import ClassificationNet, build_network

model = L(ClassificationNet)(
    model=L(build_network)(name="resnet50", pretrained=False, num_classes=None),
    mean=None,  # None takes those of the weights, or else ImageNet's
    std=None,
)
