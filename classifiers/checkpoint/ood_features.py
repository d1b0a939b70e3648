"""Out-of-distribution (OOD) detection, by the distance to the features of training images."""

import base64
import json
import math
from dataclasses import dataclass
from typing import Annotated

import safetensors.torch
import torch
from torch.nn import functional as F

from classifiers.utils.errors import require
from classifiers.utils.validation import Finite, Rule

SHARE_REJECTED = 0.05  # the share of held-out, in-distribution images that are flagged
DENSE = Rule(
    "an ordinary tensor",
    lambda tensor: tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested),
)
_MATRIX = Rule(
    "a matrix of floats", lambda rows: rows.dim() == 2 and len(rows) and rows.is_floating_point()
)


@dataclass(frozen=True)
class OODFeatures:
    """An image is out of distribution if it is further than `threshold` from all of `features`.

    Checkpoints store this under the keys `known` and `ema_known`.

    Attributes:
        features: of a sample of the training images, as unit vectors in float16.
        threshold: a cosine distance.
    """

    features: Annotated[torch.Tensor, DENSE, _MATRIX]
    threshold: Finite

    @classmethod
    def fit(cls, training: torch.Tensor, held_out: torch.Tensor) -> "OODFeatures":
        """Keeps the `training` features, and chooses the threshold on the `held_out` ones.

        If those are too few, the distance from each training image to its nearest other one
        counts too.
        """
        unfitted = cls(F.normalize(training.float()).half(), 0.0)
        distances = unfitted.distances(held_out) if len(held_out) else torch.empty(0)
        if (len(distances) + 1) * SHARE_REJECTED < 1 and len(training) > 1:
            distances = torch.cat([distances, unfitted.distances(training, nearest=2)])
        # A new in-distribution image exceeds the distance of this rank with that probability.
        rank = min(math.ceil((len(distances) + 1) * (1 - SHARE_REJECTED)), len(distances))
        limit = float(distances.kthvalue(rank).values) if rank else 0.0
        # Another device or the runtime rounds differently, so stay clear of this image's distance,
        # and of the next one's.
        gap = float(distances.kthvalue(rank + 1).values) - limit if rank < len(distances) else 1
        return cls(unfitted.features, limit + min(max(gap / 2, 1e-4), 1e-3))

    def distances(self, features: torch.Tensor, nearest: int = 1) -> torch.Tensor:
        """Returns each row's cosine distance to its `nearest`-th closest stored feature."""
        require(
            features.shape[1] == self.features.shape[1],
            "The checkpoint's out-of-distribution features are not those of its network.",
        )
        similarities = F.normalize(features.float().cpu()) @ self.features.float().T
        return (1 - similarities.topk(nearest).values[:, -1]).nan_to_num(2.0)

    def is_unknown(self, features: torch.Tensor) -> torch.Tensor:
        return self.distances(features) > self.threshold

    def to_json(self) -> str:
        data = base64.b64encode(safetensors.torch.save({"features": self.features}))
        return json.dumps({"features": data.decode(), "threshold": self.threshold})

    @classmethod
    def from_json(cls, text: str) -> "OODFeatures":
        content = json.loads(text)
        tensors = safetensors.torch.load(base64.b64decode(content["features"]))
        return cls(tensors["features"], content["threshold"])
