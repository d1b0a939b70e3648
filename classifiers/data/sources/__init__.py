"""Sources: from an index to encoded bytes and a label. They own the class names."""

from classifiers.data.sources.dataset import ImageDataset
from classifiers.data.sources.source import ImageSource

__all__ = ["ImageDataset", "ImageSource"]
