"""Gives a pretrained network's features of image files, from the cache where it can."""

import copy
from contextlib import closing

import numpy as np
import torch

from classifiers.data import EvalTransform, ImageSource, build_data_loader
from classifiers.device import Device
from classifiers.inference.feature_cache import Cached, linear_head
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.providers import provider_named
from classifiers.modeling.tuning import uses_channels_last
from classifiers.runtime.images.deep import IntensityRange
from classifiers.utils.errors import require
from classifiers.utils.sizes import shape_of


class Extractor:
    """A frozen network that sees the whole of each image.

    It caches features by the file's digest as well as by the pixels, so that a later round need not
    even decode an image.

    Attributes:
        width: the number of features of an image.
    """

    def __init__(self, network: str, device: Device, intensity_range: IntensityRange) -> None:
        published = provider_named(network).preprocessing(network, True)
        size, self.device = published.image_size or 224, device
        self.transform = EvalTransform(
            size, str(published.interpolation or ""), squash=True, intensity_range=intensity_range
        )
        layers = build_network(network, True, 2, size)
        model = ClassificationNet(layers, published.mean, published.std, image_size=size).eval()
        head = linear_head(model)
        require(head, f"{network} has no linear head. Choose another network.")
        device.place(model, uses_channels_last(None, device, model, None))
        self._cached, self.width = Cached(model, head), head[0].weight[0].numel()

    def __call__(self, source: ImageSource, indices: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        """Returns those of `indices` whose images are readable, and their features."""
        like = torch.empty(0, 3, *shape_of(self.transform.size), dtype=torch.uint8)
        setting, digests = repr(vars(self.transform)), source.content_digests[indices].tolist()
        keys = self._cached.keys((f"{digest} {setting}".encode() for digest in digests), like)
        key_of, rows = dict(zip(indices.tolist(), keys)), self._cached.lookup(keys)
        (source := copy.copy(source)).transform = self.transform
        loader = build_data_loader(source, 16, training=False)
        loader.device = self.device
        missing = indices[np.array([key not in rows for key in keys], bool)]
        with closing(readable_batches(loader, missing, "features")) as batches:
            for batch, features in run_batches(lambda b: self._cached.features(b[0]), batches):
                rows |= self._cached.store([key_of[n] for n in batch.indices], features)
        readable = [index for index, key in key_of.items() if key in rows]
        data = bytearray().join(rows[key_of[index]] for index in readable)
        features = np.frombuffer(data, np.float32).reshape(-1, self.width)
        return np.array(readable, int), torch.from_numpy(features)
