"""From disk to batch: sources, the sampler, decoding, transforms and loaders."""

from classifiers.data.adapters import PipelineLoader
from classifiers.data.batch import Batch
from classifiers.data.images import Crop, read_image
from classifiers.data.loader import EvalLoader, TrainLoader, build_data_loader
from classifiers.data.sources import ImageDataset, ImageSource
from classifiers.data.transforms import EvalTransform, TrainTransform, Transform

__all__ = [
    "Batch",
    "Crop",
    "EvalLoader",
    "EvalTransform",
    "ImageDataset",
    "ImageSource",
    "PipelineLoader",
    "TrainLoader",
    "TrainTransform",
    "Transform",
    "build_data_loader",
    "read_image",
]
