"""Everything from files to batches: datasets, splits, decoding, transforms and loaders."""

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.images import Crop, read_image
from classifiers.data.loading.adapters import PipelineLoader
from classifiers.data.loading.batch import Batch
from classifiers.data.loading.loader import EvalLoader, TrainLoader, build_data_loader
from classifiers.data.transforms.geometry import EvalTransform, TrainTransform, Transform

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
